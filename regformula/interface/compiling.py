"""Compile a formula on its data, in the way that an estimator asks for."""

from __future__ import annotations

from dataclasses import replace

from regformula.data.source import Source
from regformula.design.design import Design
from regformula.design.needs import Needs, unsupported
from regformula.design.panel import expand_ranges
from regformula.design.request import Request, expand, other_columns
from regformula.errors import Error, FormulaError
from regformula.expressions.scope import Scope
from regformula.formula.operands import DOT
from regformula.formula.parser import parse
from regformula.formula.terms import Formula, Variable, in_order
from regformula.interface.options import as_groups, as_variable


def compile_for(
    estimator: object, formula: str, request: Request, source: Source, scope: Scope
) -> Design:
    """Return the design that an estimator will fit, or raise if it would ignore an option."""
    if not callable(getattr(estimator, "fit", None)) or isinstance(estimator, type):
        raise TypeError("estimator= must be an object with a fit(design) method, not a class.")
    if request.formula.response is None:
        raise FormulaError(
            f'The formula has no response. Write it as "y ~ {formula.lstrip(" ~")[:60]}".'
        )
    needs = declared_needs(estimator, expand_ranges(request.formula, request, source, scope))
    if equations := [needs.parts[name] for name in needs.predicts_with if name in needs.parts]:
        # What a second equation uses is still among "all other columns" of the first.
        shared = expand(formula, source, sharing=equations)
        needs = declared_needs(estimator, expand_ranges(shared, request, source, scope))
    if request.panel:
        # The estimator may have added terms of its own.
        needs = replace(needs, formula=expand_ranges(needs.formula, request, source, scope))
    request, source = _with_needs(request, needs, source)
    _check_supported(estimator, request)
    design = Design.compile(request, source, scope)
    if not design.layout.names:
        raise FormulaError("The model has no columns. Add a term, or keep the intercept.")
    return design


def declared_needs(estimator: object, formula: Formula) -> Needs:
    """Ask the estimator. What it leaves in the main formula is read in the usual way."""
    declare = getattr(estimator, "needs", None)
    needs = Needs(formula) if declare is None else declare(formula)
    if not isinstance(needs, Needs):
        raise TypeError(f"needs() must return an rf.Needs, not {type(needs).__name__}.")
    if "absorbed" in getattr(estimator, "supports", ()):
        return needs.absorbing()
    return needs


def _with_needs(request: Request, needs: Needs, source: Source) -> tuple[Request, Source]:
    """Add the needs to a request, with text parsed and arrays attached to the source."""
    main = needs.formula
    if DOT in main.variables:
        # The estimator has added terms of its own.
        absorbed = [variable for term in needs.absorbed for variable in term]
        taken = [main.response, *absorbed, *main.variables]
        main = parse(str(main), other_columns([v for v in taken if v], source))
    parts = {name: _as_part(part, main, source) for name, part in needs.parts.items()}
    groups, columns = {}, {}
    for name, group in needs.groups.items():
        if isinstance(group, tuple) and group and isinstance(group[0], Variable):
            groups[name] = group
            continue
        found, source = as_groups(name, group, source)
        if len(found) > 1:
            raise FormulaError(f"{name} takes one grouping, not {group!r}. Cross them as a^b.")
        groups[name] = found[0]
    for name, value in needs.columns.items():
        if isinstance(value, Variable):
            columns[name] = value
        else:
            columns[name], source = as_variable(name, value, source)
    request = replace(
        request,
        formula=replace(main, absorbed=needs.absorbed) if needs.absorbed else main,
        clusters=request.clusters or needs.clusters,
        response=needs.response,
        parts=parts,
        groups=groups,
        columns=columns,
        predicts_with=tuple(needs.predicts_with),
    )
    return request, source


def _as_part(part: Formula | str, main: Formula, source: Source) -> Formula:
    if isinstance(part, str):
        part = parse(part)
    if part.has_caret:
        raise FormulaError(
            "'^' between two variables crosses groups. For an interaction write a:b, "
            "and for a power I(a**b)."
        )
    if DOT in part.variables:
        columns = other_columns([main.response] if main.response else [], source)
        part = parse(str(part), columns)
    if part.has_further_parts:
        raise unsupported(part)
    return replace(part, response=None, left=(), terms=in_order(part.terms))


def _check_supported(estimator: object, request: Request) -> None:
    supports, name = getattr(estimator, "supports", ()), type(estimator).__name__
    offsets = request.offsets or request.formula.offsets
    used = {"weights": request.weights, "freq_weights": request.frequencies, "offset": offsets}
    if request.sampling_weights and "weights" not in supports:
        raise Error(
            f"The estimator {name} does not take sampling_weights. For those it needs 'weights' "
            "in its `supports`, and Scores."
        )
    for option, value in used.items():
        if value and option not in supports:
            raise Error(
                f"The estimator {name} does not declare {option!r} in its `supports`, so would "
                "ignore it. Leave it out, or use an estimator that handles it."
            )
