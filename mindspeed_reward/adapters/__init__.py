"""One-line bridges from trainers to a Pipeline."""
