"""The sizes past which input is refused. docs/grammar.md lists them for users."""

FORMULA_LENGTH = 100_000
NESTING = 50
TERMS = 5_000
COLUMNS = 5_000
# Columns allowed in a design with far fewer rows, where nearly all would be aliased.
SURPLUS = 500
# Pairs of terms multiplied while a formula expands, which bounds the time even if most coincide.
PRODUCTS = 200_000
# The longest vector that a formula may generate, as in 1:1000 or cut(x, 1000).
SEQUENCE = 10_000
DEGREE = 30
