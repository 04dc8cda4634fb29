"""A fit without its rows: all that a file holds, and the Fit that is made from it again."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from regformula.core.capabilities import Capability
from regformula.core.covariance import Covariance
from regformula.core.derived import DERIVED
from regformula.core.estimate import Estimate
from regformula.core.fit import Fit
from regformula.core.grouped import GroupEffects
from regformula.core.predictor import Predictor
from regformula.core.working import Working
from regformula.data.source import Chunk
from regformula.data.values import Value
from regformula.design.design import Design, Origin
from regformula.design.inputs import Input, Tally
from regformula.design.layout import Layout
from regformula.design.request import Request
from regformula.design.rows import NoRows
from regformula.design.schema import Schema
from regformula.errors import Error, RegressionWarning, needs_rows
from regformula.expressions.scope import Scope
from regformula.inference.prediction import parts_read
from regformula.numerics.links import Link
from regformula.records import NAMED, ROW_FREE_STATISTICS, Unsaved, record
from regformula.report.layout import shown_statistic
from regformula.saving.capabilities import refuse, saved_capabilities, saved_degrees
from regformula.saving.inputs import for_new_rows
from regformula.saving.privacy import clusters_reveal_a_row, saved_working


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

    @classmethod
    def of(cls, fit: Fit) -> Snapshot:
        """Return the snapshot of a fit. Statistics that need the rows are computed now."""
        estimate, working, covariance = fit.estimate, saved_working(fit), fit.covariance
        effects = fit.find(GroupEffects)
        parts = [part for which in fit.predictors for part in parts_read(fit, which)]
        also = [*parts, *fit.schema.groups, *(effects.inputs if effects else ())]
        schema, probes, expected = for_new_rows(fit.design, also)
        if np.array_equal(covariance.matrix, working.scale * working.bread):
            covariance = replace(covariance, matrix=np.empty((0, 0)))
        rows, reveals_a_row = fit.design.table.tally.rows, clusters_reveal_a_row(fit)
        shares = tuple(
            way.without_rows(working.gradients, rows, reveals_a_row) for way in covariance.shares
        )
        degrees = saved_degrees(fit, reveals_a_row)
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
            capabilities=tuple(saved_capabilities(fit)),
            schema=schema,
            parts=dict(fit.design.parts),
            tally=fit.design.table.tally,
            probes=probes,
            expected=expected,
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
