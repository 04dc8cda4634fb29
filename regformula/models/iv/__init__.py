"""Instrumental variables.

`estimator` reads the formula and returns the estimate, which `two_stage` solves for. `checks` tests
the instruments, and allows for weak ones.
"""
