"""What the names inside a term mean, what they learn from the data, and their derivatives.

`scope` resolves the names to `nodes`: columns, the functions of the `vocabulary`, or the caller's
`foreign` ones. `learning` freezes what depends on the data. The functions themselves are in
`operations`, `transforms`, `splines`, `smooth_bases`, `thin_plate`, `factors` and `indicators`; a
factor has `levels` and `contrasts`. `derivatives` applies the `chain_rules`, for slopes.
"""
