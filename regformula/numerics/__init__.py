"""Numerical methods that the models share. They know designs, but no results.

- Least squares: `least_squares`, on the working columns that `factorization` finds. `absorbed`
  projects out factors, and `dense` writes the columns out for fits that need them whole.
- Maximum likelihood: `newton` is the iteration of every such model, and `warm_start` saves it
  passes. `separation` answers for estimates that turn out infinite.
- GLMs: `glm`, with `links` and `tails`. With penalties, `penalised` and `smoothness`.
- Any other likelihood that sums over rows: `likelihood` defines it, `multistart` runs `supremum`
  from each start, and `recession` reads the infinite estimates off the result.
"""
