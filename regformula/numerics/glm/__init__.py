"""Generalised linear models: the families, their deviance, and the search for its minimum."""
