"""The count sketch, summed securely under distributed noise."""
