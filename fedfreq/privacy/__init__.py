"""Noise, its accounting, and the rules and ledger with which a node protects its users."""
