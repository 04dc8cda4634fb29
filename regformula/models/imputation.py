"""Multiple imputation by chained equations (van Buuren and Groothuis-Oudshoorn 2011, "mice").

Each gap starts as a random observed value. Then each incomplete column in turn is regressed on all
the others, and its gaps are drawn anew. That is repeated a few times, and once for each set.

- Numbers get predictive mean matching (Little 1988). σ* and β* are drawn from their posterior. A
  gap takes the value of one of the observed rows whose xβ̂ are nearest to its own xβ*.
- Labels get a logit, multinomial or ordinal model, with β* drawn from the normal approximation to
  the posterior. A few made-up rows of little weight keep a separated β̂ finite (White, Daniel and
  Royston 2010, "Avoiding bias due to perfect prediction in multiple imputation").

Two things go beyond mice's defaults, under which intervals cover far too little:

- A complete column that is skewed also predicts by its normal scores. For example, a covariate of a
  Cox model is nearer to linear in the normal scores of the time than in the time itself.
- An id that repeats makes groups. Numbers are then also regressed on the groups' means of the other
  columns, with a random intercept that is drawn from its posterior. A column that is constant
  within the groups is imputed once for each, from those means.
"""

from __future__ import annotations

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from regformula.core.predictor import Predictor
from regformula.core.working import CONSTANT
from regformula.data.frame import Frame, check_distinct
from regformula.data.imputed import Imputed
from regformula.data.opening import open_source
from regformula.data.threads import serial_blas
from regformula.data.values import (
    Array,
    Factor,
    Value,
    as_factor,
    as_float,
    is_missing,
    is_temporal,
    quotient,
    to_pandas,
)
from regformula.design.block import summing
from regformula.design.design import Design
from regformula.design.rows import Rows
from regformula.errors import DataError, Error, closest, count, listing, warn
from regformula.models.labels.multinomial import MultinomialProbabilities, MultinomialRows
from regformula.models.labels.ordinal import OrdinalProbabilities, OrdinalRows
from regformula.numerics.likelihood import Equation, Likelihood, RowLikelihood
from regformula.numerics.links import LINKS
from regformula.numerics.newton import Point, StoppingRule, iterate, moves_on, safe_root

# How many of the nearest observed rows may give a gap its value.
_DONORS = 5
# Labels with more levels than this are taken for names or free text.
_MOST_LEVELS = 50
# Labels with fewer rows for each level than this are also taken for names or free text.
_ROWS_PER_LEVEL = 2
# The most columns, dummies included, that the regressions may have.
_MOST_COLUMNS = 1000
# The share of each column's sum of squares that is added to it, so that aliased ones do no harm.
_RIDGE = 1e-8
# Two columns this strongly correlated do not predict each other if they share a gap, since each
# would only copy the other's first guess.
_TWINS = 0.99
# A column whose skewness is beyond this also predicts by its normal scores.
_SKEWED = 1.0
# Normal scores are used only if every regression has this many observed values for each column.
_VALUES_PER_COLUMN = 10
# Fewer whole numbers than this may well be distinct and close together without being ids.
_FEWEST_IDS = 20
_NAME_OF_ID = re.compile(r"(?i:(?:.*[\W_])?id)|.*[a-z]I[dD]")
# An id makes groups if it has fewer different values than this share of the rows.
_REPEATING = 0.9
# A logit stops within about a third of a standard error, and then takes one more Newton step.
_NEAR_ENOUGH = StoppingRule(tolerance=0.1)
_MOST_STEPS = 50


