"""Partitioned regression: some terms' coefficients, with the others partialled out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Unpack

from regformula.core.estimate import Estimate
from regformula.data.opening import open_source
from regformula.design.design import Design
from regformula.formula.terms import term_label
from regformula.formula.tokens import quote
from regformula.inference.partial import focused
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.least_squares.estimator import LeastSquares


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
    if not isinstance(controls, str):
        data = source = open_source(data)
        controls = " + ".join(quote(term) if term in source else term for term in controls) or "1"
    return make_model(formula, data, Partitioned(), options, controls)


@dataclass(frozen=True)
class Partitioned:
    """Least squares that reports the focal terms only."""

    supports = LeastSquares.supports

    def fit(self, design: Design) -> Estimate:
        """Estimate the coefficients."""
        assert design.origin is not None
        labels = [term_label(term) for term in design.origin.request.focal]
        return focused(LeastSquares().fit(design), design.layout, labels)
