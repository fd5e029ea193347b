"""Sweeps over settings, and the studies that ship with fedfreq."""
