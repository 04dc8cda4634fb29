"""Quantile regression.

`estimator` fits it, by the linear `programme` whose optimum is the estimate. `covariance` has the
standard errors and their degrees of freedom.
"""