def impute(
    data: object,
    m: int = 20,
    seed: int = 0,
    *,
    iterations: int = 5,
    exclude: str | Sequence[str] = (),
) -> Imputed:
    """Fill the missing values m times by chained equations. Give the result to any model.

    Each column is predicted from all the others, so the data should have the response and every
    column that the analysis will use. Numbers get predictive mean matching, two labels a logit,
    ordered categories an ordinal logit, and other labels a multinomial logit. Ids, dates and free
    text are left alone, with a warning if they have gaps. An id that repeats makes groups of rows,
    whose numbers are imputed as alike. Printing the result shows each choice.

    Parameters
    ----------
    data : table, dict or path
        It must fit in memory, and is not changed.
    m : int
        The number of completed data sets.
    seed : int
    iterations : int
        How many times each set's columns are gone through.
    exclude : str or list of str, optional
        Further columns to leave alone: they are neither imputed nor used as predictors.

    Examples
    --------
    >>> import regformula as rf
    >>> sets = rf.impute(rf.datasets.load("penguins"), m=5)
    >>> rf.ols("body_mass_g ~ sex + species", sets).fit().nobs
    344.0
    """
    for name, value, least in (("m", m, 2), ("iterations", iterations, 1)):
        if not isinstance(value, Integral) or value < least:
            raise Error(f"{name} must be a whole number from {least} up, not {value!r}.")
    table = _as_pandas(data)
    frame = Frame(table, keep=False)
    excluded = [exclude] if isinstance(exclude, str) else exclude
    for name in excluded:
        if name not in frame:
            raise DataError(f"The data has no column {name!r}. {closest(name, frame.names)}")
    columns, groups, methods = _plan(frame, table.notna().sum().tolist(), excluded)
    chain, sets = _Chain(columns, len(table), groups), []
    with serial_blas():
        for random in np.random.default_rng(seed).spawn(m):
            completed = table.copy(deep=False)
            for column, donors in chain.run(iterations, random).items():
                rows, position = np.arange(len(table)), frame.names.index(column.name)
                rows[column.gaps] = donors
                # Every value is some observed row's, so the column keeps its dtype.
                completed.isetitem(position, table.iloc[:, position].array.take(rows))
            sets.append(completed)
    return Imputed._of_main_effects(sets, methods, (c.name for c in columns if len(c.gaps)))


def _plan(
    frame: Frame, counts: list[int], excluded: Sequence[str]
) -> tuple[list[_Column], Array | None, dict[str, str]]:
    """Return the columns to use, each row's group if any, and what is done with each column.

    ``counts`` has each column's number of observed values.
    """
    observed = dict(zip(frame.names, counts, strict=True))
    reasons = {name: _why_unusable(name, frame) for name in frame.names if name not in excluded}
    usable = [name for name, reason in reasons.items() if not reason]
    unusable = [name for name, reason in reasons.items() if reason]
    methods = {name: f"left alone: {reasons.get(name, 'excluded')}" for name in frame.names}
    if incomplete := [name for name in unusable if observed[name] < frame.size]:
        described = listing([f"{name} ({reasons[name]})" for name in incomplete], quote=False)
        warn(f"These columns cannot be imputed, and keep their missing values: {described}.")

    fewest_values = min((observed[name] for name in usable), default=frame.size)
    adds_scores = len(usable) < min(fewest_values / _VALUES_PER_COLUMN, _MOST_COLUMNS / 2)
    columns: list[_Column] = []
    for name in usable:
        start = columns[-1].span.stop if columns else 1
        columns.append(_Column(name, frame.read(name), start, adds_scores))
        methods[name] = columns[-1].description

    ids = [name for name in unusable if name not in incomplete and _is_repeating_id(name, frame)]
    if not ids:
        return columns, None, methods
    groups = {name: pd.factorize(as_factor(frame.read(name)).codes)[0] for name in ids}
    # The smallest groups, such as people within towns, hold the effects of the larger ones too.
    finest = max(ids, key=lambda name: groups[name].max())
    methods[finest] = f"an id: {count(int(groups[finest].max()) + 1, 'group')} of similar rows"
    return columns, groups[finest], methods


