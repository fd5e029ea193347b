"""What a query returns, and how it is shown and written."""
