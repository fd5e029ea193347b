"""`fedfreq plan`: what to run, and what to expect, before any data is collected."""
