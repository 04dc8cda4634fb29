"""From a formula and its data to a design matrix that is never built, only multiplied.

- Compiling: a `request` is tied to the data by `binding`, with `response` and `panel`. That gives
  the `inputs`, and `plans` keeps it for the next fit. `schema` finds the levels, from which `coder`
  makes the `layout` of the columns. `smooths` adds the penalised ones. On the way, `weights`
  settles what the weights mean, and `leaks` warns of a response that predicts itself.
- Computing: a `design` cuts its `rows` into `block`s, whose columns are in a working `basis`.
  `extended` has the arithmetic for those that cancel.
- Predicting: `new_rows` applies a schema to other data.
"""
