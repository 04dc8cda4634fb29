"""Generalised linear models: the logit, probit and Poisson, and any family with any link.

`estimator` has their functions and makes the estimate, and `capabilities` what that can do.
"""
