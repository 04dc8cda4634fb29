"""The sizes past which input is refused. docs/grammar.md lists them for users."""

FORMULA_LENGTH = 100_000
NESTING = 50
TERMS = 5_000
COLUMNS = 5_000
# Columns allowed in a design with far fewer rows, where nearly all would be aliased.
SURPLUS = 500
# The columns of a penalised fit, which forms no square matrix of them, and the terms of "y ~ .".
WIDE = 100_000
# Pairs of terms multiplied while a formula expands, which bounds the time even if most coincide.
PRODUCTS = 200_000
# The longest vector that a formula may generate, as in 1:1000 or cut(x, 1000).
SEQUENCE = 10_000
# The levels of a factor that a formula builds, as in interaction(a, b).
LEVELS = 100_000
# Characters in a text that a formula holds or builds, since a method may copy it to every row.
TEXT = 1_000
# What all the intermediate values of a formula may cost: a constant 1, and a column COLUMN_COST.
VALUES = 1_000_000
COLUMN_COST = 50
DEGREE = 30
# Rows times columns for the models that write out their design, which then takes 2 GB.
DENSE_ENTRIES = 250_000_000
# Rows times times in one table of survival curves.
CURVE_POINTS = 20_000_000
# In a mixed model: the crossed effects, whose dense matrix then takes 500 MB in each of its copies;
# the correlated effects of one term; and the points of a quadrature rule.
CROSSED_EFFECTS = 8_000
EFFECTS_PER_LEVEL = 30
QUADRATURE_POINTS = 100
# The rows of a group whose residuals have a dense correlation matrix.
CORRELATED_ROWS = 2_000
# The entries of all such matrices that differ.
CORRELATIONS = 50_000_000
# The positions of an unstructured correlation, which then has 435 parameters.
UNSTRUCTURED_POSITIONS = 30
# The levels that may each have a residual variance.
VARIANCE_LEVELS = 200
# Each order of ARMA residuals.
ARMA_ORDER = 24
# The steps between the first and the last row of a group under them.
ARMA_LAG = 20_000
# A saved model: its size, the values that it unfolds into, and how deeply they nest.
SAVED_BYTES = 100_000_000
SAVED_VALUES = 20_000_000
SAVED_NESTING = 250
# The causes of competing events.
CAUSES = 100
# In a set of a conditional logit, its rows times its cases, or its controls if those are fewer.
SET_STATES = 20_000_000
