"""Local frequency oracles: each user randomises one item, and the reports' support is counted."""