def _as_pandas(data: Any) -> pd.DataFrame:
    if isinstance(data, Imputed):
        raise DataError("These data sets are completed already. Give the data with its gaps.")
    if isinstance(data, pd.DataFrame):
        names = [str(name) for name in data.columns]
        check_distinct(names, names)
        return data
    source = open_source(data)
    frame = source.load(list(source.names))
    if not isinstance(frame, Frame):
        raise DataError("Imputing needs all rows at once, but the data is read in chunks.")
    columns = {name: to_pandas(frame.read(name)) for name in source.names}
    return pd.DataFrame(columns).set_axis(frame.index)


def _why_unusable(name: str, frame: Frame) -> str:
    """Return why a column can neither be imputed nor predict others, or else nothing."""
    try:
        value = frame.read(name)
    except DataError:
        return "neither numbers nor labels"
    if is_temporal(value):
        return "dates or durations"
    observed = (value.codes if isinstance(value, Factor) else as_float(value))[~is_missing(value)]
    if not np.isfinite(observed).all():
        return "infinite values"
    distinct = len(pd.unique(observed))
    if distinct < 2:
        return "only one value" if distinct else "no values"
    if isinstance(value, Factor) and distinct > min(_MOST_LEVELS, len(observed) / _ROWS_PER_LEVEL):
        return count(distinct, "different label")
    is_whole = not (observed % 1).any()
    is_serial = _FEWEST_IDS <= distinct == len(observed) and np.ptp(observed) < 2 * len(value)
    is_number = not isinstance(value, Factor)
    return "an id" if is_number and is_whole and (is_serial or _NAME_OF_ID.fullmatch(name)) else ""


def _is_repeating_id(name: str, frame: Frame) -> bool:
    """Return whether a column that cannot be a predictor puts the rows in groups."""
    try:
        value = frame.read(name)
    except DataError:
        return False
    is_id = isinstance(value, Factor) or _NAME_OF_ID.fullmatch(name)
    return bool(is_id) and 1 < len(np.unique(as_factor(value).codes)) < _REPEATING * len(value)


def _with_normal_scores(x: Array) -> Array:
    """Return numbers as a line, and if they are skewed their normal scores as a second."""
    if abs(np.mean((x - x.mean()) ** 3)) <= _SKEWED * x.std() ** 3 or len(pd.unique(x)) <= 2:
        return x[None]
    return np.array([x, special.ndtri(pd.Series(x).rank().to_numpy() / (len(x) + 1))])


class _Column:
    """A column's observed values, and its place among the predictors.

    Attributes
    ----------
    y : ndarray
        The observed values: standardised numbers, or the codes of labels.
    lines : ndarray
        The column as a predictor, in every row: ``y``, perhaps with its normal scores, or a line
        for each dummy. Gaps have NaN.
    span : slice
        The place of ``lines`` among the lines of all columns.
    """

    def __init__(self, name: str, value: Value, start: int, adds_scores: bool) -> None:
        self.name, is_gap = name, is_missing(value)
        self.gaps, self.observed = np.flatnonzero(is_gap), np.flatnonzero(~is_gap)
        self.levels, self.is_ordered = 0, False
        if isinstance(value, Factor):
            codes = value.codes[self.observed]
            used, self.y = np.unique(codes, return_inverse=True)
            self.levels, self.is_ordered = len(used), value.ordered and len(used) > 2
            lines = (self.y == np.arange(1, self.levels)[:, None]).astype(float)
        else:
            lines = as_float(value)[None, self.observed].astype(float)
            if adds_scores and not len(self.gaps):
                lines = _with_normal_scores(lines[0])
        lines = (lines - lines.mean(axis=1, keepdims=True)) / lines.std(axis=1, keepdims=True)
        if not self.levels:
            self.y = lines[0]
        self.lines = np.full((len(lines), len(value)), np.nan)
        self.lines[:, self.observed] = lines
        self.span = slice(start, start + len(lines))

    @property
    def description(self) -> str:
        """How the column is imputed, in words."""
        if not len(self.gaps):
            return "complete"
        of_labels = "ordinal logit" if self.is_ordered else "multinomial logit"
        method = {0: "predictive mean matching", 2: "logit"}.get(self.levels, of_labels)
        return f"{len(self.gaps):,} missing: {method}"

    def split(self, lines: Array) -> tuple[Array, Array]:
        """Return some lines in the observed rows, and in the gaps."""
        return lines.take(self.observed, axis=1), lines.take(self.gaps, axis=1)

    def is_twin_of(self, other: _Column) -> bool:
        """Return whether two columns share a gap, and are almost perfectly correlated."""
        if not np.isnan(other.lines[0, self.gaps]).any():
            return False
        both = self.observed[~np.isnan(other.lines[0, self.observed])]
        if len(both) <= len(self.lines) + len(other.lines):
            return False
        with np.errstate(all="ignore"):
            correlations = np.corrcoef(self.lines[:, both], other.lines[:, both])
        return bool((np.abs(correlations[: len(self.lines), len(self.lines) :]) > _TWINS).any())


