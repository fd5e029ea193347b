"""Flower Grids that run the same ClientApp on the same messages, in-process or on Ray."""
