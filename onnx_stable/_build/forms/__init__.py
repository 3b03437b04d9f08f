"""Stable ways to compute things, written with the builder. Nothing here looks at a model."""
