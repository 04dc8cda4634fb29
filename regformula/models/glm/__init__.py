"""Generalised linear models: the logit, probit and Poisson, and any family with any link."""
