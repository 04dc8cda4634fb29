"""Models for counts beyond the Poisson GLM: `negative_binomial`, and the two with many `zeros`.

`distributions` has the log-probabilities that they build on, and `shared` their checks and
predictions. `regformula.core.maximum` maximises each likelihood by Newton's method.
"""