class _Chain:
    """The regression of each incomplete column on the others."""

    def __init__(self, columns: Sequence[_Column], size: int, groups: Array | None) -> None:
        width = columns[-1].span.stop if columns else 1
        self.lines = np.vstack([np.ones(size), *(column.lines for column in columns)])
        self.models: list[_Model] = []
        for column in (column for column in columns if len(column.gaps)):
            others = [c for c in columns if c is not column and not column.is_twin_of(c)]
            predictors = np.r_[(0, *(other.span for other in others))]
            if width > _MOST_COLUMNS or len(predictors) >= len(column.observed):
                raise DataError(
                    f"{column.name} has {count(len(column.observed), 'observed value')} and "
                    f"{count(len(predictors), 'predictor')}, dummies included. There must be "
                    f"fewer predictors than values, and at most {_MOST_COLUMNS:,}. Leave some "
                    "columns out with exclude=."
                )
            self.models.append(_model(column, predictors, groups))

    def run(self, iterations: int, random: np.random.Generator) -> dict[_Column, Array]:
        """Return for each incomplete column the observed rows whose values fill its gaps."""
        lines, donors = self.lines.copy(), {}

        def fill(column: _Column, chosen: Array) -> None:
            donors[column] = column.observed[chosen]
            lines[column.span, column.gaps] = column.lines[:, donors[column]]

        for model in self.models:
            column = model.column
            fill(column, random.integers(len(column.observed), size=len(column.gaps)))
        for _ in range(iterations):
            for model in self.models:
                fill(model.column, model.draw(lines[model.predictors], random))
        return donors


@dataclass(eq=False)
class _Model(ABC):
    """How one column's gaps are drawn. ``predictors`` are the lines that it is regressed on."""

    column: _Column
    predictors: Array

    @abstractmethod
    def draw(self, x: Array, random: np.random.Generator) -> Array:
        """Return for each gap a position among the observed values. ``x`` has the predictors."""


def _model(column: _Column, predictors: Array, groups: Array | None) -> _Model:
    """Return the model that suits a column, given the group of each row."""
    if groups is not None:
        of_observed = groups[column.observed]
        _, examples, own = np.unique(of_observed, return_index=True, return_inverse=True)
        is_constant_in_groups = np.array_equal(column.y, column.y[examples][own])
        if is_constant_in_groups and len(predictors) < len(examples) < _REPEATING * len(own):
            return _GroupLevel(column, predictors, groups, examples)
        if not column.levels and 2 * len(predictors) < len(own):
            return _MatchingInGroups(column, predictors, groups)
    return (_Labels if column.levels else _Matching)(column, predictors)


class _Matching(_Model):
    """Predictive mean matching."""

    def draw(self, x: Array, random: np.random.Generator) -> Array:
        observed, gaps = self.column.split(x)
        coef, drawn = _draw_coefficients(observed, self.column.y, random)
        return _choose_donors(coef @ observed, drawn @ gaps, random)


