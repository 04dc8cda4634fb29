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
from regformula.estimators.solution import Solution
from regformula.formula.terms import term_key, term_label
from regformula.inference.covariance import with_covariance
from regformula.inference.fit import Fit, standardised
from regformula.numerics.families import FamilyRows

Columns = dict[str, Array]
_TYPES = {1: 1, 2: 2, 3: 3, "I": 1, "II": 2, "III": 3}


def anova(fit: Fit, kind: int | str) -> pd.DataFrame:
    """Test each term: after earlier ones (1), after all that do not contain it (2), or last (3)."""
    choose("ANOVA type", kind, _TYPES)
    kind, solution = _TYPES[kind], fit.solution
    if kind == 3 and solution.design.schema.inputs.factors:
        recoded = solution.refit(solution.design.schema.sum_coded())
        fit = with_covariance(recoded, **fit.options)
    left_out = _left_out(solution, kind)
    labels = list(left_out)
    if solution.style == "linear":
        columns, labels = _sums_of_squares(fit, left_out, kind), [*labels, "Residual"]
    elif has_likelihood_ratio(fit):
        columns = _deviances(fit, left_out, kind)
    else:
        columns = _with_test(fit, _wald_statistics(fit, left_out, kind, fit.cov))
    table = pd.DataFrame(np.column_stack(list(columns.values())), labels, list(columns))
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


def _wald_statistics(fit: Fit, left_out: dict[str, list[str]], kind: int, cov: Array) -> Columns:
    solution, spans, rows = fit.solution, fit.solution.design.layout.spans, []
    if kind == 1:
        # The working columns are in the order of the terms, so one sweep from the end does all.
        effects = standardised(solution.coef[::-1], cov[::-1, ::-1])[::-1] if len(cov) else cov
        kept = solution.design.basis.kept
        for label in left_out:
            own = effects[(kept >= spans[label].start) & (kept < spans[label].stop)]
            rows.append((own @ own if len(own) else np.nan, len(own)))
    else:
        for label, others in left_out.items():
            given = _without(solution, others)[0] if others else None
            rows.append(fit.wald(*_without(solution, [label, *others]), given, cov))
    chi2, df = np.array(rows, dtype=float).reshape(-1, 2).T
    if solution.separation:
        chi2[[not np.isfinite(solution.params[spans[k]]).all() for k in left_out]] = np.nan
    return {"df": df, "chi2": chi2}


def _with_test(fit: Fit, columns: Columns) -> Columns:
    """Turn the column chi2 into an F or χ² test."""
    ranks = np.where(columns["df"] > 0, columns["df"], np.nan)
    if not fit.use_t and fit.solution.style != "linear":
        return columns | {"PR(>Chisq)": special.chdtrc(ranks, columns["chi2"])}
    f = columns.pop("chi2") / ranks
    return columns | {"F": f, "PR(>F)": special.fdtrc(ranks, fit.df, f)}


def _sums_of_squares(fit: Fit, left_out: dict[str, list[str]], kind: int) -> Columns:
    """Return the terms' rows and, last, the residual's."""
    solution = fit.solution
    df, squares = _wald_statistics(fit, left_out, kind, solution.bread).values()
    tests = {"df": df, "chi2": squares / (solution.scale or np.nan)}
    if fit.cov_type != "nonrobust":
        tests = _wald_statistics(fit, left_out, kind, fit.cov)
    tests = {name: np.append(values, np.nan) for name, values in _with_test(fit, tests).items()}
    del tests["df"]
    squares = np.append(np.where(df > 0, squares, 0), solution.deviance)
    df = np.append(df, solution.df_resid)
    if kind == 1:
        return {
            "df": df,
            "sum_sq": squares,
            "mean_sq": squares / np.where(df > 0, df, np.nan),
            **tests,
        }
    return {"sum_sq": squares, "df": df, **tests}


def _deviances(fit: Fit, left_out: dict[str, list[str]], kind: int) -> Columns:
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

    pairs = [(*without(frozenset(v)), *without(frozenset([k, *v]))) for k, v in left_out.items()]
    deviance, df, worse, worse_df = np.reshape(pairs, (-1, 4)).T
    gain = np.where(worse_df > df, np.maximum(worse - deviance, 0), 0)
    columns = {"df": worse_df - df, "deviance": gain}
    columns |= {"df_resid": df, "resid_deviance": deviance} if kind == 1 else {}
    return _with_test(fit, columns | {"chi2": gain / (solution.scale or np.nan)})


def _deviance_of_offset(solution: Solution) -> float:
    design = solution.design
    assert solution.family is not None
    with np.errstate(all="ignore"):
        at = FamilyRows(
            solution.family, solution.link, design.response, design.offset, design.weights
        )
        return float(at.deviance.sum())
