"""Cox's proportional hazards model, and the two models that share its likelihood.

`estimator` fits it. `sample` centres the columns, `risk_sets` knows who is at risk when,
`partial_likelihood` sums over those sets, and `search` maximises the result. `baseline` gives the
survival curves, and `diagnostics` the residuals and tests. `time_varying` fits terms in ``tt()``.
`finegray` is the model of competing risks. `conditional_logit` has its likelihood in `exact`.
"""
