"""`Model` and `Result`, which hand each question to a layer below.

A model function (`functions`) reads its keywords (`options`) into a `specification`, which `model`
labels for users. A result's `attributes` and `methods/` label its fit. `by_group`, `stepwise` and
`cross_validation` fit variants of a specification.
"""
