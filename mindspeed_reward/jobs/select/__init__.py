"""`select`: best-of-n or preference data from scored groups."""
