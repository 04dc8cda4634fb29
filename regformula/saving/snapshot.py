"""A fit without its rows: all that a file holds, and the Fit that is made from it again.

Its schema keeps only what new rows need, and nothing that grows with the fitted ones. A capability
that needs the rows is replaced by a stand-in that says so. Simply leaving it out would be wrong: a
loaded GLM with no `Deviance` would answer ``anova()`` with Wald tests, where the fit that was saved
gives likelihood ratios.
"""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from regformula.compat.twins import Twin
from regformula.core import capabilities as core
from regformula.core.capabilities import (
    Capability,
    Comparisons,
    DegreesOfFreedom,
    Deviance,
    GroupEffects,
    Lacks,
    TermHypotheses,
)
from regformula.core.derived import DERIVED
from regformula.core.fit import Covariance, Estimate, Fit
from regformula.core.predictor import Predictor
from regformula.core.settings import Conventions, OwnCovariance
from regformula.core.working import Working
from regformula.data.source import Chunk
from regformula.data.values import Array, Factor, Value, is_missing, take
from regformula.design.design import Design, Origin
from regformula.design.inputs import Input, Tally
from regformula.design.layout import Layout
from regformula.design.new_rows import is_close, read_input
from regformula.design.request import Request
from regformula.design.rows import NoRows
from regformula.design.schema import Schema
from regformula.errors import Error, RegressionWarning, needs_rows
from regformula.expressions.nodes import Apply, Column, Function
from regformula.expressions.scope import Scope
from regformula.inference.diagnostics.assumptions import Diagnostics
from regformula.inference.effects.staggered import Cohorts
from regformula.inference.intervals import Intervals
from regformula.inference.prediction import parts_read
from regformula.inference.survival import LogRank, ProportionalHazards, SurvivalCurves
from regformula.numerics.links import Link
from regformula.records import NAMED, RECORD_OF, ROW_FREE_STATISTICS, Unsaved, named, record
from regformula.report.layout import SummaryLayout, layout_of, shown_statistic
from regformula.saving.privacy import clusters_reveal_a_row, saved_working

# The quantiles of its columns at which the caller's function is tried.
_PROBES = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
# The capabilities whose presence changes what inference does.
_KINDS: dict[str, type[Capability]] = {
    "comparisons": Comparisons,
    "deviance": Deviance,
    "diagnostics": Diagnostics,
    "group-effects": GroupEffects,
    "leverage": core.Leverage,
    "log-rank": LogRank,
    "new-observations": core.NewObservations,
    "profile": core.Profile,
    "proportional-hazards": ProportionalHazards,
    "residuals": core.Residuals,
    "scores": core.Scores,
    "survival-curves": SurvivalCurves,
    "term-hypotheses": TermHypotheses,
    "twin": Twin,
}
for _tag, _kind in _KINDS.items():
    named(f"can.{_tag}")(_kind)


