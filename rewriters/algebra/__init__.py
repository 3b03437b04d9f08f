"""Reads a subgraph as a product of known functions, judges its range, and computes it again."""
