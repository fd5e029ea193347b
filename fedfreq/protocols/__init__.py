"""Protocols: what nodes send, and how the sums are read."""
