"""What the scorers that run a network share."""