@dataclass(eq=False)
class _MatchingInGroups(_Model):
    """Predictive mean matching with a random intercept, and the groups' means as predictors."""

    groups: Array

    def draw(self, x: Array, random: np.random.Generator) -> Array:
        column, groups = self.column, self.groups
        x = np.vstack([x, _group_means(x[1:], groups)[:, groups]])
        # The intercepts make up for the drawn coefficients, so the donors use those too.
        predicted = _draw_coefficients(x[:, column.observed], column.y, random)[1] @ x
        residuals, size = column.y - predicted[column.observed], groups.max() + 1

        def with_new_intercepts(rows: Array) -> Array:
            intercepts = _random_intercepts(residuals, groups[column.observed], size, random)
            return np.asarray(predicted[rows] + intercepts[groups[rows]])

        # If donors and gaps shared one draw, a gap's nearest donors would be from its own group.
        fitted, targets = with_new_intercepts(column.observed), with_new_intercepts(column.gaps)
        return _choose_donors(fitted, targets, random)


class _GroupLevel(_Model):
    """A column that is constant within groups, which is imputed with a row for each group.

    ``examples`` has a position among the observed values for each group that has any.
    """

    def __init__(self, column: _Column, predictors: Array, groups: Array, examples: Array) -> None:
        super().__init__(column, predictors)
        self.groups, self.examples = groups, examples
        by_group = copy.copy(column)
        by_group.y, by_group.observed = column.y[examples], groups[column.observed[examples]]
        by_group.gaps = np.setdiff1d(groups, by_group.observed)
        self.model = _model(by_group, predictors, None)

    def draw(self, x: Array, random: np.random.Generator) -> Array:
        means, by_group = _group_means(x, self.groups), self.model.column
        donors = np.empty(means.shape[1], dtype=np.intp)
        donors[by_group.observed] = self.examples
        if len(by_group.gaps):
            donors[by_group.gaps] = self.examples[self.model.draw(means, random)]
        return np.asarray(donors[self.groups[self.column.gaps]])


def _group_means(lines: Array, groups: Array) -> Array:
    counts = np.bincount(groups)
    return np.asarray(lines @ summing(groups, len(counts), None).T / counts)


def _draw_coefficients(x: Array, y: Array, random: np.random.Generator) -> tuple[Array, Array]:
    """Return least squares' β̂, and β* from its posterior. ``x`` has a line for each predictor."""
    gram = x @ x.T
    gram[np.diag_indices_from(gram)] *= 1 + _RIDGE
    gram[np.diag_indices_from(gram)] += _RIDGE
    root = safe_root(x @ y, gram, np.inf)
    coef = root @ (x @ y @ root)
    sigma = np.sqrt(np.square(y - coef @ x).sum() / random.chisquare(len(y) - len(x)))
    return coef, coef + sigma * root @ random.standard_normal(len(x))


def _random_intercepts(
    residuals: Array, groups: Array, size: int, random: np.random.Generator
) -> Array:
    """Draw the intercept of each of ``size`` groups, of which some may have no residuals."""
    n, counts = len(residuals), np.bincount(groups, minlength=size)
    nonempty = np.count_nonzero(counts)
    if not 1 < nonempty < n:
        return np.zeros(size)
    means = quotient(np.bincount(groups, residuals, size), counts, 0.0)
    within = np.square(residuals - means[groups]).sum() / random.chisquare(n - nonempty)
    mean_square_between = counts @ means**2 / random.chisquare(nonempty - 1)
    between = max(mean_square_between - within, 0) * (nonempty - 1) / (n - counts @ counts / n)
    reliability = quotient(counts * between, counts * between + within, 0.0)
    return np.asarray(random.normal(reliability * means, np.sqrt((1 - reliability) * between)))


