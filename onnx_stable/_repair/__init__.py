"""Remedies, the loop that applies them, and its two callers: `repair` and `half`."""
