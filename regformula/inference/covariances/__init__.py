"""The covariances that ``fit`` can be asked for, beyond the model's own."""