def _choose_donors(fitted: Array, targets: Array, random: np.random.Generator) -> Array:
    """Return for each target one of the `_DONORS` nearest fitted values, by its position."""
    order = np.argsort(fitted)
    ordered, donors = fitted[order], min(_DONORS, len(fitted))
    # The nearest are a run of neighbours. A run gives way to the next one where the target
    # passes the middle between the value that it would lose and the one that it would gain.
    middles = (ordered[:-donors] + ordered[donors:]) / 2
    # Searching in ascending order stays in the processor's cache.
    ascending, runs = np.argsort(targets), np.empty(len(targets), dtype=np.intp)
    runs[ascending] = np.searchsorted(middles, targets[ascending])
    chosen = runs + random.integers(donors, size=len(targets))
    # If the predictors are labels, many rows have that value, and each is as likely as the others.
    is_new_value = np.append(True, ordered[1:] != ordered[:-1])
    bounds, tie = np.append(is_new_value.nonzero()[0], len(ordered)), is_new_value.cumsum()[chosen]
    return np.asarray(order[random.integers(bounds[tie - 1], bounds[tie])])


class _Labels(_Model):
    """A multinomial or ordinal logit. Each fit starts from the one before."""

    def __init__(self, column: _Column, predictors: Array) -> None:
        super().__init__(column, predictors)
        levels, width = column.levels, len(predictors)
        self.examples = np.unique(column.y, return_index=True)[1]
        self.rows: RowLikelihood
        self.probabilities: Predictor
        if column.is_ordered:
            self.rows = OrdinalRows(LINKS["logit"])
            self.probabilities = OrdinalProbabilities(LINKS["logit"], range(levels))
            self.equations = [Equation(), *(Equation.constant(str(k)) for k in range(2, levels))]
            self.coef = np.concatenate([np.zeros(width), np.arange(1.0, levels - 1)])
        else:
            self.rows = MultinomialRows(0)
            self.probabilities = MultinomialProbabilities(0, range(levels))
            self.equations = [Equation(str(k)) for k in range(1, levels)]
            self.coef = np.zeros((levels - 1) * width)
        # For each level, a row half a standard deviation to either side along each predictor.
        steps = np.eye(width)[:, 1:] / 2
        self.made_up = np.tile(np.hstack([steps, -steps]), levels)
        extra = self.made_up.shape[1]
        self.y = np.append(column.y, np.repeat(np.arange(levels), extra // levels)).astype(float)
        # Together the made-up rows weigh as much as one row for each predictor.
        self.weights = np.append(np.ones(len(column.y)), np.full(extra, width / (extra or 1)))

    def draw(self, x: Array, random: np.random.Generator) -> Array:
        x, x_gaps = self.column.split(x)
        point = self._fitted(np.hstack([x, self.made_up]))
        self.coef = point.coef + point.step
        drawn = self.coef + point.root @ random.standard_normal(len(self.coef))
        if self.column.is_ordered:
            cuts = np.broadcast_to(drawn[len(x) :, None], (len(drawn) - len(x), x_gaps.shape[1]))
            eta = np.vstack([drawn[: len(x)] @ x_gaps, cuts])
        else:
            eta = drawn.reshape(-1, len(x)) @ x_gaps
        below = self.probabilities.values(eta).cumsum(axis=0)[:-1]
        return np.asarray(self.examples[(random.random(x_gaps.shape[1]) > below).sum(axis=0)])

    def _fitted(self, x: Array) -> Point:
        rows = Rows(len(self.y), [], response=self.y, weights=self.weights)
        design = Design.of_arrays({str(k): x[k] for k in range(1, len(x))}, rows, intercept=True)
        bases = [CONSTANT if equation.is_constant else design.basis for equation in self.equations]
        likelihood = Likelihood(self.rows, self.equations, bases)

        def at(coef: Array) -> Point | None:
            if (sums := likelihood.sums(design, coef)) is None:
                return None
            root = safe_root(sums.score, sums.information, np.inf)
            return Point(coef, -2 * sums.loglik, sums.score, sums.information, root)

        start = at(self.coef)
        if start is None:
            raise DataError(f"The model of {self.column.name} failed. Merge its rare levels.")
        return iterate(moves_on(at), start, _NEAR_ENOUGH, _MOST_STEPS).point
