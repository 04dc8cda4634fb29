"""Cox's proportional hazards model.

`estimator` fits it. `sample` centres the columns, `risk_sets` knows who is at risk when,
`partial_likelihood` sums over those sets, and `search` maximises the result. `baseline` gives the
survival curves, and `diagnostics` the residuals and tests.
"""
