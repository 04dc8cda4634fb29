"""Numerical methods that the models share. They know designs, but no results."""