@record("fit")
@dataclass(frozen=True, eq=False)
class Snapshot:
    """The fields of an `Estimate` and of its `Fit`, with all that needs the rows computed.

    Attributes
    ----------
    covariance : Covariance
        Its matrix is empty if it is the scale times the bread, as it usually is.
    probes, expected : mapping
        Some values of columns, and what the caller's functions give for them.
    """

    name: str
    link: Link
    df_resid: float
    use_t: bool
    names: Sequence[str] | None
    shown: Sequence[int] | None
    statistics: Mapping[str, Any]
    notes: Sequence[str]
    warnings: Sequence[str]
    tables: Mapping[str, pd.DataFrame]
    options: Mapping[str, Hashable]
    working: Working
    covariance: Covariance
    predictors: Mapping[str, Predictor]
    capabilities: Sequence[Capability]
    schema: Schema
    parts: Mapping[str, Layout]
    tally: Tally
    probes: Mapping[str, Value]
    expected: Mapping[Input, Value]
    conventions: Conventions
    own_covariance: OwnCovariance | None = None
    positive: Sequence[str] = ()
    correlations: Sequence[str] = ()
    focus: Sequence[str] = ()

    @classmethod
    def of(cls, fit: Fit) -> Snapshot:
        """Return the snapshot of a fit. Statistics that need the rows are computed now."""
        estimate, working, covariance = fit.estimate, saved_working(fit), fit.covariance
        effects = fit.find(GroupEffects)
        parts = [part for which in fit.predictors for part in parts_read(fit, which)]
        also = [*parts, *fit.schema.groups, *(effects.inputs if effects else ())]
        schema, probes, expected = _for_new_rows(fit.design, also)
        if np.array_equal(covariance.matrix, working.scale * working.bread):
            covariance = replace(covariance, matrix=np.empty((0, 0)))
        reveals_a_row = clusters_reveal_a_row(fit)
        tested = working.gradients
        if cohorts := fit.find(Cohorts):
            tested = np.vstack([tested, cohorts.all_averages(fit)[1].gradients])
        shares = tuple(way.without_rows(tested, reveals_a_row) for way in covariance.shares)
        degrees = _saved_degrees(fit, reveals_a_row)
        statistics = {k: _statistic(fit, k) for k in {**estimate.statistics, **DERIVED}}
        # A joint test may need what the file leaves out.
        if (p_value := shown_statistic(fit, "wald_pvalue")) is not None:
            statistics["wald_pvalue"] = p_value
        return cls(
            name=fit.name,
            link=fit.link,
            df_resid=estimate.df_resid,
            use_t=estimate.use_t,
            names=None if estimate.names is None else tuple(estimate.names),
            shown=None if estimate.shown is None else tuple(map(int, estimate.shown)),
            statistics=statistics,
            notes=tuple(estimate.notes),
            warnings=tuple(fit.warnings[: len(fit.warnings) - len(covariance.warnings)]),
            tables={
                heading: table if isinstance(table, pd.DataFrame) else fit.once(table)
                for heading, table in estimate.tables.items()
            },
            options={name: value for name, value in fit.options.items() if _is_single(value)},
            # Without rows, only the degrees of freedom of tests use the root.
            working=working if covariance.degrees else replace(working, root=None),
            covariance=replace(covariance, degrees=degrees, shares=shares),
            predictors=dict(estimate.predictors),
            capabilities=tuple(_saved_capabilities(fit)),
            schema=schema,
            parts=dict(fit.design.parts),
            tally=fit.design.table.tally,
            probes=probes,
            expected=expected,
            conventions=estimate.conventions,
            own_covariance=estimate.own_covariance,
            positive=tuple(estimate.positive),
            correlations=tuple(estimate.correlations),
            focus=tuple(estimate.focus),
        )

    def fit(self, columns: Collection[str], env: Mapping[str, object]) -> Fit:
        """Return the fit, on a design whose every pass says that the rows are gone.

        It keeps the ``columns`` and ``env`` that its formula was checked with, to be saved again.
        """
        working, covariance = self.working, self.covariance
        if not covariance.matrix.size:
            covariance = replace(covariance, matrix=working.scale * working.bread)
        estimate = Estimate(
            working.params,
            working.cov,
            self.df_resid,
            link=self.link,
            use_t=self.use_t,
            name=self.name,
            statistics=self.statistics,
            notes=self.notes,
            warnings=self.warnings,
            tables=self.tables,
            capabilities=self.capabilities,
            predictors=self.predictors,
            names=self.names,
            shown=self.shown,
            conventions=self.conventions,
            own_covariance=self.own_covariance,
            positive=self.positive,
            correlations=self.correlations,
            focus=self.focus,
            working=working,
        )
        source: Any = _OnlyNames(frozenset(columns))
        head = Chunk(self.probes, max(map(len, self.probes.values()), default=0))
        request, scope = Request(self.schema.formula), Scope.of(env)
        scope.kept.update(env)
        origin = Origin(request, source, scope, self.schema, head, dict(self.expected))
        design = Design(NoRows(self.tally), working.main.basis, origin, parts=self.parts)
        return Fit(estimate, working, design, covariance, SavedEstimator(), self.options)


