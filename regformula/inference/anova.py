"""Analysis of variance and of deviance for the terms of one model.

A term is tested by comparing two models that differ only in it. Type 1 leaves the later terms out
of both, type 2 those that contain it, and type 3 none (Fox and Weisberg 2019, section 5.3).
"""

from __future__ import annotations

from functools import cache

import numpy as np
import pandas as pd
from scipy import special
from scipy.linalg import null_space

from regformula.core.capabilities import Deviance, Focus
from regformula.core.fit import Fit, Wald
from regformula.core.working import LinearPredictor
from regformula.data.values import Array
from regformula.errors import choose
from regformula.formula.terms import term_key, term_label
from regformula.inference.covariance import alike
from regformula.numerics.restrictions import standardised

Columns = dict[str, Array]
# For each term to test, the terms that neither of its two models has.
LeftOut = dict[str, list[str]]
_TYPES = {1: 1, 2: 2, 3: 3, "I": 1, "II": 2, "III": 3}


def anova(fit: Fit, kind: int | str) -> pd.DataFrame:
    """Test each term: after earlier ones (1), after all that do not contain it (2), or last (3)."""
    choose("ANOVA type", kind, _TYPES)
    kind = _TYPES[kind]
    focus = fit.find(Focus)
    if kind == 3 and fit.schema.inputs.factors:
        fit = alike(fit.refit(fit.design.with_layout(fit.schema.sum_coded())), fit)
    left_out = _left_out(fit, kind)
    labels = list(left_out)
    if has_sums_of_squares(fit):
        columns, labels = _sums_of_squares(fit, left_out, kind), [*labels, "Residual"]
    elif deviance := likelihood_ratio_of(fit):
        columns = _deviances(fit, deviance, left_out, kind)
    else:
        tests = _wald_tests(fit, left_out, kind, None)
        columns = {"df": _ranks(tests), **_test_columns(tests, fit.covariance.use_t)}
    table = pd.DataFrame(np.column_stack(list(columns.values())), labels, list(columns))
    return table if focus is None else table[table.index.isin([*focus.labels, "Residual"])]


def has_sums_of_squares(fit: Fit) -> bool:
    """Return whether the fit minimised a sum of squares."""
    deviance = fit.find(Deviance)
    return deviance is not None and deviance.is_quadratic


def likelihood_ratio_of(fit: Fit) -> Deviance | None:
    """Return the fit's deviance, if its differences are valid tests."""
    is_classical = fit.covariance.is_own and fit.covariance.name == "nonrobust"
    return fit.find(Deviance) if is_classical else None


def _left_out(fit: Fit, kind: int) -> LeftOut:
    keys = {term_label(term): term_key(term) for term in fit.schema.formula.terms}
    labels = list(keys)
    tests_intercept = kind == 3 and has_sums_of_squares(fit) and not fit.working.main.absorbed
    tested = [label for label in labels if keys[label] or tests_intercept]
    if kind == 1:
        return {label: labels[labels.index(label) + 1 :] for label in tested}
    interactions = [label for label in labels if len(keys[label]) > 1 and kind == 2]
    return {label: [k for k in interactions if keys[label] < keys[k]] for label in tested}


def _with_terms(fit: Fit) -> list[tuple[LinearPredictor, slice]]:
    """Return the linear predictors that have the formula's terms, and their coefficients."""
    pairs = zip(fit.working.predictors, fit.working.spans, strict=True)
    return [(p, span) for p, span in pairs if p.part is None and not p.is_constant]


def _without(fit: Fit, labels: list[str]) -> tuple[Array, Array]:
    """Return the restrictions that remove terms from every predictor, and their targets."""
    rows, targets = [], []
    for predictor, span in _with_terms(fit):
        own_rows, own_targets = _removing(predictor, labels)
        rows.append(np.pad(own_rows, ((0, 0), (span.start, len(fit.working.coef) - span.stop))))
        targets.append(own_targets)
    return np.vstack(rows), np.concatenate(targets)


def _removing(predictor: LinearPredictor, labels: list[str]) -> tuple[Array, Array]:
    """Return `_without` for one predictor.

    Aliased columns may stand in for some of the removed ones, which then restrict nothing.
    """
    basis = predictor.basis
    columns = [i for label in labels for i in basis.layout.spans[label]]
    rows = predictor.gradients[columns]
    targets = np.where(np.array(columns) == 0, -basis.shift.response, 0.0)
    if predictor.null and (spare := predictor.null.raw()[columns]).any():
        spare = spare[:, spare.any(axis=0)]
        sizes = np.abs(spare).max(axis=1, keepdims=True)
        is_tied = sizes[:, 0] > 0
        scaled = spare[is_tied] / sizes[is_tied]
        mix = null_space((scaled / np.abs(scaled).max(axis=0)).T, 1e-8).T / sizes[is_tied].T
        rows = np.vstack([rows[~is_tied], mix @ rows[is_tied]])
        targets = np.concatenate([targets[~is_tied], mix @ targets[is_tied]])
    return rows, targets


