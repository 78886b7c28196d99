"""Ray: starting ranks and replicas, and the transfer dock."""
