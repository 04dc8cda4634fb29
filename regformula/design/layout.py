"""The columns of a design: which product of contrasts and atoms each one is, and its name.

An atom is one numeric input, such as ``x`` or ``log(z)``, and a monomial is a product of powers of
atoms. A coding turns a factor into columns. Every column of a design is one monomial times one
column from each of some codings: ``g[T.b]:I(x ** 2)`` is x² times the indicator of level b.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from regformula.data.values import Array
from regformula.errors import DataError
from regformula.expressions.contrasts import Coding

# From this many columns, indicators are summed by group instead of being written out.
_GROUPED_FROM = 8

# A product of powers of atoms, as sorted (atom, exponent) pairs. Keeping this structure is what
# lets powers be built on a shifted variable.
Monomial: TypeAlias = tuple[tuple[int, int], ...]
# The number of each of some factors, and how it is coded.
Codings: TypeAlias = tuple[tuple[int, Coding], ...]


class Group(NamedTuple):
    """The columns that share a monomial and differ only in the levels of some factors.

    Attributes
    ----------
    codings : tuple of (int, Coding)
        The number of each factor, and how it is coded here.
    positions : sequence of int
        The design's column for each combination of the codings' columns, first factor fastest.
    occurring : ndarray, optional
        If only the combinations that occur in the fitted rows have a column: their numbers in
        that order, ascending.
    """

    monomial: Monomial
    codings: Codings
    positions: Sequence[int]
    occurring: Array | None = None

    @property
    def is_grouped(self) -> bool:
        """Whether these are many indicators, so that a row's one column is all to store."""
        return len(self.positions) >= _GROUPED_FROM and are_indicators(self.codings)

    def column_in_rows(self, codes: Sequence[Array]) -> Array:
        """Return which of these indicators is 1 in each row, or their number if none is."""
        combination = combination_of(self.codings, codes)
        if self.occurring is None:
            return combination
        known = np.append(self.occurring, width_of(self.codings))
        column = np.searchsorted(known, combination)
        if (known[column] != combination).any():
            raise DataError(
                "This needs a combination of levels that occurs in no fitted row, and the model "
                "has no estimate for it."
            )
        return column


def multiply(*monomials: Monomial) -> Monomial:
    """Return the product of monomials."""
    if len(monomials) < 2:
        return monomials[0] if monomials else ()
    exponents: Counter[int] = Counter()
    for monomial in monomials:
        exponents.update(dict(monomial))
    return tuple(sorted(exponents.items()))


def divided(monomial: Monomial, atom: int) -> Monomial:
    """Return a monomial with one power less of one of its atoms."""
    return tuple([(a, k - (a == atom)) for a, k in monomial if (a, k) != (atom, 1)])


def are_indicators(codings: Codings) -> bool:
    """Return whether each row has at most one entry, a 1, in the product of some codings."""
    return all(coding.matrix is None for _, coding in codings)


def width_of(codings: Codings) -> int:
    """Return the number of columns in the product of some codings."""
    return math.prod(len(coding.suffixes) for _, coding in codings)


def combination_of(codings: Codings, codes: Sequence[Array]) -> Array:
    """Return each row's combination of indicators, or `width_of` if it is at a reference level."""
    width, stride, parts = width_of(codings), 1, []
    for factor, coding in codings:
        column_of = np.asarray(coding.column_of)
        parts.append(np.where(column_of < 0, width, column_of * stride).take(codes[factor]))
        stride *= len(coding.suffixes)
    return np.asarray(parts[0] if len(parts) == 1 else np.minimum(sum(parts), width))


@dataclass(frozen=True, eq=False)
class Layout:
    """The names and structure of a design's columns.

    Attributes
    ----------
    spans : dict
        The columns of each term, by label.
    centres : list of float
        A typical value of each atom, and last of the response.
    coarse : frozenset of int
        The atoms that come from float32 columns.
    references : frozenset of int
        The columns of levels that the formula names as references. They exist where a factor
        gets a column for every level, and are the first to give way if one must be aliased.
    """

    names: list[str]
    groups: list[Group]
    spans: dict[str, range]
    centres: list[float]
    coarse: frozenset[int] = frozenset()
    references: frozenset[int] = frozenset()

    @property
    def has_intercept(self) -> bool:
        """Whether the first column is the constant."""
        return bool(self.groups) and not (self.groups[0].monomial or self.groups[0].codings)

    def only(self, terms: Container[str]) -> Layout:
        """Return the layout of some of the terms, coded as they are here."""
        spans, old = {}, list[int]()
        for label, span in self.spans.items():
            if label in terms:
                spans[label] = range(len(old), len(old) + len(span))
                old += span
        new = {column: i for i, column in enumerate(old)}
        groups = [
            group._replace(positions=[new[column] for column in group.positions])
            for group in self.groups
            if group.positions[0] in new
        ]
        references = frozenset(new[column] for column in self.references if column in new)
        names = [self.names[i] for i in old]
        return replace(self, names=names, groups=groups, spans=spans, references=references)


def typical(values: Array, positions: Array | None = None) -> float:
    """Return the median of a few rows. Unlike a mean, it leaves whole numbers whole."""
    size = len(values if positions is None else positions)
    rows = slice(None, None, size // 16 | 1)
    few = sorted(values[rows if positions is None else positions[rows]].tolist())
    return float(few[len(few) // 2]) if few else 0.0