def _is_single(value: object) -> bool:
    return value is None or isinstance(value, (str, numbers.Real, np.bool_))


def _statistic(fit: Fit, name: str) -> object | Callable[[Fit], object]:
    """Return a statistic's value, or the function that a loaded fit is to call for it."""
    given = fit.estimate.statistics.get(name)
    if any(given is item for item in NAMED.values()):
        return given
    try:
        with warnings.catch_warnings():
            # Nobody has asked for this statistic yet.
            warnings.simplefilter("ignore", RegressionWarning)
            value = fit.statistic(name)
    except Error:
        return refuse
    return value if _is_single(value) or name in ROW_FREE_STATISTICS else refuse


class SavedEstimator:
    """Stands for the estimator of a loaded fit."""

    def fit(self, design: Design, **options: object) -> Estimate:
        """Refuse."""
        raise needs_rows("Fitting again")


@dataclass(frozen=True)
class _OnlyNames(Unsaved):
    """Stands for the data of a loaded fit."""

    columns: frozenset[str]

    def __contains__(self, name: object) -> bool:
        return name in self.columns


# What a saved fit can still do, and stand-ins for the rest


@named("needs-rows")
def refuse(*args: object, **keywords: object) -> NoReturn:
    """Stand for any function of the rows."""
    raise needs_rows()


@record("withheld", is_valid=lambda item: item.kind in _KINDS.values())
@dataclass(frozen=True)
class Withheld(Unsaved, Capability):
    """Passes for a capability of some kind, but any use of it says that it needs the rows."""

    kind: type

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    def __reduce__(self) -> tuple[Any, ...]:
        return Withheld, (self.kind,)

    def __repr__(self) -> str:
        return f"Withheld({self.kind.__name__})"


@record("deviance")
@dataclass(frozen=True)
class KnownDeviance(Deviance):
    """The deviance of the fit itself. That of any other model needs the rows."""

    value: float
    is_quadratic: bool

    def of(self, fit: Fit) -> float:
        """Return it."""
        return self.value


@record("degrees.known", df="float[parameters]")
@dataclass(frozen=True, eq=False)
class KnownDegrees(DegreesOfFreedom):
    """The degrees of freedom of the parameters' own tests. Those of any other need the rows."""

    df: Array
    name: str

    def each(self, fit: Fit, gradients: Array) -> Array:
        """Return them, if it is the parameters that are tested."""
        if not np.array_equal(gradients, fit.gradients, equal_nan=True):
            raise needs_rows(f"A test with {self.name} degrees of freedom")
        return self.df.copy()

    def joint(self, fit: Fit, gradients: Array) -> float:
        """Refuse."""
        raise needs_rows(f"A test with {self.name} degrees of freedom")


def _saved_degrees(fit: Fit, reveals_a_row: bool) -> DegreesOfFreedom | None:
    """Return what gives a saved fit's tests their own degrees of freedom, if they have them."""
    degrees = fit.covariance.degrees
    if degrees is None:
        return None
    # A bread's degrees of freedom hold no sums by cluster.
    is_private = reveals_a_row and not fit.covariance.bread_degrees
    kept = None if is_private else degrees.without_rows(fit)
    if kept is not None and type(kept) in RECORD_OF:
        return kept
    return KnownDegrees(np.asarray(fit.coefficients.df, dtype=float), degrees.name)


def _saved_capabilities(fit: Fit) -> Iterator[Capability]:
    """Yield the capabilities of the saved fit."""
    yield layout_of(fit)
    for item in fit.estimate.capabilities:
        if isinstance(item, SummaryLayout):
            continue
        if isinstance(item, Lacks) and item.kind not in _KINDS.values():
            continue
        if isinstance(item, Intervals):
            yield Intervals(dict.fromkeys(item.methods, refuse))
        elif type(item) in RECORD_OF and (kept := item.without_rows(fit)):
            yield kept
        else:
            if isinstance(item, Deviance):
                yield KnownDeviance(item.of(fit), item.is_quadratic)
            for kind in _KINDS.values():
                if isinstance(item, kind) and kind is not Deviance:
                    yield Withheld(kind)


