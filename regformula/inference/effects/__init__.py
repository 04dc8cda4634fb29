"""Slopes, adjusted means and their contrasts: averages of predictions over rows.

`slopes` and `means` choose rows from a `grid`, and `moves` turns "set this column" or "change it a
little" into a change of the design. `averaging` sums the prediction and its gradient. `contrasts`
compares means, with p-values adjusted for `multiplicity`. Slopes are of the `changes` that suit
each column, and `margeff` gives them under statsmodels' options.
"""
