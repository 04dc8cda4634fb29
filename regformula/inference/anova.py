"""Analysis of variance and of deviance for the terms of one model."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
from scipy import special
from scipy.linalg import null_space

from regformula.data.values import Array
from regformula.errors import choose
from regformula.estimators.families import Fitted
from regformula.estimators.solution import Solution
from regformula.formula.terms import term_key, term_label
from regformula.inference.covariance import with_covariance
from regformula.inference.fit import Fit, standardised

_TYPES = {1: 1, 2: 2, 3: 3, "I": 1, "II": 2, "III": 3}


def anova(fit: Fit, kind: int | str) -> pd.DataFrame:
    """Test each term: after earlier ones (1), after all that do not contain it (2), or last (3)."""
    choose("ANOVA type", kind, _TYPES)
    kind, solution = _TYPES[kind], fit.solution
    if kind == 3 and solution.design.schema.inputs.factors:
        recoded = solution.refit(solution.design.schema.sum_coded())
        fit = with_covariance(recoded, **fit.options)
    left_out = _left_out(solution, kind)
    if solution.style == "linear":
        table = _sums_of_squares(fit, left_out, kind)
    elif has_likelihood_ratio(fit):
        table = _deviances(fit, left_out, kind)
    else:
        table = _with_test(fit, _wald_statistics(fit, left_out, kind, fit.cov))
    focal = solution.details.get("focal")
    return table if focal is None else table[table.index.isin([*focal, "Residual"])]


def has_likelihood_ratio(fit: Fit) -> bool:
    """Return whether differences of deviance are valid tests."""
    solution = fit.solution
    is_firth = getattr(solution.estimator, "firth", False)
    return solution.family is not None and fit.cov_type == "nonrobust" and not is_firth


def _left_out(solution: Solution, kind: int) -> dict[str, list[str]]:
    """Return, for each term to test, the terms that neither of its two models has."""
    keys = {term_label(term): term_key(term) for term in solution.design.schema.formula.terms}
    labels = list(keys)
    tested = [
        k
        for k in labels
        if keys[k] or (kind == 3 and solution.style == "linear" and not solution.absorbed)
    ]
    if kind == 1:
        return {label: labels[labels.index(label) + 1 :] for label in tested}
    interactions = [label for label in labels if len(keys[label]) > 1 and kind == 2]
    return {label: [k for k in interactions if keys[label] < keys[k]] for label in tested}


def _without(solution: Solution, labels: list[str]) -> tuple[Array, Array]:
    """Return the restrictions that remove terms, and their targets.

    Aliased columns may stand in for some of the removed ones, which then restrict nothing.
    """
    columns = [i for label in labels for i in solution.design.layout.spans[label]]
    rows = solution.mapping[columns]
    targets = -solution.design.basis.shift.response * (np.array(columns) == 0)
    if solution.null and (spare := solution.null.raw()[columns]).any():
        spare = spare[:, spare.any(axis=0)]
        sizes = np.abs(spare).max(axis=1, keepdims=True)
        is_tied = sizes[:, 0] > 0
        scaled = spare[is_tied] / sizes[is_tied]
        mix = null_space((scaled / np.abs(scaled).max(axis=0)).T, 1e-8).T / sizes[is_tied].T
        rows = np.vstack([rows[~is_tied], mix @ rows[is_tied]])
        targets = np.concatenate([targets[~is_tied], mix @ targets[is_tied]])
    return rows, targets


def _wald_statistics(
    fit: Fit, left_out: dict[str, list[str]], kind: int, cov: Array
) -> pd.DataFrame:
    solution, rows = fit.solution, {}
    if kind == 1:
        # The working columns are in the order of the terms, so one sweep from the end does all.
        effects = standardised(solution.coef[::-1], cov[::-1, ::-1])[::-1] if len(cov) else cov
        kept = solution.design.basis.kept
        for label in left_out:
            span = solution.design.layout.spans[label]
            own = effects[(kept >= span.start) & (kept < span.stop)]
            rows[label] = (own @ own if len(own) else np.nan, len(own))
    else:
        for label, others in left_out.items():
            given = _without(solution, others)[0]
            rows[label] = fit.wald(*_without(solution, [label, *others]), given, cov)
    table = pd.DataFrame(rows.values(), list(rows), ["chi2", "df"], dtype=float)
    if solution.separation:
        spans = solution.design.layout.spans
        table.loc[[not np.isfinite(solution.params[spans[k]]).all() for k in rows], "chi2"] = np.nan
    return table[["df", "chi2"]]


def _with_test(fit: Fit, table: pd.DataFrame) -> pd.DataFrame:
    """Turn the column chi2 into an F or χ² test."""
    ranks = table["df"].where(table["df"] > 0)
    if not fit.use_t and fit.solution.style != "linear":
        return table.assign(**{"PR(>Chisq)": special.chdtrc(ranks, table["chi2"])})
    f = table.pop("chi2") / ranks
    return table.assign(**{"F": f, "PR(>F)": special.fdtrc(ranks, fit.df, f)})


def _sums_of_squares(fit: Fit, left_out: dict[str, list[str]], kind: int) -> pd.DataFrame:
    solution = fit.solution
    table = _wald_statistics(fit, left_out, kind, solution.bread)
    table["sum_sq"] = table["chi2"].fillna(0)
    if fit.cov_type == "nonrobust":
        table["chi2"] /= solution.scale or np.nan
    else:
        table["chi2"] = _wald_statistics(fit, left_out, kind, fit.cov)["chi2"]
    table = _with_test(fit, table)
    table.loc["Residual", ["df", "sum_sq"]] = solution.df_resid, solution.deviance
    table["mean_sq"] = table["sum_sq"] / table["df"].where(table["df"] > 0)
    return table[[*(["df", "sum_sq", "mean_sq"] if kind == 1 else ["sum_sq", "df"]), "F", "PR(>F)"]]


def _deviances(fit: Fit, left_out: dict[str, list[str]], kind: int) -> pd.DataFrame:
    solution, layout = fit.solution, fit.solution.design.layout
    # As in R, a negative binomial's dispersion stays at the full model's.
    fixed = replace(solution.estimator, family=solution.family, estimates_alpha=False)
    full = replace(solution, estimator=fixed)

    @cache
    def without(labels: frozenset[str]) -> tuple[float, float]:
        smaller = layout.only(set(layout.spans) - labels)
        if not smaller.names:
            return _deviance_of_offset(solution), solution.design.nobs
        again = full.refit(smaller) if labels else full
        return again.deviance, again.df_resid

    rows = {}
    for label, others in left_out.items():
        deviance, df = without(frozenset(others))
        worse, worse_df = without(frozenset([label, *others]))
        gain = max(worse - deviance, 0) if worse_df > df else 0.0
        rows[label] = (worse_df - df, gain, df, deviance, gain / (solution.scale or np.nan))
    table = pd.DataFrame(
        rows.values(),
        list(rows),
        ["df", "deviance", "df_resid", "resid_deviance", "chi2"],
        dtype=float,
    )
    return _with_test(
        fit, table if kind == 1 else table.drop(columns=["df_resid", "resid_deviance"])
    )


def _deviance_of_offset(solution: Solution) -> float:
    design = solution.design
    assert solution.family is not None
    with np.errstate(all="ignore"):
        at = Fitted(solution.family, solution.link, design.response, design.offset, design.weights)
        return float(at.deviance.sum())
