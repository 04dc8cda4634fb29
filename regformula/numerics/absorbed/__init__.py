"""Absorbed factors, which get no columns of their own.

`factors` has their levels and effects, `projection` takes them out of the other columns, and `rank`
counts the degrees of freedom that they use.
"""
