"""Pydantic settings, which import without torch."""
