"""Models for counts beyond the Poisson GLM: `negative_binomial`, and the two with many `zeros`.

`distributions` has the log-probabilities, checks and predictions that they share.
`regformula.core.maximum` maximises each likelihood by Newton's method.
"""
