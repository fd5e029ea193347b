"""Getting data in: tables, domains and built-in data sets."""
