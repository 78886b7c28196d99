"""Text and tokens, both ways: tokenizers, chat templates, encoding and parsing."""
