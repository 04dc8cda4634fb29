"""The covariances that ``fit`` can be asked for, beyond the model's own.

`choice` lists them. Most are a `sandwich`, or build on one. `cluster_shares` measures how many
clusters bear on each quantity, which decides its degrees of freedom.
"""