# The schema for new rows


@named("transform.needs-rows")
def _of_other_rows(*columns: Value) -> Value:
    raise needs_rows("A term whose values depend on other rows")


def _for_new_rows(
    design: Design, also: Collection[str]
) -> tuple[Schema, dict[str, Value], dict[Input, Value]]:
    """Return a schema for predictions, some probes, and the caller's functions' values at those.

    A fit checks the caller's functions on its own rows before it predicts: they must be unchanged,
    and look at one row at a time. The probes take the place of those rows.
    ``also`` is as in `read_new`.
    """
    schema, inputs = design.schema, design.schema.inputs
    needed, head = inputs.for_prediction(also), design.origin.head if design.origin else None
    # What only the fit read, such as its clusters, keeps no more than its label.
    new = {item: replace(item, node=Column(item.label)) for item in inputs.all}
    new |= {item: item for item in needed.all}
    probes: dict[str, Value] = {}
    expected: dict[Input, Value] = {}
    for item in needed.all:
        if head is None or item.node.rowwise:
            continue
        columns = {name: _quantiles(head.columns[name]) for name in item.node.columns}
        if _is_rowwise(item, design, columns):
            probes |= columns
            expected[item] = item.read(Chunk(columns, len(_PROBES)))
        else:
            refusal = Apply(Function("of_other_rows", _of_other_rows), tuple(map(Column, columns)))
            new[item] = replace(item, node=refusal)

    def renewed(value: Any) -> Any:
        if isinstance(value, Input):
            return new.setdefault(value, replace(value, node=Column(value.label)))
        if isinstance(value, dict):
            return {name: renewed(item) for name, item in value.items()}
        return type(value)(map(renewed, value))

    roles = "atoms factors offsets absorbed response weights trials frequencies clusters groups"
    further = ("numbers", "on_request", "sampling_weights")
    present = [role for role in (*roles.split(), *further) if getattr(inputs, role)]
    labelled = {*needed.all, inputs.response}
    columns_in_use = {*needed.columns, *(inputs.panel.columns if inputs.panel else ())}
    slim = replace(
        schema,
        inputs=replace(inputs, **{role: renewed(getattr(inputs, role)) for role in present}),
        levels={
            renewed(item): levels
            for item, levels in schema.levels.items()
            if item in labelled or item in inputs.factors
        },
        crossings={
            renewed(k): crossing for k, crossing in schema.crossings.items() if k in labelled
        },
        forms={name: form for name, form in schema.forms.items() if name in columns_in_use},
        formats={name: form for name, form in schema.formats.items() if name in columns_in_use},
    )
    return slim, probes, expected


def _quantiles(column: Value) -> Value:
    """Return a column's values at the `_PROBES`. Each is sorted alone, so they form no rows."""
    column = take(column, np.flatnonzero(~is_missing(column)))
    ranks = (_PROBES * len(column)).astype(int)
    if isinstance(column, Factor):
        codes = np.sort(column.codes)[ranks]
        if column.kind in ("category", "logical"):
            return column.with_codes(codes)
        used, codes = np.unique(codes, return_inverse=True)
        return replace(column, codes=codes, levels=column.levels[used])
    if isinstance(column, np.ndarray):
        return np.sort(column, axis=0)[ranks]
    return take(column.sort_values(), ranks)


def _is_rowwise(item: Input, design: Design, columns: dict[str, Value]) -> bool:
    """Return whether probes get the same values beside the fitted rows, together, and alone."""
    size = len(_PROBES)
    try:
        beside = read_input(item, design, Chunk(columns, size))
        for rows in (np.arange(size), *np.arange(size)[:, None]):
            if not is_close(item.read(Chunk(columns, size).take(rows)), beside[rows]):
                return False
    except Error:
        return False
    return True
