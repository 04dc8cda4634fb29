"""Contrasts: how the levels of a factor become columns, under patsy's names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from regformula.data.values import Array
from regformula.errors import DataError, FormulaError
from regformula.expressions.levels import find_level

# R's limit for contr.poly.
_MOST_POLYNOMIAL_LEVELS = 95


@dataclass(frozen=True, eq=False)
class Coding:
    """The columns of one factor. Indicators are held as a lookup, never as a matrix.

    Attributes
    ----------
    suffixes : list of str
        What ends each column's name.
    column_of : ndarray, optional
        For indicators, each level's column; -1 for the reference level.
    matrix : ndarray, optional
        Otherwise, one row for each level.
    has_own_names : bool
        Whether the suffixes are whole names, which the variable's label does not start.
    """

    suffixes: list[str]
    column_of: Array | None = None
    matrix: Array | None = None
    has_own_names: bool = False

    def rows(self, codes: Array) -> Array:
        """Return the coded values, with one row for each column."""
        if self.matrix is not None:
            return self.matrix.T.take(codes, axis=1)
        assert self.column_of is not None
        return np.asarray(self.column_of.take(codes) == np.arange(len(self.suffixes))[:, None])


def _name(level: Any) -> str:
    return str(level) if isinstance(level, (str, np.generic)) else repr(level)


def _indicators(levels: list[Any]) -> Coding:
    return Coding([f"[{_name(level)}]" for level in levels], np.arange(len(levels)))


def _position(levels: list[Any], wanted: Any) -> int:
    """Find a level by value or else, as patsy does, by position."""
    if isinstance(wanted, int) and wanted not in levels and -len(levels) <= wanted < len(levels):
        return wanted % len(levels)
    return find_level(np.array(levels, dtype=object), wanted)


def _with_constant(name: str, suffixes: list[str], matrix: Array, full: bool) -> Coding:
    if full:
        return Coding([name, *suffixes], matrix=np.column_stack([np.ones(len(matrix)), matrix]))
    return Coding(suffixes, matrix=matrix)


@dataclass(frozen=True)
class Treatment:
    """Each level against a reference, given by value or by position."""

    reference: Any = None
    position: int = 0

    def code(self, levels: list[Any], full: bool) -> Coding:
        """Return the columns, which span the constant too if ``full``."""
        base = range(len(levels))[self.position]
        if self.reference is not None:
            base = _position(levels, self.reference)
        if full:
            return _indicators(levels)
        column_of = np.arange(-1, len(levels) - 1)
        column_of[:base] += 1
        column_of[base] = -1
        return Coding([f"[T.{_name(v)}]" for v in levels[:base] + levels[base + 1 :]], column_of)


@dataclass(frozen=True)
class Sum:
    """Each level against the mean of the levels."""

    omit: Any = None

    def code(self, levels: list[Any], full: bool) -> Coding:
        """Return the columns, which span the constant too if ``full``."""
        omit = len(levels) - 1 if self.omit is None else _position(levels, self.omit)
        matrix = np.insert(np.eye(len(levels) - 1), omit, -1, axis=0)
        suffixes = [f"[S.{_name(level)}]" for i, level in enumerate(levels) if i != omit]
        return _with_constant("[mean]", suffixes, matrix, full)


@dataclass(frozen=True)
class Helmert:
    """Each level against the mean of those before it."""

    def code(self, levels: list[Any], full: bool) -> Coding:
        """Return the columns, which span the constant too if ``full``."""
        suffixes = [f"[H.{_name(level)}]" for level in levels[1:]]
        # Column j has j at level j, counted from 0, and -1 at each level before it.
        level, j = np.ogrid[: len(levels), 1 : len(levels)]
        matrix = np.select([level == j, level < j], [j, -1.0])
        return _with_constant("[H.intercept]", suffixes, matrix, full)


@dataclass(frozen=True)
class Diff:
    """Each level against the one before it."""

    def code(self, levels: list[Any], full: bool) -> Coding:
        """Return the columns, which span the constant too if ``full``."""
        # Column j steps up by 1 at level j, counted from 0, and sums to zero.
        level, j = np.ogrid[: len(levels), 1 : len(levels)]
        matrix = j / len(levels) - (level < j)
        names = [f"[D.{_name(level)}]" for level in levels]
        return _with_constant(names[0], names[1:] if full else names[:-1], matrix, full)


@dataclass(frozen=True)
class Poly:
    """Orthogonal polynomial trends over the levels, equally spaced unless ``scores`` are given."""

    scores: Any = None

    def code(self, levels: list[Any], full: bool) -> Coding:
        """Return the columns, which span the constant too if ``full``."""
        size = len(levels)
        if size > _MOST_POLYNOMIAL_LEVELS:
            raise DataError(f"{size:,} levels are too many for polynomial contrasts")
        scores = np.arange(size) if self.scores is None else np.asarray(self.scores, dtype=float)
        if len(set(scores.tolist())) != size or len(scores) != size:
            raise DataError(f"Poly needs one distinct score for each of the {size} levels")
        # Orthogonalising each new power twice stays accurate. A library's three-term recurrence
        # has lost half of its digits by 40 levels.
        basis = np.full((size, size), size**-0.5)
        for degree in range(1, size):
            column, lower = (scores - scores.mean()) * basis[:, degree - 1], basis[:, :degree]
            for _ in range(2):
                column -= lower @ (lower.T @ column)
            basis[:, degree] = column / np.linalg.norm(column)
        suffixes = [".Linear", ".Quadratic", ".Cubic", *(f"^{d}" for d in range(4, size))]
        return _with_constant(".Constant", suffixes[: size - 1], basis[:, 1:], full)


@dataclass(frozen=True)
class Custom:
    """A matrix with one row for each level, or one of patsy's contrast objects."""

    source: Any

    def code(self, levels: list[Any], full: bool) -> Coding:
        """Return the columns as they were given."""
        source = self.source() if isinstance(self.source, type) else self.source
        if hasattr(source, "code_with_intercept"):
            source = (source.code_with_intercept if full else source.code_without_intercept)(levels)
        matrix = np.asarray(getattr(source, "matrix", source), dtype=float)
        matrix = matrix[:, None] if matrix.ndim == 1 else matrix
        if matrix.ndim != 2 or len(matrix) != len(levels) or not np.isfinite(matrix).all():
            raise DataError(
                f"the contrast matrix needs a row of numbers for each of the {len(levels)} levels "
                "in the fitted rows"
            )
        default = [f"[custom{i}]" for i in range(matrix.shape[1])]
        return Coding(list(getattr(source, "column_suffixes", default)), matrix=matrix)


@dataclass(frozen=True)
class AsInR:
    """A contrast under R's name. Where patsy adds a constant to it, R uses indicators instead."""

    contrast: Sum | Helmert | Poly

    def code(self, levels: list[Any], full: bool) -> Coding:
        """Return the columns, which span the constant too if ``full``."""
        return _indicators(levels) if full else self.contrast.code(levels, full)


Contrast = Treatment | Sum | Helmert | Diff | Poly | Custom | AsInR
R_POLY = AsInR(Poly())


def contr_treatment(n: Any = None, base: int = 1) -> Treatment:
    """Return R's ``contr.treatment``, whose base counts from 1."""
    if base < 1:
        raise FormulaError("base counts from 1")
    return Treatment(position=int(base) - 1)


def sized(contrast: Contrast, n: Any = None) -> Contrast:
    """Return a contrast for R's ``contr.sum(n)`` and the like; the data gives the size."""
    return contrast
