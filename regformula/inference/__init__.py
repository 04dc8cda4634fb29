"""What can be asked of a fit: covariances, tests, predictions, slopes and diagnostics."""
