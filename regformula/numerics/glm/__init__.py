"""Generalised linear models. `irls` is the fit, and the place to start reading.

`families` gives each row's terms, and `deviance` sums them into Newton's step. `separated_rows`
finds the rows that are fitted exactly. `absorbed` extends the fit to absorbed factors, and
`negative_binomial` to an unknown α.
"""
