"""Survival curves by group as a model: its formula, its median times and its summary."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Unpack

import numpy as np
import pandas as pd

from regformula import limits
from regformula.core.capabilities import OwnCovariance
from regformula.core.fit import Estimate
from regformula.core.predictor import NoPrediction
from regformula.core.statistics import Label
from regformula.core.working import LinearPredictor, Working
from regformula.data.values import Array
from regformula.design.design import Design
from regformula.design.request import Needs
from regformula.design.rows import Rows
from regformula.errors import DataError, Error, FormulaError, listing
from regformula.formula.parser import take_special
from regformula.formula.terms import Formula, term_label
from regformula.inference.survival import (
    Incidence,
)
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.cox.sample import follow_up_of, time_warnings
from regformula.models.survfit.curves import ProductLimit, product_limits
from regformula.models.survfit.life_tables import LifeTable, group_labels, life_tables
from regformula.models.survfit.logrank import GroupLogRank, logrank_pvalue
from regformula.records import row_free
from regformula.report.layout import SummaryLayout
from regformula.report.plots import Plots

_NO_COEFFICIENTS = NoPrediction(
    "Kaplan-Meier curves have no coefficients. See survival(), incidence() and "
    'predict(which="median"), or for a regression use rf.coxph.'
)
_NO_COVARIANCE = OwnCovariance(
    "none", "its intervals are in medians, survival() and incidence(), and its test is logrank()"
)
row_free("medians")


@model_function
def survfit(formula: str, data: object, **options: Unpack[Options]) -> Model:
    """Make Kaplan-Meier curves, or the cumulative incidence of competing events, as R does.

    The response is ``Surv(time, event)``, or ``Surv(start, stop, event)`` for late entry. For
    competing events it is ``Surv(time, factor(cause))``, whose first level is censoring. Each
    combination of the terms gets a curve. The log-rank test compares them within any ``strata(g)``.

    Parameters
    ----------
    formula, data
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> lung = rf.datasets.load("survival::cancer")
    >>> km = rf.survfit("Surv(time, status) ~ sex", lung).fit()
    >>> km.predict({"sex": [1, 2]}, which="median").tolist(), round(km.logrank().pvalue, 4)
    ([270.0, 426.0], 0.0013)
    """
    return make_model(formula, data, KaplanMeier(), options)


@dataclass(frozen=True)
class KaplanMeier:
    """The product-limit curve of each group. Its parameters are the median times."""

    supports = frozenset(["weights", "freq_weights"])

    def needs(self, formula: Formula) -> Needs:
        """Read all terms as groups."""
        formula, strata = take_special(formula, "strata")
        formula, clusters = take_special(formula, "cluster")
        compared = tuple(formula.variables)
        within = tuple(dict.fromkeys(variable for term in strata for variable in term))
        if both := [variable for variable in compared if variable in within]:
            raise FormulaError(f"{term_label(tuple(both))} is both a term and in strata().")
        groups = {"strata": compared + within} if compared or within else {}
        if compared and within:
            groups |= {"compared": compared, "within": within}
        return Needs(replace(formula, terms=((),)), "competing", groups=groups, clusters=clusters)

    def fit(self, design: Design) -> Estimate:
        """Estimate the curves."""
        rows, causes = _rows_of(design), design.schema.causes
        follow_up = follow_up_of(rows)
        tables = life_tables(design, rows, follow_up)
        survival, *of_causes = product_limits(design, rows, follow_up, tables)
        medians = _table_of_medians(design, tables, survival)
        lacks_interval = np.isnan([steps.df for steps in survival.steps])
        params = medians["median"].to_numpy()
        main, unrelated = LinearPredictor(design.basis), np.zeros((len(params), 1))
        working = Working((main,), np.zeros(1), np.empty((0, 0)), params, jacobian=unrelated)
        return Estimate(
            working.params,
            working.cov,
            design.nobs,
            name="Aalen-Johansen" if causes else "Kaplan-Meier",
            names=medians.index.tolist(),
            working=working,
            statistics={
                "events": float(medians["events"].sum()),
                "medians": medians,
                "logrank_pvalue": logrank_pvalue,
                "df_model": None,
                "df_resid": None,
            },
            tables={"": _for_summary(medians, lacks_interval)},
            notes=_notes(design, medians),
            warnings=[
                *time_warnings(design, rows),
                *_early_end_warnings(medians.index, tables),
                *_one_cluster_warnings(medians.index[lacks_interval]),
            ],
            capabilities=[
                survival,
                Incidence(causes or ("event",), tuple(of_causes or [survival])),
                GroupLogRank(),
                Plots({}, default="incidence" if causes else "survival"),
                _LAYOUT,
            ],
            predictors={"mean": _NO_COEFFICIENTS, "linear": _NO_COEFFICIENTS},
            own_covariance=_NO_COVARIANCE,
        )


_LAYOUT = SummaryLayout(
    "model response date nobs events logrank_pvalue",
    left="response model date time",
    right="nobs events logrank_pvalue",
    labels={
        "events": Label("No. Events", "%d", compared="%d"),
        "logrank_pvalue": Label("Log-rank p-value", "%#.4g"),
    },
    lists_parameters=False,
)


def _rows_of(design: Design) -> Rows:
    rows, inputs = design.held("A Kaplan-Meier curve"), design.schema.inputs
    if design.schema.censoring == "left":
        raise FormulaError("Kaplan-Meier curves do not take left censoring. Use rf.survreg.")
    if inputs.weights:
        raise Error("Times to events have no var_weights. Give freq_weights or sampling_weights.")
    if inputs.replicates:
        raise Error("rf.survfit takes no replicate weights. Give the strata and the clusters.")
    if len(rows.clusters) > 1:
        raise Error("Kaplan-Meier curves take one way of clustering. Give the coarser one.")
    if len(group_labels(design)) > limits.COLUMNS:
        raise DataError(
            f"The terms make more than {limits.COLUMNS:,} groups, and each would get a curve. "
            "Group a measurement with cut(), or use rf.coxph."
        )
    return rows


def _table_of_medians(
    design: Design, tables: list[LifeTable], survival: ProductLimit
) -> pd.DataFrame:
    labels, causes = group_labels(design), design.schema.causes
    names = ["all"]
    if "strata" in design.schema.groups:
        settings = labels.to_frame(index=False).astype(str).to_dict("records")
        names = [", ".join(f"{k}={v}" for k, v in setting.items()) for setting in settings]
    exits = np.array([table.exits.sum(axis=1) for table in tables])
    columns = {"n": exits.sum(axis=1), "events": exits[:, 1:].sum(axis=1)}
    columns |= {f"events: {cause}": exits[:, j] for j, cause in enumerate(causes, 1)}
    columns |= zip(["median", "conf_low", "conf_high"], survival.by_group(0.05), strict=True)
    return pd.DataFrame(columns, names)


def _for_summary(medians: pd.DataFrame, lacks_interval: Array) -> pd.DataFrame:
    counts, times = medians.iloc[:, :-3].round(1), medians.iloc[:, -3:]
    counts.columns = [name[0].upper() + name[1:] for name in counts.columns]
    times.columns = ["Median", "[0.025", "0.975]"]
    cells = {
        name: ["not reached" if np.isnan(value) else f"{value:.7g}" for value in values]
        for name, values in counts.join(times).items()
    }
    table = pd.DataFrame(cells, medians.index)
    table.loc[lacks_interval, times.columns[1:]] = "NaN"
    return table


def _notes(design: Design, medians: pd.DataFrame) -> list[str]:
    notes = ["A median's interval is where the 95% band of its curve crosses one half."]
    schema = design.schema
    if schema.inputs.survey:
        notes.append("Intervals follow the survey's design. The log-rank test ignores its strata.")
    elif schema.inputs.clusters:
        notes.append(f"Standard errors are clustered by {schema.inputs.clusters[0].label}.")
    if schema.inputs.sampling_weights:
        notes.append("Standard errors are robust, and counts are of weights with a mean of 1.")
    if "within" in schema.groups:
        compared, within = (schema.inputs.groups[name].label for name in ("compared", "within"))
        notes.append(f"The log-rank test compares {compared} within {within}.")
    if schema.causes:
        what = "Medians and the log-rank test are" if len(medians) > 1 else "The median is"
        notes.append(f"{what} of the first event of any cause. For each cause see incidence().")
    return notes


def _one_cluster_warnings(names: pd.Index) -> list[str]:
    if names.empty:
        return []
    return [
        f"The curve of {listing(names.tolist(), quote=False)} rests on about one cluster, so it "
        "has no standard errors or intervals (NaN)."
    ]


def _early_end_warnings(names: pd.Index, tables: list[LifeTable]) -> list[str]:
    """Warn where late entry leaves so few at risk that a curve ends before others enter."""
    ended = [
        name
        for name, table in zip(names, tables, strict=True)
        if ((table.events > 0) & (table.survivors == 0))[:-1].any()
    ]
    if not ended:
        return []
    return [
        f"The curve of {listing(ended, quote=False)} falls to 0 before its last rows enter, so "
        "those do not count. Start when more are at risk, as in Surv(pmax(start, 70), stop, event)."
    ]
