"""fixest's ``i()``: an indicator for each level of a factor, perhaps times another variable.

``i(t, treated, ref=-1)`` has the columns ``t::-2:treated``, ``t::0:treated`` and so on, and none
for the reference -1. Its value here is a factor with the contrast `Indicators`. The design does the
multiplying.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from regformula.data.source import Chunk
from regformula.data.values import Factor, Value, as_factor, label_array
from regformula.errors import DataError, FormulaError, listing
from regformula.expressions.contrasts import Coding
from regformula.expressions.factors import cross
from regformula.expressions.levels import find_level, plain_text
from regformula.expressions.nodes import Apply, Constant, Function, Node, evaluate, spell_node
from regformula.expressions.operations import combine
from regformula.expressions.transforms import Sample


@dataclass(frozen=True)
class Selection:
    """The levels of one factor that get columns: all or those in ``keep``, less ``ref``."""

    name: str
    ref: Any = None
    keep: Any = None

    def chosen(self, levels: list[Any]) -> list[Any]:
        """Return those of some levels that get columns."""
        known = label_array(levels)
        if self.ref is True and not isinstance(levels[0], bool):
            references = {0}
        else:
            references = {find_level(known, level) for level in _listed(self.ref)}
        chosen = [level for i, level in enumerate(levels) if i not in references]
        if self.keep is not None:
            wanted = set(map(plain_text, combine(self.keep)))
            chosen = [level for level in chosen if plain_text(level) in wanted]
        if not chosen:
            raise DataError(f"ref= and keep= leave none of the levels {listing(levels)}")
        return chosen

    def name_of(self, level: Any) -> str:
        """Return a level as it stands in a column's name."""
        text = plain_text(level)
        return f"{self.name}::{text.upper() if isinstance(level, bool) else text}"


@dataclass(frozen=True)
class Indicators:
    """The contrast of ``i()``. With two factors, its levels are pairs.

    Attributes
    ----------
    selections : tuple of Selection
        One for each factor.
    multiplier : str, optional
        The name of the numeric variable that multiplies each indicator.
    """

    selections: tuple[Selection, ...]
    multiplier: str | None = None

    @property
    def is_explicit(self) -> bool:
        """Whether its columns are fixed. If not, it drops a level where any factor would."""
        is_selected = any(s.ref is not None or s.keep is not None for s in self.selections)
        return is_selected or self.multiplier is not None

    def code(self, levels: list[Any], full: bool) -> Coding:
        """Return the columns."""
        cells = levels if len(self.selections) > 1 else [(level,) for level in levels]
        has_column = np.ones(len(cells), dtype=bool)
        for selection, own_levels in zip(self.selections, zip(*cells, strict=True), strict=True):
            chosen = set(selection.chosen(list(dict.fromkeys(own_levels))))
            has_column &= [level in chosen for level in own_levels]
        if not (full or self.is_explicit):
            has_column[0] = False
        names = [self.name_of(cell) for cell in itertools.compress(cells, has_column)]
        return Coding(names, np.where(has_column, has_column.cumsum() - 1, -1), has_own_names=True)

    def name_of(self, cell: tuple[Any, ...]) -> str:
        """Return the name of the column for a level of each factor."""
        parts = [s.name_of(level) for s, level in zip(self.selections, cell, strict=True)]
        return ":".join([*parts, self.multiplier] if self.multiplier else parts)


def indicators(
    factor_var: Sample,
    var: Any = None,
    ref: Any = None,
    keep: Any = None,
    *,
    ref2: Any = None,
    keep2: Any = None,
    **others: Any,
) -> Node:
    """Return fixest's ``i()``. As there, a constant in place of ``var`` is the reference."""
    if others:
        raise FormulaError(
            f"i() has no argument {listing(others)}. It takes ref=, keep=, ref2= and keep2=; "
            "to bin levels, use pmin(), pmax() or ifelse() inside it"
        )
    if not isinstance(factor_var, Sample):
        raise FormulaError("i() takes a column first, as in i(year, treated, ref=2000)")
    if var is not None and not isinstance(var, Sample):
        if ref is not None:
            raise FormulaError("the second argument of i() must be a column")
        var, ref = None, var
    if isinstance(ref, Sample) or isinstance(keep, Sample):
        raise FormulaError("i() takes at most two columns. Join others with interaction()")
    first = Selection(spell_node(factor_var.node), ref, keep)
    if var is not None and isinstance(var.first, Factor) and var.first.kind != "logical":
        contrast = Indicators((first, Selection(spell_node(var.node), ref2, keep2)))
        return Apply(INDICATORS, (_pairs(factor_var, var), Constant(contrast)))
    if ref2 is not None or keep2 is not None:
        raise FormulaError("ref2= and keep2= need a second factor, as in i(year, i.cohort)")
    if var is None:
        return Apply(INDICATORS, (factor_var.node, Constant(Indicators((first,)))))
    contrast = Indicators((first,), multiplier=spell_node(var.node))
    return Apply(INDICATORS, (factor_var.node, Constant(contrast), var.node))


class IndicatorCall(NamedTuple):
    """The parts of a learned ``i()``."""

    factor: Apply
    contrast: Indicators
    multiplier: Node | None


def split_indicators(node: Node) -> IndicatorCall | None:
    """Return the parts of a node that is an ``i()``, or else None."""
    if not isinstance(node, Apply) or node.function != INDICATORS:
        return None
    labels, contrast, *multiplier = node.args
    return IndicatorCall(
        replace(node, args=(labels, contrast)),
        evaluate(contrast, Chunk({}, 0)),
        multiplier[0] if multiplier else None,
    )


def _pairs(first: Sample, second: Sample) -> Node:
    """Return the factor of the pairs of levels, the second varying fastest."""
    return cross([second, first], lambda cell: cell[::-1])


def _with_indicators(value: Value, contrast: Indicators, multiplier: Value = None) -> Factor:
    factor = as_factor(value)
    # Digits in text are labels here, as they are in C().
    kind = "plain" if factor.kind in ("text", "strings") else factor.kind
    return replace(factor, kind=kind, contrast=contrast)


def _listed(levels: Any) -> list[Any]:
    return [] if levels is None else combine(levels)


INDICATORS = Function("indicators", _with_indicators)
