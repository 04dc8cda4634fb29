"""Numbers to tables, equations and plots.

A `summary`, a `comparison` or a table of `margins` is a `report`, made of tables (`table`) that
`render` writes in every format. `layout` and `terms` choose what is shown.
"""
