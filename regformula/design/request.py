"""What to compile: a formula and the options that go with its rows."""

from __future__ import annotations

from dataclasses import dataclass, replace

from regformula.data.source import Source
from regformula.errors import FormulaError
from regformula.expressions.scope import column_in
from regformula.formula.expressions import names
from regformula.formula.parser import DOT, parse
from regformula.formula.terms import Formula, Term, Variable, in_order, term_key, term_label


@dataclass(frozen=True)
class Request:
    """A formula with its weights, offsets, clusters and subset.

    Attributes
    ----------
    counts : bool
        Whether a response of two columns means successes and failures.
    focal : tuple of Term
        In a partitioned model, the terms that are not controls.
    """

    formula: Formula
    weights: Variable | None = None
    frequencies: Variable | None = None
    offsets: tuple[Variable, ...] = ()
    clusters: tuple[Variable, ...] = ()
    subset: Variable | None = None
    missing: str = "drop"
    counts: bool = False
    focal: tuple[Term, ...] = ()


def expand(text: str, source: Source, beside: Formula | None = None) -> Formula:
    """Parse a formula, with ``.`` for every column that is not the response or absorbed."""
    if not isinstance(text, str):
        raise TypeError(
            f'The formula comes first, as a string such as "y ~ x", not {type(text).__name__}.'
        )
    formula = parse(text)
    if "." not in text or not any(DOT in term for term in formula.terms):
        return formula
    taken = [variable for term in formula.absorbed for variable in term]
    taken += [formula.response] if formula.response else []
    if beside:
        taken += [beside.response] if beside.response else []
        taken += [variable for term in (*beside.terms, *beside.absorbed) for variable in term]
    found = (column_in(name, source) for variable in taken for name in names(variable.tree))
    used = {match[0] for match in found if match}
    return parse(text, tuple(name for name in source.names if name not in used))


def with_controls(focal: Formula, text: str, source: Source) -> Formula:
    """Return the full model. Controls come first, so it is a focal column that is aliased."""
    controls = expand(text, source, beside=focal)
    if controls.response:
        raise FormulaError('controls= is a right side alone, such as "x1 + C(g)".')
    keys = {term_key(term) for term in controls.terms if term}
    if both := [term_label(term) for term in focal.terms if term_key(term) in keys]:
        raise FormulaError(f"{both[0]} is both a focal term and a control. Remove one of them.")
    has_intercept = () in focal.terms and () in controls.terms
    return replace(
        focal,
        terms=in_order(term for term in (*controls.terms, *focal.terms) if term or has_intercept),
        offsets=focal.offsets + controls.offsets,
        absorbed=in_order(focal.absorbed + controls.absorbed),
        removed=focal.removed + controls.removed,
    )
