"""Private federated frequency and key-value estimation: the parts that a node runs."""

__version__ = "0.1.0"
