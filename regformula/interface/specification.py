"""What is to be fitted: a formula compiled on its data for an estimator, and its variants.

A `Model` is a specification with labels, as a `Result` is a `Fit` with labels. What fits many
models, as stepwise selection and cross-validation do, needs no labels and works on these.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from regformula.core.fit import ROW_OPTIONS, Estimator, Fit
from regformula.data.frame import Frame
from regformula.data.imputed import ImputedFrame
from regformula.data.sharing import already_checked
from regformula.data.source import Source, check_has
from regformula.data.values import Array, as_factor
from regformula.design.design import Design, Origin
from regformula.design.imputed import under_one_schema
from regformula.design.panel import expand_ranges
from regformula.design.request import Needs, Request, expand, other_columns, unsupported
from regformula.design.smooths import smooth_variables
from regformula.errors import DataError, Error, FormulaError, warn
from regformula.expressions.levels import groups_of
from regformula.expressions.scope import Scope
from regformula.formula.algebra import DOT
from regformula.formula.expressions import Literal, Operation
from regformula.formula.parser import absorbing, parse
from regformula.formula.terms import Formula, Variable, column, in_order
from regformula.inference.covariances.choice import (
    adjusted,
    choose_type,
    default_type,
    with_covariance,
)
from regformula.inference.covariances.survey import as_sample
from regformula.inference.effects.staggered import with_adoption
from regformula.inference.pooling import pool, with_dilution_noted
from regformula.interface.options import as_groups, as_variable, with_clusters

# What an estimator may name in its ``supports``, besides covariance types of its own.
_FEATURES = ROW_OPTIONS | {"absorbed", "penalties"}
# No column of the user's can be meant by a name that ends in an equals sign.
_GROUP = "group="
_FREQUENCY = "frequency="
_GROUP_COLUMN = column(_GROUP).tree


@dataclass(frozen=True, eq=False)
class Specification:
    """An estimator, and the design that it will fit.

    Attributes
    ----------
    formula : str
        The formula as it was typed.
    request : Request
        The formula and keywords as the user gave them, before the estimator added its needs.
    """

    formula: str
    estimator: Estimator
    request: Request
    design: Design

    @classmethod
    def compile(
        cls, formula: str, estimator: Estimator, request: Request, source: Source, scope: Scope
    ) -> Specification:
        """Compile a request on its data, in the way that the estimator asks for."""
        return cls(
            formula, estimator, request, _compile(estimator, formula, request, source, scope)
        )

    def fit(
        self,
        *,
        cov_type: str | None = None,
        cov_kwds: Mapping[str, Any] | None = None,
        cluster: Any = None,
        use_t: bool | None = None,
        **options: Any,
    ) -> tuple[Fit, dict[str, Any]]:
        """Return the fit as `Model.fit` describes it, and the arguments that give it again."""
        design, keywords = self.design, dict(cov_kwds or {})
        unused = _check_options(self.estimator, options) if options else None
        if "groups" in keywords and cluster is not None:
            raise Error("Give the clusters once: as cluster=, or as groups in cov_kwds.")
        cluster = keywords.pop("groups", cluster)
        own_types = set(getattr(self.estimator, "supports", ())) - _FEATURES
        cov_type = getattr(self.estimator, "cov_synonyms", {}).get(cov_type, cov_type)
        has_clusters = bool(design.schema.inputs.clusters) and cov_type not in own_types
        is_clustered = cluster is not None or has_clusters
        if design.schema.inputs.survey:
            _check_keeps_survey(cov_type, cluster)
            is_clustered = False
        is_chosen = cov_type is not None or (is_clustered and bool(keywords))
        asks_for_errors = cov_type is not None or use_t is not None or bool(keywords)
        if design.schema.inputs.sampling_weights and not (is_chosen or is_clustered):
            cov_type = "survey"
        cov_type = choose_type(cov_type, keywords, is_clustered, own_types)
        if cov_type in own_types:
            options |= {"cov_type": cov_type} | ({"cov_kwds": keywords} if keywords else {})
        design.check_unchanged()
        with already_checked():
            if cluster is not None:
                design = self._clustered(cluster)
            fits = _of_each_set(
                design, lambda own: with_adoption(as_sample(Fit.of(self.estimator, own, **options)))
            )
            if not is_chosen:
                cov_type = default_type(fits[0])
            given = {"cov_type": cov_type, "cov_kwds": keywords, "cluster": cluster, "use_t": use_t}
            if fits[0].has_covariance or asks_for_errors:
                fits = [adjusted(with_covariance(fit, cov_type, use_t, **keywords)) for fit in fits]
            else:
                given = {"cluster": cluster}
            fit = pool(fits) if len(fits) > 1 else fits[0]
        if design.origin and isinstance(source := design.origin.source, ImputedFrame):
            fit = with_dilution_noted(fit, source.by_main_effects)
        if unused:
            fit = replace(fit, estimate=replace(fit.estimate, notes=[*fit.estimate.notes, unused]))
        for warning in fit.warnings:
            warn(warning)
        return fit, {**options, **given}

    def estimated(self, **options: Any) -> Fit:
        """Return the fit under the estimator's own covariance, with no warnings."""
        fits = _of_each_set(
            self.design, lambda own: as_sample(Fit.of(self.estimator, own, **options))
        )
        return pool(fits) if len(fits) > 1 else fits[0]

    def _clustered(self, cluster: Any) -> Design:
        """Return the design with clusters. They may have gaps, so the rows are chosen again."""
        origin = self.design.compiled_from
        request, source = with_clusters(origin.request, origin.source, self.design.table, cluster)
        return Design.compile(request, source, origin.scope)

    def with_formula(self, text: str) -> Specification:
        """Return another formula on the same data, with the same keywords."""
        origin = self.design.compiled_from
        request = replace(self.request, formula=expand(text, origin.source))
        return self.compile(text, self.estimator, request, origin.source, origin.scope.reopened())

    def on_rows(self, design: Design, chosen: Array | None = None) -> Specification:
        """Return the same on a fitted design's rows, or on those among them that are marked."""
        source, table = design.in_memory("Choosing rows")
        codes = np.full(source.size, -1, dtype=np.int8)
        codes[table.places if chosen is None else table.places[chosen]] = 0
        return self.on_group(with_groups(design, codes), 0)

    def with_frequencies(self, design: Design, frequencies: Array) -> Specification:
        """Return the same on a design's rows with other frequencies. Those of 0 are left out."""
        source, table = design.in_memory("Choosing rows")
        everywhere, origin = np.zeros(source.size), design.compiled_from
        everywhere[table.places] = frequencies
        origin = replace(
            origin,
            source=source.attach(_FREQUENCY, everywhere),
            request=replace(origin.request, frequencies=column(_FREQUENCY)),
        )
        return self.on_rows(replace(design, origin=origin), frequencies > 0)

    def on_group(self, origin: Origin, code: int, design: Design | None = None) -> Specification:
        """Return the same on one group of `with_groups`, compiled unless its design is given."""
        is_member = Operation("==", (_GROUP_COLUMN, Literal(code, str(code))))
        subset = Variable("the group", "the group", is_member)
        request = replace(self.request, subset=subset).weighted_like(origin.request)
        if design is None:
            return self.compile(self.formula, self.estimator, request, origin.source, origin.scope)
        origin = replace(origin, request=replace(origin.request, subset=subset))
        return Specification(self.formula, self.estimator, request, replace(design, origin=origin))


