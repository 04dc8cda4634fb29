"""Residuals, influence, and checks of a model's assumptions."""
