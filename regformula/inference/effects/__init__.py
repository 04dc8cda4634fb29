"""Slopes, adjusted means and their contrasts: averages of predictions over rows."""