def _of_each_set(design: Design, fit: Callable[[Design], Fit]) -> list[Fit]:
    """Return the fit of each completed data set, or else that of the design itself."""
    origin, fits = design.origin, list[Fit]()
    if origin is None or not isinstance(origin.source, ImputedFrame):
        return [fit(design)]
    designs = [Design.compile(origin.request, own, origin.scope) for own in origin.source.sets]
    for number, own in enumerate(under_one_schema(designs)):
        try:
            fits.append(fit(own))
        except Error as error:
            raise type(error)(f"In the completed data set {number}: {error}") from None
    return fits


def _check_options(estimator: Estimator, options: dict[str, Any]) -> str | None:
    """Raise for a keyword that the estimator does not take, and list those that it does.

    statsmodels' scripts often give ``start_params`` to help a search along. Where the estimator
    finds its own starts, that is removed from ``options``, and a note to that effect is returned.
    """
    _, *own = inspect.signature(estimator.fit).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in own):
        return None
    known = dict.fromkeys(["cov_type", "cov_kwds", "cluster", "use_t", *(p.name for p in own)])
    start = None if "start_params" in known else options.pop("start_params", None)
    if unknown := [name for name in options if name not in known]:
        raise TypeError(
            f"fit() got an unexpected keyword argument {unknown[0]!r}. In this model it takes "
            f"{', '.join(known)}."
        )
    return None if start is None else "start_params was not used: this model finds its own start."


