"""Slopes, adjusted means and their contrasts: averages of predictions over rows.

`slopes` and `means` choose rows from a `grid`, and `moves` turns "set this column" or "change it a
little" into a change of the design. `averaging` sums the prediction and its gradient. `contrasts`
compares means, with p-values adjusted for `multiplicity`. Slopes are of the `changes` that suit
each column, and `margeff` gives them under statsmodels' options.

Averages also count the `dropped_rows` of a GLM with absorbed factors, allow for a survey's
`sampling` of its rows, and are `pooled` over imputed sets. `skewed` gives the intervals of
imprecise averages, and `back_transform` takes averages to the response's scale. `staggered`
averages the effects of ``sunab()``.
"""
