"""Mixed models: regressions in which some coefficients vary at random from group to group.

A fit goes through these steps:

1. `terms` turns ``(1 + x | g)`` into the matrix Z, and checks that the data can determine its
   variances. `structure` holds Z, and multiplies by it.
2. `problems` sets up a criterion, which is −2 times a log-likelihood, as a function of the
   covariances in `parameters`. That of `linear` is exact, by ML or REML. That of `laplace`, for a
   GLM, approximates the integral over the random effects. Both solve the equations in `system`.
3. `optimiser` minimises the criterion by Newton's method.
4. `estimator` returns the estimate, with the variances and the groups' `effects`.

`residual` gives the residuals a covariance of their own, and `gls` is that without random terms.
`degrees_of_freedom`, `prediction`, `profile`, `comparison`, `statistics` and `twin` answer
questions about a fit.
"""
