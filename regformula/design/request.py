"""What to compile: a formula and the options that go with its rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from regformula.data.source import Source
from regformula.design.needs import ResponseKind
from regformula.expressions.scope import column_in
from regformula.formula.expressions import names
from regformula.formula.operands import DOT
from regformula.formula.parser import parse
from regformula.formula.terms import Formula, Term, Variable


@dataclass(frozen=True)
class Request:
    """A formula with its weights, offsets, clusters and subset, and what its model needs.

    Attributes
    ----------
    weights_are : {"variances", "counts", "unsettled"}
        What ``weights`` are. Those of ``weights=`` are unsettled until the response has been seen.
    panel : tuple, optional
        The variables that name a row's unit, and its time.
    response, parts, groups, columns, predicts_with
        As in `Needs`, but with all text parsed.
    """

    formula: Formula
    weights: Variable | None = None
    frequencies: Variable | None = None
    offsets: tuple[Variable, ...] = ()
    clusters: tuple[Term, ...] = ()
    subset: Variable | None = None
    missing: str = "drop"
    response: ResponseKind = "numbers"
    parts: Mapping[str, Formula] = field(default_factory=dict)
    groups: Mapping[str, Term] = field(default_factory=dict)
    columns: Mapping[str, Variable] = field(default_factory=dict)
    predicts_with: tuple[str, ...] = ()
    panel: tuple[Term, Variable] | None = None
    sampling_weights: Variable | None = None
    weights_are: Literal["variances", "counts", "unsettled"] = "variances"

    def weighted_like(self, other: Request) -> Request:
        """Return the request with another's weights."""
        return replace(
            self,
            weights=other.weights,
            frequencies=other.frequencies,
            sampling_weights=other.sampling_weights,
            weights_are=other.weights_are,
        )


def expand(text: str, source: Source, sharing: Sequence[object] = ()) -> Formula:
    """Parse a formula, with ``.`` for every column that has no other role in it.

    The parts in ``sharing`` keep no column from ``.``.
    """
    if not isinstance(text, str):
        raise TypeError(
            f'The formula comes first, as a string such as "y ~ x", not {type(text).__name__}.'
        )
    formula = parse(text)
    if "." not in text or not any(DOT in term for term in formula.terms):
        return formula
    bars = tuple(bar for bar in formula.bars if bar not in sharing)
    taken = _in_other_roles(replace(formula, bars=bars))
    return parse(text, other_columns(taken, source))


def other_columns(taken: list[Variable], source: Source) -> tuple[str, ...]:
    """Return the columns that none of the variables reads."""
    found = (column_in(name, source) for variable in taken for name in names(variable.tree))
    used = {match[0] for match in found if match}
    return tuple(name for name in source.names if name not in used)


def _in_other_roles(formula: Formula) -> list[Variable]:
    taken = [formula.response] if formula.response else []
    for part in (*formula.bars, *formula.brackets):
        taken += [variable for term in (*part.left, *part.terms) for variable in term]
    return taken + [variable for grouped in formula.grouped for variable in grouped.group]
