"""The protocol between estimators and all that asks questions of a fit.

An estimator turns a `Design` into an `Estimate`, and a `Fit` joins that to its rows. Both are in
`fit`. The built-in models use nothing but this protocol.

- What an estimate holds: its `working` coefficients, each `predictor`, its `settings`, its
  `capabilities` and `losses`, and `statistics`, some of which are `derived` from others.
- What inference rests on: the `covariance`, the `effective_clusters`, and the `quantities` that
  come out.
- `maximum` gives a whole estimate for any likelihood that is a sum over rows.
"""
