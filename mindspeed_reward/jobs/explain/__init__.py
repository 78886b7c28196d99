"""`explain`: why one row got its reward."""
