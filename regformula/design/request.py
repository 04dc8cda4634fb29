"""What to compile: a formula and the options that go with its rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from regformula.data.source import Source
from regformula.design.needs import ResponseKind
from regformula.errors import FormulaError
from regformula.expressions.scope import column_in
from regformula.formula.expressions import names
from regformula.formula.parser import DOT, parse
from regformula.formula.terms import Formula, Term, Variable, in_order, term_key, term_label


@dataclass(frozen=True)
class Request:
    """A formula with its weights, offsets, clusters and subset, and what its model needs.

    Attributes
    ----------
    response, parts, groups, columns, predicts_with
        As in `Needs`, but with all text parsed.
    focal : tuple of Term
        In a partitioned model, the terms that are not controls.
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
    focal: tuple[Term, ...] = ()


def expand(
    text: str, source: Source, beside: Formula | None = None, sharing: Sequence[object] = ()
) -> Formula:
    """Parse a formula, with ``.`` for every column that has no other role in it or ``beside``.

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
    if beside:
        taken += [*_in_other_roles(beside), *beside.variables]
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


def with_controls(focal: Formula, text: str, source: Source) -> Formula:
    """Return the full model. Controls come first, so it is a focal column that is aliased."""
    controls = expand(text, source, beside=focal)
    if controls.response:
        raise FormulaError('controls= is a right side alone, such as "x1 + C(g)".')
    keys = {term_key(term) for term in controls.terms if term}
    if both := [term_label(term) for term in focal.terms if term_key(term) in keys]:
        raise FormulaError(f"{both[0]} is both a focal term and a control. Remove one of them.")
    has_intercept = () in focal.terms and () in controls.terms
    if len(focal.bars) == len(controls.bars) == 1:
        terms = in_order(focal.bars[0].terms + controls.bars[0].terms)
        focal = replace(focal, bars=(replace(focal.bars[0], terms=terms),))
        controls = replace(controls, bars=())
    return replace(
        focal,
        terms=in_order(term for term in (*controls.terms, *focal.terms) if term or has_intercept),
        offsets=focal.offsets + controls.offsets,
        bars=focal.bars + controls.bars,
        brackets=focal.brackets + controls.brackets,
        grouped=focal.grouped + controls.grouped,
        removed=focal.removed + controls.removed,
    )
