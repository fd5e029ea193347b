"""Getting data in: tables, domains, built-in data sets and simulated populations."""
