"""Kaplan-Meier and Aalen-Johansen curves by group, and the log-rank test.

`estimator` fits them. `life_tables` counts who is at risk, `curves` makes the curves and their
intervals, `jackknife` gives robust standard errors, and `logrank` compares the groups.
"""
