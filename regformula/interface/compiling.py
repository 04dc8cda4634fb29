"""Compile a formula on its data, in the way that an estimator asks for."""

from __future__ import annotations

from dataclasses import replace

from regformula.data.source import Source
from regformula.design.design import Design
from regformula.design.request import Request, with_controls
from regformula.errors import Error, FormulaError
from regformula.expressions.scope import Scope


def compile_for(
    estimator: object,
    formula: str,
    request: Request,
    source: Source,
    scope: Scope,
    controls: str | None = None,
) -> Design:
    """Return the design that an estimator will fit, or raise if it would ignore an option."""
    if not callable(getattr(estimator, "fit", None)) or isinstance(estimator, type):
        raise TypeError("estimator= must be an object with a fit(design) method, not a class.")
    if request.formula.response is None:
        raise FormulaError(
            f'The formula has no response. Write it as "y ~ {formula.lstrip(" ~")[:60]}".'
        )
    if controls is not None:
        focal = tuple(term for term in request.formula.terms if term)
        request = replace(
            request, formula=with_controls(request.formula, controls, source), focal=focal
        )
    if getattr(estimator, "counts", False):
        request = replace(request, counts=True)
    _check_supported(estimator, request)
    design = Design.compile(request, source, scope)
    if not design.layout.names:
        raise FormulaError("The model has no columns. Add a term, or keep the intercept.")
    return design


def _check_supported(estimator: object, request: Request) -> None:
    supports, name = getattr(estimator, "supports", ()), type(estimator).__name__
    if request.formula.absorbed and "absorbed" not in supports:
        raise FormulaError(
            "Absorbing factors with '|' is supported only in linear models fitted by least "
            f"squares. Add them as terms, as in C({request.formula.absorbed[0][0].code})."
        )
    offsets = request.offsets or request.formula.offsets
    used = {"weights": request.weights, "freq_weights": request.frequencies, "offset": offsets}
    for option, value in used.items():
        if value and option not in supports:
            raise Error(
                f"The estimator {name} does not declare {option!r} in its `supports`, so would "
                "ignore it. Leave it out, or use an estimator that handles it."
            )
