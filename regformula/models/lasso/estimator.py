"""The estimate of an elastic net: its penalty, chosen by cross-validation, and its path.

The error of a penalty is the weighted mean over the folds of their held-out deviance, and its
standard error comes from their spread, as in R's ``cv.glmnet``.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from regformula.core.capabilities import Conventions, OwnCovariance
from regformula.core.fit import ROW_OPTIONS, Estimate
from regformula.core.losses import HeldOutDeviance
from regformula.core.statistics import Label
from regformula.data.threads import own_threads
from regformula.data.values import Array
from regformula.design.design import Design
from regformula.design.request import Needs
from regformula.errors import (
    DataError,
    Error,
    FormulaError,
    SeparationError,
    choose,
    closest,
    listing,
)
from regformula.formula.terms import Formula, term_label
from regformula.models.glm.estimator import GLM, event_of
from regformula.models.lasso import plot
from regformula.models.lasso.folds import Split, split
from regformula.models.lasso.losses import loss_of
from regformula.models.lasso.path import (
    LENGTH,
    Iterate,
    PenaltyPath,
    ProximalNewton,
    follow,
    solve_at,
)
from regformula.numerics.glm.families import Family
from regformula.numerics.links import Link
from regformula.records import row_free
from regformula.report.layout import SummaryLayout
from regformula.report.plots import Plots
from regformula.report.terms import factor_name

row_free("path")

_RULES = {
    "cv": "has the least cross-validated error",
    "cv-1se": "is the largest whose cross-validated error is within a standard error of the least",
}
_NO_STANDARD_ERRORS = (
    "the penalty biases each coefficient towards zero by an unknown amount, so intervals around it "
    "would not cover. For inference, fit rf.ols or rf.glm with terms that other rows chose"
)
_AT_END_OF_PATH = "It is the least penalty that was tried. A smaller one may predict better."
_MEASURES = "penalty l1_ratio nonzero deviance_explained cv_error cv_se"
_LAYOUT = SummaryLayout(
    f"model family response date nobs df_model {_MEASURES}",
    left="response model family date time nobs df_model",
    right=_MEASURES,
    labels={
        "family": Label("Model Family", "%s", in_glance=False),
        "penalty": Label("Penalty", "%#.5g", compared="%#.4g"),
        "l1_ratio": Label("L1 Ratio", "%g"),
        "nonzero": Label("Non-zero Coefficients", "%d", compared="%d"),
        "deviance_explained": Label("Deviance Explained", "%.3f", compared="%.4f"),
        "cv_error": Label("CV Error", "%.6g", compared="%.6g"),
        "cv_se": Label("CV Error Std.Err.", "%.6g"),
    },
)
# The checks of check_estimator under which the rows would fall into other folds.
_DEALT_AGAIN = ("row order", "weights against repeats", "chunks against memory")


@dataclass(frozen=True)
class ElasticNet:
    """The estimator of `lasso` and `ridge`."""

    family: Family
    link: Link
    l1_ratio: float
    unpenalized: Sequence[str] = ()

    supports = ROW_OPTIONS

    def needs(self, formula: Formula) -> Needs:
        """Say that there may be far more columns than rows."""
        return Needs(formula, self.family.response_kind, may_be_wide=True)

    def fit(
        self,
        design: Design,
        penalty: float | str = "cv",
        folds: Any = None,
        seed: int | None = None,
    ) -> Estimate:
        """Follow the path, and return the fit at one penalty. `lasso` describes the arguments."""
        _check_penalty(penalty)
        layout, is_penalised = design.layout, self._is_penalised(design)
        self._check_unpenalised_fit(design, is_penalised & (penalty != 0))
        rows, plan = design, Split()
        is_asked = folds is not None or seed is not None or design.schema.inputs.clusters
        if isinstance(penalty, str) or is_asked:
            rows, plan = split(design, folds, seed or 0)
        loss = loss_of(rows, plan, self.family, self.link)
        with own_threads(design.entries):
            search = ProximalNewton(loss, is_penalised, self.l1_ratio, layout.has_intercept)
            is_wide = design.nobs < len(layout.names) - layout.has_intercept
            path = follow(search, self.family.name, is_wide)
            table = _table(path, layout.has_intercept, loss.fold_weights)
            strength = _chosen(table, penalty) if isinstance(penalty, str) else float(penalty)
            found = solve_at(search, path, strength)
            df = search.effective_df(strength, found.coefs[0])
        # A lasso's degrees of freedom are the rank of its active columns, a whole number.
        df = float(round(df)) if self.l1_ratio == 1 else df
        statistics = self._statistics(search, found, df, int(layout.has_intercept)) | {
            "penalty": strength,
            "path": table,
            "path_params": pd.DataFrame(loss.params(path.coefs), table.index, layout.names),
        }
        notes = self._notes(penalty, len(loss.fold_weights), plan)
        if plan.count > 1:
            cv_error, cv_se = _cv_error(loss.held_out(found.coefs), loss.fold_weights)
            statistics |= {"cv_error": float(cv_error), "cv_se": float(cv_se)}
        if isinstance(penalty, str) and strength == table.index[-1] and len(table) == LENGTH:
            notes.append(_AT_END_OF_PATH)
        exempt = dict.fromkeys(_DEALT_AGAIN if plan.count > 1 else (), "The folds would differ.")
        return Estimate(
            loss.params(found.coefs[:1])[0],
            None,
            design.nobs - df,
            link=self.link,
            name={1.0: "Lasso", 0.0: "Ridge"}.get(self.l1_ratio, "Elastic net"),
            statistics=statistics,
            notes=notes,
            warnings=_warnings(layout.names, search, found.coefs[0], df),
            capabilities=[
                _LAYOUT,
                HeldOutDeviance(self.family, self.link),
                Plots({"path": plot.draw}, default="path"),
            ],
            own_covariance=OwnCovariance("none", _NO_STANDARD_ERRORS),
            conventions=Conventions(event=event_of(self.family, design.schema)),
            exemptions=exempt | {"offset": "An offset is not penalised, as its column is."},
        )

    def _is_penalised(self, design: Design) -> Array:
        """Return which columns are penalised: all but the intercept and ``unpenalized``."""
        layout, spans = design.layout, dict(design.layout.spans)
        for term in design.schema.formula.terms if self.unpenalized else ():
            for label in (term_label(term[::-1]), ":".join(map(factor_name, term))):
                spans.setdefault(label, spans[term_label(term)])
        spans = {label.replace(" ", ""): span for label, span in spans.items()}
        is_penalised = np.arange(len(layout.names)) >= layout.has_intercept
        for label in self.unpenalized:
            if (span := spans.get(label.replace(" ", ""))) is None:
                raise FormulaError(
                    f"unpenalized= names {label!r}, which is not a term of the formula. "
                    f"{closest(label, layout.spans)}"
                )
            is_penalised[span] = False
        if not is_penalised.any():
            raise FormulaError("No term is left to penalise. Add some, or use rf.ols or rf.glm.")
        return is_penalised

    def _check_unpenalised_fit(self, design: Design, is_penalised: Array) -> None:
        """Raise unless the response suits the family, and the free columns have estimates."""
        layout = design.layout
        if self.family.name != "gaussian":
            design.held("A penalised GLM")
        elif is_penalised[int(layout.has_intercept) :].all():
            return
        way_out = "Remove them, or give them a penalty."
        if (free := np.count_nonzero(~is_penalised)) > design.entries / len(layout.names):
            raise DataError(f"{free:,} columns have no penalty: more than the rows. {way_out}")
        terms = {label for label, span in layout.spans.items() if not is_penalised[span].any()}
        smaller = design.with_layout(layout.only(terms)) if free else design.constant()
        try:
            params = np.asarray(GLM(self.family, self.link).fit(smaller).params)
        except SeparationError:
            raise DataError(
                "The response never varies, or the columns that have no penalty predict it "
                "perfectly, so no estimate is finite. Check it, or penalise those columns."
            ) from None
        if lost := np.array(smaller.names)[~np.isfinite(params)].tolist():
            raise DataError(
                f"{listing(lost, quote=False)} would have no finite estimate without a penalty, as "
                f"when columns are aliased or predict the response perfectly. {way_out}"
            )

    def _statistics(
        self, search: ProximalNewton, found: Iterate, df: float, k_constant: int
    ) -> dict[str, Any]:
        """Return the measures of the fit to all rows."""
        statistics = {
            "l1_ratio": self.l1_ratio,
            "family": self.family.title,
            "nonzero": int(np.count_nonzero(found.coefs[0, k_constant:])),
            "deviance_explained": float(1 - found.losses[0] / search.null.losses[0]),
            "deviance": float(2 * found.losses[0] * search.loss.fold_weights.sum()),
            "k_params": df,
            "k_constant": k_constant,
            "df_model": df - k_constant,
        }
        if self.family.name == "gaussian":
            statistics["rsquared"] = statistics["deviance_explained"]
        return statistics

    def _notes(self, penalty: float | str, folds: int, plan: Split) -> list[str]:
        notes = ["The penalty is on the standardised columns. Coefficients are in their own units."]
        if self.unpenalized:
            notes.append(f"Not penalised: {listing(self.unpenalized, quote=False)}.")
        if plan.count > 1:
            loss = "squared error" if self.family.name == "gaussian" else "deviance"
            rule = f"The penalty {_RULES[penalty]}. " if isinstance(penalty, str) else ""
            notes.append(f"{rule}CV Error is the mean {loss} over {folds} folds. {plan.note}")
        return notes


def _check_penalty(penalty: object) -> None:
    if isinstance(penalty, str):
        choose("rule for penalty=", penalty, _RULES)
    elif isinstance(penalty, bool) or not (
        isinstance(penalty, Real) and 0 <= float(penalty) < math.inf
    ):
        raise Error(f'penalty must be "cv", "cv-1se" or a number of 0 or more, not {penalty!r}.')


def _cv_error(held_out: Array, weights: Array) -> tuple[Array, Array]:
    """Return the mean over the folds, which are the last axis, and its standard error."""
    shares = weights / weights.sum()
    mean = held_out @ shares
    return mean, np.sqrt((held_out - mean[..., None]) ** 2 @ shares / (len(shares) - 1))


def _table(path: PenaltyPath, has_intercept: bool, fold_weights: Array) -> pd.DataFrame:
    """Return what ``result.path`` holds."""
    nonzero = np.count_nonzero(path.coefs[:, int(has_intercept) :], axis=1)
    columns = {"nonzero": nonzero, "deviance_explained": path.explained}
    if len(fold_weights) > 1:
        columns["cv_error"], columns["cv_se"] = _cv_error(path.held_out, fold_weights)
    return pd.DataFrame(columns, pd.Index(path.penalties, name="penalty"))


def _chosen(table: pd.DataFrame, rule: str) -> float:
    """Return the penalty that the rule "cv" or "cv-1se" picks from a path's table."""
    errors = table["cv_error"].to_numpy()
    best = int(errors.argmin())
    allowed = errors[best] + (table["cv_se"].iloc[best] if rule == "cv-1se" else 0)
    return float(table.index[(errors <= allowed).argmax()])


def _warnings(names: list[str], search: ProximalNewton, coef: Array, df: float) -> list[str]:
    warnings = []
    if constants := np.array(names)[search.loss.inverse_scales[0] == 0].tolist():
        warnings.append(
            f"Constant columns have no scale, and get 0: {listing(constants, quote=False)}."
        )
    if search.l1_ratio == 1 and df < np.count_nonzero(coef):
        warnings.append(
            "Some chosen columns are collinear, so other coefficients would give the same fit and "
            "the same penalty. Remove such columns, or make the answer unique with l1_ratio < 1."
        )
    return warnings
