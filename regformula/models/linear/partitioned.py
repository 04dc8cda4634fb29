"""Partitioned regression: some terms' coefficients, with the others partialled out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Unpack

from regformula.core.fit import Estimate
from regformula.data.opening import open_source
from regformula.design.design import Design
from regformula.design.request import Needs, unsupported
from regformula.errors import FormulaError
from regformula.formula.parser import parse
from regformula.formula.terms import Formula, Term, in_order, term_key, term_label
from regformula.formula.tokens import quote
from regformula.inference.partial import focused
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.linear.least_squares import LeastSquares

_FOCAL = "focal"


@model_function
def partitioned(
    formula: str, data: object, controls: str | Sequence[str], **options: Unpack[Options]
) -> Model:
    """Make a linear model of the formula's terms with the controls partialled out.

    The errors and degrees of freedom are the full model's. The result also has
    ``partial_rsquared`` and ``residualized``.

    Parameters
    ----------
    formula, data
    controls : str or list of str
        The right side of a formula, or a list of columns or terms.
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> penguins = rf.datasets.load("penguins")
    >>> model = rf.partitioned("bill_length_mm ~ bill_depth_mm", penguins, controls="species")
    >>> model.fit().params.round(3).to_dict()
    {'bill_depth_mm': 1.394}
    """
    source = open_source(data, f"{formula} {controls}")
    if not isinstance(controls, str):
        controls = " + ".join(quote(term) if term in source else term for term in controls) or "1"
    return make_model(formula, source, Partitioned(controls), options)


@dataclass(frozen=True)
class Partitioned:
    """Least squares that reports the focal terms only."""

    controls: str

    supports = LeastSquares.supports

    def needs(self, formula: Formula) -> Needs:
        """Return the full model. Controls come first, so it is a focal column that is aliased."""
        controls = parse(self.controls)
        if controls.response:
            raise FormulaError('controls= is a right side alone, such as "x1 + C(g)".')
        keys = {term_key(term) for term in controls.terms if term}
        if both := [term_label(term) for term in formula.terms if term_key(term) in keys]:
            raise FormulaError(f"{both[0]} is both a focal term and a control. Remove one of them.")
        absorbed = in_order(_absorbed(formula) + _absorbed(controls))
        has_intercept = () in formula.terms and () in controls.terms
        terms = [term for term in (*controls.terms, *formula.terms) if term or has_intercept]
        full = Formula(
            formula.response,
            in_order(terms),
            formula.offsets + controls.offsets,
            removed=formula.removed + controls.removed,
        )
        return Needs(full, parts={_FOCAL: Formula(None, formula.terms)}, absorbed=absorbed)

    def fit(self, design: Design) -> Estimate:
        """Estimate the coefficients."""
        labels = [term_label(term) for term in design.schema.parts[_FOCAL].terms if term]
        return focused(LeastSquares().fit(design), design.layout, labels)


def _absorbed(formula: Formula) -> tuple[Term, ...]:
    """Return the factors after the bar, and refuse any other part."""
    needs = Needs(formula).absorbing()
    if needs.formula.has_further_parts:
        raise unsupported(needs.formula)
    return needs.absorbed