def _wald_tests(fit: Fit, left_out: LeftOut, kind: int, cov: Array | None) -> list[Wald]:
    """Return each term's test, under the fit's covariance unless ``cov`` replaces it."""
    is_plain = len(fit.working.predictors) == 1 and not fit.covariance.degrees
    if kind == 1 and is_plain and (cov is not None or fit.covariance.unknown is None):
        tests = _in_sequence(fit, list(left_out), fit.covariance.matrix if cov is None else cov)
    else:
        tests = []
        for label, others in left_out.items():
            given = _without(fit, others)[0] if others else None
            tests.append(fit.wald(*_without(fit, [label, *others]), given, cov))
    for predictor, span in _with_terms(fit):
        if predictor.separation:
            is_finite = np.isfinite(predictor.params(fit.working.coef[span]))
            spans = [predictor.basis.layout.spans[label] for label in left_out]
            pairs = zip(tests, spans, strict=True)
            tests = [t if is_finite[s].all() else t._replace(chi2=np.nan) for t, s in pairs]
    return tests


def _in_sequence(fit: Fit, labels: list[str], cov: Array) -> list[Wald]:
    """Return type 1 tests in one sweep from the end: working columns are in the terms' order."""
    effects = standardised(fit.working.coef[::-1], cov[::-1, ::-1])[::-1] if len(cov) else cov
    kept, spans, tests = fit.design.basis.kept, fit.design.layout.spans, []
    for label in labels:
        own = effects[(kept >= spans[label].start) & (kept < spans[label].stop)]
        tests.append(Wald(float(own @ own) if len(own) else np.nan, len(own), fit.covariance.df))
    return tests


def _ranks(tests: list[Wald]) -> Array:
    return np.array([test.rank for test in tests], dtype=float)


def _test_columns(tests: list[Wald], use_f: bool) -> Columns:
    chi2, ranks, df = np.array(tests, dtype=float).reshape(-1, 3).T
    ranks = np.where(ranks > 0, ranks, np.nan)
    if not use_f:
        return {"chi2": chi2, "PR(>Chisq)": special.chdtrc(ranks, chi2)}
    return {"F": chi2 / ranks, "PR(>F)": special.fdtrc(ranks, df, chi2 / ranks)}


def _sums_of_squares(fit: Fit, left_out: LeftOut, kind: int) -> Columns:
    """Return the terms' rows and, last, the residual's."""
    # At unit dispersion, a Wald statistic is the rise in the sum of squares.
    rises = _wald_tests(fit, left_out, kind, fit.working.bread)
    if likelihood_ratio_of(fit):
        tests = [rise._replace(chi2=rise.chi2 / (fit.scale or np.nan)) for rise in rises]
    else:
        tests = _wald_tests(fit, left_out, kind, None)
    columns = {k: np.append(v, np.nan) for k, v in _test_columns(tests, use_f=True).items()}
    squares = [rise.chi2 if rise.rank else 0.0 for rise in rises]
    sums = np.array([*squares, fit.require(Deviance, "sums of squares").of(fit)])
    df = np.append(_ranks(rises), fit.df_resid)
    if kind == 1:
        return {"df": df, "sum_sq": sums, "mean_sq": sums / np.where(df > 0, df, np.nan), **columns}
    return {"sum_sq": sums, "df": df, **columns}


def _deviances(fit: Fit, deviance: Deviance, left_out: LeftOut, kind: int) -> Columns:
    layout = fit.design.layout

    @cache
    def without(labels: frozenset[str]) -> tuple[float, float]:
        if not labels:
            return deviance.of(fit), fit.df_resid
        smaller = layout.only(set(layout.spans) - labels)
        return deviance.on_columns(fit, fit.design.with_layout(smaller))

    pairs = [(*without(frozenset(v)), *without(frozenset([k, *v]))) for k, v in left_out.items()]
    left, df, worse, worse_df = np.reshape(pairs, (-1, 4)).T
    gain = np.where(worse_df > df, np.maximum(worse - left, 0), 0)
    columns = {"df": worse_df - df, "deviance": gain}
    if kind == 1:
        columns |= {"df_resid": df, "resid_deviance": left}
    tests = [
        Wald(value / (fit.scale or np.nan), round(rank), fit.covariance.df)
        for value, rank in zip(gain, worse_df - df, strict=True)
    ]
    return columns | _test_columns(tests, fit.covariance.use_t)
