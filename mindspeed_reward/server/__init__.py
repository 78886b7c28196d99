"""`serve`: a pipeline behind HTTP. Needs the `serve` extra."""
