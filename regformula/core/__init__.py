"""The protocol between estimators and all that asks questions of a fit.

An estimator turns a `Design` into an `Estimate`: parameters, their covariance, statistics, and
the capabilities that say what else can be asked. The built-in models use nothing but this.
"""
