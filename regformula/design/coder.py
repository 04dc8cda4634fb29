"""Lay out terms as columns, leaving out redundant dummies by patsy's rule.

Coded with contrasts, a factor spans its effects but not the constant. So the term ``a:b`` spans
four pieces: 1, a, b and a:b, each with contrasts. The pieces that an earlier term spans are left
out. Two of the rest that differ by one factor then join, with a column for every level of that
factor. In ``a + a:b`` the pieces b and a:b are new, and join as (all of a):(contrasts of b).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from regformula import limits
from regformula.data.values import Array
from regformula.design.binding import Numeric
from regformula.design.layout import Codings, Group, Layout, are_indicators, multiply, width_of
from regformula.errors import DataError, FormulaError
from regformula.expressions.contrasts import Coding, Contrast, Treatment
from regformula.expressions.nodes import blaming
from regformula.formula.terms import Term, term_label

# The factors of a piece, and for each whether it gets a column for every level.
Piece: TypeAlias = dict[int, bool]
# A term's variables by label: the columns of a numeric one, or the number of a factor.
Bound: TypeAlias = Mapping[str, Numeric | int]


class TooWide(DataError):
    """The design has more columns than the limit."""


def too_wide(label: str, columns: int, most: int = limits.COLUMNS) -> TooWide:
    """Return the error for a design past the limit."""
    return TooWide(
        f"With {label[:200]} the design has at least {min(columns, 10**12):,} columns, and the "
        f"limit is {most:,}. If this is an identifier, leave it out, or absorb it as in "
        '"y ~ x | id".'
    )


@dataclass(frozen=True, eq=False)
class Coder:
    """What decides the columns of any terms.

    Attributes
    ----------
    levels, contrasts : sequence
        Those of each factor.
    rows : int, optional
        The number of rows, if it is known. Far more columns than rows are refused.
    occurring : callable, optional
        Returns which combinations of some indicators occur. If given, only those get columns.
    most : int
        The limit on the columns of all terms together.
    """

    variables: Bound
    levels: Sequence[Array]
    contrasts: Sequence[Contrast]
    rows: int | None = None
    occurring: Callable[[Codings], Array] | None = None
    most: int = limits.COLUMNS

    def layout(
        self,
        terms: Sequence[Term],
        centres: list[float],
        coarse: frozenset[int],
        spanned: Sequence[Term] = (),
    ) -> Layout:
        """Return the columns of some terms, beside others that are ``spanned`` without columns.

        `Layout` describes the other arguments.
        """
        columns = _LayoutBuilder(self)
        for term in spanned:
            columns.leave_out(term)
        for term in terms:
            columns.add(term)
        names = columns.names
        if self.rows is not None and len(names) > max(2 * self.rows, limits.SURPLUS):
            raise TooWide(
                f"The design has {len(names):,} columns for {self.rows:,} rows, and the "
                f"limit is {limits.SURPLUS:,} or twice the rows. Use fewer terms, or rf.lasso."
            )
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise FormulaError(f"Two columns would be named {twice!r}. Rename a column or a level.")
        references = frozenset(columns.references)
        return Layout(names, columns.groups, columns.spans, centres, coarse, references)


@dataclass
class _LayoutBuilder:
    """A layout in the making."""

    coder: Coder
    names: list[str] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    spans: dict[str, range] = field(default_factory=dict)
    references: set[int] = field(default_factory=set)
    # The pieces so far, each as its numeric variables and its factors.
    spanned: set[tuple[frozenset[str], frozenset[int]]] = field(default_factory=set)
    codings: dict[tuple[int, bool], Coding] = field(default_factory=dict)

    def add(self, term: Term) -> None:
        """Append a term's columns."""
        start, label = len(self.names), term_label(term)
        bound = {variable.label: self.coder.variables[variable.label] for variable in term}
        numerics = [v for v in bound.values() if isinstance(v, Numeric)]
        plain = [v.monomials[0] for v in numerics if v.suffixes == [""] and v.factor is None]
        if len(plain) == len(bound):
            # Most terms are one plain column, with nothing to code or to cross.
            self.spanned.add((frozenset(bound), frozenset()))
            self.groups.append(Group(multiply(*plain), (), [start]))
            self.names.append(label)
        else:
            self._check_size(label, bound)
            for piece in self._new_pieces(bound):
                present = {k: v for k, v in bound.items() if isinstance(v, Numeric) or v in piece}
                self._add_piece(label, *self._with_indicators(present, piece))
        if len(self.names) > self.coder.most:
            raise too_wide(label, len(self.names), self.coder.most)
        self.spans[label] = range(start, len(self.names))

    def leave_out(self, term: Term) -> None:
        """Count a term of factors as spanned, and so its margins too, but not the constant."""
        bound = [self.coder.variables.get(variable.label) for variable in term]
        factors = [v for v in bound if isinstance(v, int)]
        for size in range(1, len(factors) + 1):
            for subset in itertools.combinations(factors, size):
                self.spanned.add((frozenset(), frozenset(subset)))

    def _check_size(self, label: str, bound: Bound) -> None:
        """Refuse a term that is far too wide, before any work goes into it."""
        levels = [len(self.coder.levels[v]) for v in bound.values() if isinstance(v, int)]
        widths = [len(v.suffixes) for v in bound.values() if isinstance(v, Numeric)]
        size, pieces = math.prod(levels + widths), 2 ** len(levels)
        # Combinations that get no column must still be numbered, and their numbers added.
        most = limits.COLUMNS if self.coder.occurring is None else 2**56
        if size > most or pieces > limits.COLUMNS:
            raise too_wide(label, max(size, pieces))

    def _new_pieces(self, bound: Bound) -> list[Piece]:
        """Return the pieces that a term adds, joined as far as they can be."""
        factors = [v for v in bound.values() if isinstance(v, int)]
        numeric = frozenset([label for label, v in bound.items() if isinstance(v, Numeric)])
        pieces: dict[frozenset[int], Piece] = {}
        for size in range(len(factors) + 1):
            for subset in itertools.combinations(factors, size):
                key = frozenset(subset)
                if (numeric, key) not in self.spanned:
                    self.spanned.add((numeric, key))
                    pieces[key] = dict.fromkeys(subset, False)
        while len(pieces) > 1 and _join_two(pieces, factors):
            pass
        return list(pieces.values())

    def _with_indicators(self, bound: Bound, piece: Piece) -> tuple[Bound, Piece]:
        """Split each ``i(t, x)`` into its factor, which names the columns, and a nameless x."""
        split: dict[str, Numeric | int] = {}
        for label, v in bound.items():
            if isinstance(v, int) or v.factor is None or v.indicators is None:
                split[label] = v
                continue
            if (v.factor, False) not in self.codings:
                with blaming(label):
                    levels = self.coder.levels[v.factor].tolist()
                    self.codings[v.factor, False] = v.indicators.code(levels, full=False)
            split[label], split[f"multiplier of {label}"] = v.factor, v
            piece = {**piece, v.factor: False}
        return split, piece

    def _coding(self, label: str, factor: int, full: bool) -> Coding:
        if (factor, full) not in self.codings:
            with blaming(label):
                levels = self.coder.levels[factor].tolist()
                self.codings[factor, full] = self.coder.contrasts[factor].code(levels, full)
        return self.codings[factor, full]

    def _add_piece(self, label: str, bound: Bound, piece: Piece) -> None:
        """Append the product of some variables' columns. As in patsy, the first varies fastest."""
        coded = {
            k: self._coding(k, v, piece[v]) if isinstance(v, int) else v for k, v in bound.items()
        }
        codings = tuple(
            (v, self.codings[v, piece[v]]) for v in bound.values() if isinstance(v, int)
        )
        shape = [len(item.suffixes) for item in coded.values()]
        if not bound:
            self.groups.append(Group((), (), [len(self.names)]))
            self.names.append("Intercept")
            return
        occurring, size = None, math.prod(shape)
        is_crossed = len(codings) > 1 and are_indicators(codings) and size == width_of(codings)
        if self.coder.occurring and is_crossed and size:
            occurring = self.coder.occurring(codings)
            size = len(occurring)
        if size > limits.COLUMNS:
            raise too_wide(label, size)
        if not size:
            return
        # For each variable, which of its own columns goes into each of the product's.
        numbers = np.arange(size) if occurring is None else occurring
        choices = dict(zip(coded, np.unravel_index(numbers, shape, order="F"), strict=True))
        positions = np.arange(len(self.names), len(self.names) + size)
        words = [_names(k, coded[k], choices[k]) for k in coded]
        self.names += map(":".join, zip(*filter(None, words), strict=True))
        for k, v in bound.items():
            if isinstance(v, int) and piece[v] and _names_reference(self.coder.contrasts[v]):
                reference = np.argmin(np.asarray(self._coding(k, v, full=False).column_of))
                self.references.update(positions[choices[k] == reference].tolist())
        numerics = {k: v for k, v in reversed(coded.items()) if isinstance(v, Numeric)}
        for choice in itertools.product(*(range(len(v.monomials)) for v in numerics.values())):
            monomials, chosen = [], np.ones(size, dtype=bool)
            for (k, numeric), i in zip(numerics.items(), choice, strict=True):
                monomials.append(numeric.monomials[i])
                chosen &= choices[k] == i
            columns = positions[chosen].tolist()
            self.groups.append(Group(multiply(*monomials), codings, columns, occurring))


def _names(label: str, coded: Coding | Numeric, columns: Array) -> list[str]:
    """Return what one variable adds to the name of each of a product's columns, if anything."""
    if isinstance(coded, Numeric) and coded.factor is not None:
        return []
    start = "" if isinstance(coded, Coding) and coded.has_own_names else label
    return [start + coded.suffixes[i] for i in columns.tolist()]


def _names_reference(contrast: Contrast) -> bool:
    return isinstance(contrast, Treatment) and contrast != Treatment()


def _join_two(pieces: dict[frozenset[int], Piece], factors: list[int]) -> bool:
    """Join a piece to one that has one more factor, and return whether there were two such."""
    for key, short in pieces.items():
        for factor in factors:
            long = None if factor in key else pieces.get(key | {factor})
            if long is not None and not long[factor] and short.items() <= long.items():
                long[factor] = True
                del pieces[key]
                return True
    return False
