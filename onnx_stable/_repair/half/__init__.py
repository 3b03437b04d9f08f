"""Converts a model to half precision. See docs/half.md."""
