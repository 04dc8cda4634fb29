"""Text to Formula. This layer knows no data."""
