"""Runnable examples. Each folder is a Flower app of its own."""
