"""A statistical test of a protocol's privacy claim, on its real encoder and noise."""

SETTINGS = ("protocol", "epsilon", "delta", "adjacency", "aggregation", "trust_mode", "seed")
"""The common options that an audit takes."""
