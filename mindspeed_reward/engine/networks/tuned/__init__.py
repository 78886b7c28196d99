"""Our own layers for the Llama-like families."""
