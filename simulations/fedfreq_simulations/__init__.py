"""Simulations, studies and the command line."""
