"""Where two runs part, and which is wrong. See docs/diff.md."""