def _check_keeps_survey(cov_type: str | None, cluster: Any) -> None:
    if cluster is not None:
        raise Error("With survey=, give the clusters as Survey(clusters=), and not to fit().")
    if cov_type is not None and str(cov_type).lower() != "survey":
        raise Error(f"cov_type={cov_type!r} would ignore the survey's design. Leave it out.")


# Groups of rows


def with_groups(design: Design, codes: Array) -> Origin:
    """Return what a design was compiled from, with each row's group attached: -1 for none."""
    source, _ = design.in_memory("Splitting the rows")
    return replace(design.compiled_from, source=source.attach(_GROUP, codes))


def group_codes(source: Frame, role: str, by: Any, rows: Array) -> tuple[Array, pd.Index]:
    """Return the groups of some rows, as codes with -1 for none, and their labels in order.

    ``by`` is a column's name, a list of names, or a label for each row of the data.
    """
    if isinstance(by, str):
        by = [by]
    if isinstance(by, list) and len(by) != source.size and all(isinstance(k, str) for k in by):
        for name in by:
            check_has(source, name)
            if isinstance(source, ImputedFrame) and source.is_imputed(name):
                raise DataError(
                    f"{name} is imputed, so its groups differ between the sets. Fit each with "
                    f'subset="{name} == ...", or use an interaction.'
                )
        values = {name: source.read(name) for name in by}
    else:
        values = {getattr(by, "name", None) or role: source.attach(f"{role}=", by).read(f"{role}=")}
    found, parts = groups_of([as_factor(value)[rows] for value in values.values()])
    labels = pd.MultiIndex.from_arrays(parts, names=list(values))
    return found, labels if len(parts) > 1 else labels.get_level_values(0)


# Compiling


def _compile(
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
    if request.survey and needs.clusters:
        raise FormulaError("With survey=, give the model's clusters as Survey(clusters=).")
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
        formula=absorbing(main, needs.absorbed) if needs.absorbed else main,
        clusters=request.clusters or needs.clusters,
        response=needs.response,
        parts=parts,
        groups=groups,
        columns=columns,
        predicts_with=tuple(needs.predicts_with),
        may_be_wide=needs.may_be_wide,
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
    if request.singletons and not (request.formula.absorbed or request.formula.absorbed_slopes):
        raise Error('singletons= is for absorbed factors, as in "y ~ x | id". This model has none.')
    offsets = request.offsets or request.formula.offsets
    used = {"weights": request.weights, "freq_weights": request.frequencies, "offset": offsets}
    if (request.sampling_weights or request.survey) and "weights" not in supports:
        raise Error(
            f"The estimator {name} does not take sampling_weights or survey. For those it needs "
            "'weights' in its `supports`, and Scores."
        )
    if "penalties" not in supports and (smooths := smooth_variables(request.formula)):
        raise FormulaError(
            f"{smooths[0].label} is a smooth term, which rf.gam fits. For a curve in this model, "
            "use a spline such as ns(x, df=4)."
        )
    for option, value in used.items():
        if value and option not in supports:
            raise Error(
                f"{name} does not take {option}=. Leave it out, or use another model. (An "
                "estimator lists what it takes in its `supports`.)"
            )
