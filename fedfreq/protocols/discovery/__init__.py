"""Finds frequent strings that nobody listed, in one round of a noised count sketch."""
