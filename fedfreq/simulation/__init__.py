"""What only a simulation has: made-up fleets, their dropouts, and the truth."""
