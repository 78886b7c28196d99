"""The transfer dock, and how a worker takes rows from one and writes their rewards back."""
