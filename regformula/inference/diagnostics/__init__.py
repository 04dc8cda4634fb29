"""Checks of a model: the `assumptions` it makes, each row's `influence`, and `residual_shape`."""
