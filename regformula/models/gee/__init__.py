"""Generalised estimating equations: the estimator, and its working correlations."""
