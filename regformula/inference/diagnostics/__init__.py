"""Checks of a model.

They are of its `assumptions`, each row's `influence`, the `residual_shape`, `overdispersion` and
collinearity (`vif`).
"""
