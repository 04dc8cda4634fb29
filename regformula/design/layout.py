"""The columns of a design: which product of contrasts and atoms each one is, and its name."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from regformula import limits
from regformula.data.values import Array
from regformula.design.binding import Monomial, Numeric, multiply
from regformula.errors import DataError, FormulaError
from regformula.expressions.contrasts import Coding, Contrast
from regformula.expressions.nodes import blaming
from regformula.formula.terms import Term, term_label

# From this many columns, indicators are summed by group instead of being written out.
_GROUPED_FROM = 8


class Group(NamedTuple):
    """Adjacent or interleaved columns: one monomial times every cell of some coded factors."""

    monomial: Monomial
    codings: tuple[tuple[int, Coding], ...]
    positions: Sequence[int]

    @property
    def is_grouped(self) -> bool:
        """Whether each row has one entry here, so that only its cell needs to be stored."""
        return len(self.positions) >= _GROUPED_FROM and all(
            coding.matrix is None for _, coding in self.codings
        )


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
    """

    names: list[str]
    groups: list[Group]
    spans: dict[str, range]
    centres: list[float]
    coarse: frozenset[int] = frozenset()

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
        return replace(self, names=[self.names[i] for i in old], groups=groups, spans=spans)


def typical(values: Array, positions: Array | None = None) -> float:
    """Return the median of a few rows. Unlike a mean, it leaves whole numbers whole."""
    size = len(values if positions is None else positions)
    rows = slice(None, None, size // 16 | 1)
    few = sorted(values[rows if positions is None else positions[rows]].tolist())
    return float(few[len(few) // 2]) if few else 0.0


class Coder:
    """Lays out terms as columns, leaving out redundant dummies by patsy's rule."""

    def __init__(
        self,
        variables: Mapping[str, Numeric | int],
        levels: Sequence[Array],
        contrasts: Sequence[Contrast],
    ) -> None:
        self.variables, self.levels, self.contrasts = variables, levels, contrasts
        self.names: list[str] = []
        self.groups: list[Group] = []
        self.spans: dict[str, range] = {}
        self._spanned: set[tuple[frozenset[str], frozenset[int]]] = set()
        self._codings: dict[tuple[int, bool], Coding] = {}

    def add(self, term: Term) -> None:
        """Append a term's columns."""
        start, label = len(self.names), term_label(term)
        parts = {variable.label: self.variables[variable.label] for variable in term}
        plain = [
            p.monomials[0] for p in parts.values() if type(p) is Numeric and p.suffixes == [""]
        ]
        if len(plain) == len(parts):
            # Most terms are one plain column, with nothing to code or to cross.
            self._spanned.add((frozenset(parts), frozenset()))
            self.groups.append(Group(multiply(*plain), (), [start]))
            self.names.append(label)
        else:
            self._add_coded(term, list(parts.items()))
        if len(self.names) > limits.COLUMNS:
            raise too_wide(label, len(self.names))
        self.spans[label] = range(start, len(self.names))

    def _add_coded(self, term: Term, parts: list[tuple[str, Numeric | int]]) -> None:
        factors = [part for _, part in parts if isinstance(part, int)]
        numeric = frozenset([label for label, part in parts if not isinstance(part, int)])
        self._check_size(term, [part for _, part in parts], len(factors))
        for piece in self._new_pieces(numeric, factors):
            self._add_piece(
                [(k, v) for k, v in parts if not isinstance(v, int) or v in piece], piece
            )

    def _check_size(self, term: Term, parts: list[Numeric | int], factors: int) -> None:
        sizes = [len(self.levels[p] if isinstance(p, int) else p.suffixes) for p in parts]
        if math.prod(sizes) > limits.COLUMNS or 2**factors > limits.COLUMNS:
            raise too_wide(term_label(term), max(math.prod(sizes), 2**factors))

    def _new_pieces(self, numeric: frozenset[str], factors: list[int]) -> list[dict[int, bool]]:
        """Return how to code a term's factors: for each piece, which get a column for every level.

        A term spans one piece for each subset of its factors, all with contrasts. Pieces that an
        earlier term spans are left out. Two that differ by one factor then join, with that factor
        in full, which is what gives ``0 + g`` a column for each level.
        """
        pieces: dict[frozenset[int], dict[int, bool]] = {}
        for size in range(len(factors) + 1):
            for subset in itertools.combinations(factors, size):
                if (numeric, key := frozenset(subset)) not in self._spanned:
                    self._spanned.add((numeric, key))
                    pieces[key] = dict.fromkeys(subset, False)
        while len(pieces) > 1 and _join_two(pieces, factors):
            pass
        return list(pieces.values())

    def _coding(self, label: str, factor: int, full: bool) -> Coding:
        if (factor, full) not in self._codings:
            with blaming(label):
                levels = self.levels[factor].tolist()
                self._codings[factor, full] = self.contrasts[factor].code(levels, full)
        return self._codings[factor, full]

    def _add_piece(self, parts: list[tuple[str, Numeric | int]], full: dict[int, bool]) -> None:
        start = len(self.names)
        coded = [self._coding(k, v, full[v]) if isinstance(v, int) else v for k, v in parts]
        labels = [[k + s for s in c.suffixes] for (k, _), c in zip(parts, coded, strict=True)]
        # As in patsy, the leftmost variable varies fastest.
        self.names += [
            ":".join(row[::-1]) or "Intercept" for row in itertools.product(*labels[::-1])
        ]
        span = range(start, len(self.names))
        if not span:
            return
        codings = tuple(
            (v, c) for (_, v), c in zip(parts, coded, strict=True) if isinstance(c, Coding)
        )
        numerics = {axis: c.monomials for axis, c in enumerate(coded) if isinstance(c, Numeric)}
        for choice in itertools.product(*(range(len(m)) for m in reversed(numerics.values()))):
            chosen = dict(zip(reversed(numerics), choice, strict=True))
            positions: Sequence[int] = span
            if any(len(monomials) > 1 for monomials in numerics.values()):
                grid = np.reshape(span, [len(c.suffixes) for c in coded], order="F")
                index = tuple(chosen.get(axis, slice(None)) for axis in range(len(coded)))
                positions = np.ravel(grid[index], order="F").tolist()
            monomial = (
                multiply(*[numerics[axis][i] for axis, i in chosen.items()]) if chosen else ()
            )
            self.groups.append(Group(monomial, codings, positions))  # type: ignore[arg-type]

    def layout(self, centres: list[float], coarse: frozenset[int]) -> Layout:
        """Return the finished layout."""
        if len(set(self.names)) < len(self.names):
            twice = next(name for name in self.names if self.names.count(name) > 1)
            raise FormulaError(f"Two columns would be named {twice!r}. Rename a column or a level.")
        return Layout(self.names, self.groups, self.spans, centres, coarse)


def _join_two(pieces: dict[frozenset[int], dict[int, bool]], factors: list[int]) -> bool:
    for key, short in pieces.items():
        for factor in factors:
            long = None if factor in key else pieces.get(key | {factor})
            if long is not None and not long[factor] and short.items() <= long.items():
                long[factor] = True
                del pieces[key]
                return True
    return False


def too_wide(label: str, columns: int) -> DataError:
    """Return the error for a design past the limit."""
    return DataError(
        f"With {label[:200]} the design has at least {min(columns, 10**12):,} columns, and the "
        f"limit is {limits.COLUMNS:,}. If this is an identifier, leave it out, or absorb it as in "
        '"y ~ x | id".'
    )
