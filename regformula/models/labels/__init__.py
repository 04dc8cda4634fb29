"""Models for a response of labels, ordered or not."""
