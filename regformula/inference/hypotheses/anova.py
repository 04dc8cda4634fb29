"""Analysis of variance and of deviance for the terms of one model.

A term is tested by comparing two models that differ only in it. Type 1 leaves the later terms out
of both, type 2 those that contain it, and type 3 none (Fox and Weisberg 2019, section 5.3).

A term belongs to one part of the formula, and leaves at once every linear predictor that reads
that part. The other parts stay whole.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import null_space

from regformula.core.capabilities import Deviance, TermHypotheses
from regformula.core.fit import Fit
from regformula.core.quantities import Wald
from regformula.core.rubin import Rubin
from regformula.core.working import LinearPredictor
from regformula.data.values import Array
from regformula.errors import Error, choose
from regformula.formula.terms import term_label
from regformula.inference.covariances.choice import alike
from regformula.inference.hypotheses.terms import constituents, sum_coded
from regformula.inference.pooling import in_each_set
from regformula.inference.smooth_tests import with_smooth_tests
from regformula.numerics.linear_algebra import standardised

Columns = dict[str, Array]
_TYPES = {1: 1, 2: 2, 3: 3, "I": 1, "II": 2, "III": 3}
# Singular values of the scaled null space below this share of the largest are rounding error.
_RANK_TOLERANCE = 1e-8


class _Row(NamedTuple):
    """A term to test, its part of the formula, and the terms that neither of its models has."""

    part: str | None
    label: str
    left_out: tuple[str, ...]


def anova(fit: Fit, kind: int | str) -> pd.DataFrame:
    """Test each term: after earlier ones (1), after all that do not contain it (2), or last (3)."""
    fit.require_covariance("tests")
    fit.working.require_terms("anova()")
    choose("ANOVA type", kind, _TYPES)
    kind = _TYPES[kind]
    focus, has_smooths = fit.estimate.focus, fit.statistic("smooths") is not None
    if has_smooths and kind != 2:
        raise Error("With smooth terms, each term is tested after the others. Use type=2.")
    if likelihood_ratio_of(fit):
        check_smaller_models_have_rows(fit)
    as_written = fit
    if kind == 3 and fit.schema.inputs.factors:
        fit = in_each_set(fit, _under_sum_coding)
    rows = [row for part in _parts(fit) for row in _rows(fit, part, kind)]
    labels = [_prefix(fit, row.part) + row.label for row in rows]
    # Where each test has its own degrees of freedom, F is more accurate than the likelihood ratio.
    deviance = None if fit.covariance.degrees else likelihood_ratio_of(fit)
    if has_sums_of_squares(fit):
        columns, labels = _sums_of_squares(fit, rows, kind), [*labels, "Residual"]
    elif deviance:
        columns = _deviances(fit, deviance, rows, kind)
    elif kind == 3 and fit.covariance.degrees:
        columns = _wald_columns(fit, _type_3_tests(as_written, fit, rows))
    else:
        columns = _wald_columns(fit, _wald_tests(fit, rows, kind, None))
    table = pd.DataFrame(np.column_stack(list(columns.values())), labels, list(columns))
    if has_smooths:
        table = with_smooth_tests(fit, table)
    if deviance is None:
        table.columns.name = wald_heading(fit)
    return table[table.index.isin([*focus, "Residual"])] if focus else table


def _under_sum_coding(fit: Fit) -> Fit:
    design = fit.design
    for part in _parts(fit):
        design = sum_coded(design, part, has_gaps=bool(_readers(fit, part)[0][0].null))
    return alike(fit.refit(design), fit)


def term_test(fit: Fit, label: str) -> Wald:
    """Return Wald's test that the coefficients of one term of the main part are zero."""
    row = _Row(None, label, ())
    test = _wald_test(fit, row, 3, None)
    return test._replace(chi2=np.nan) if _is_separated(fit, row) else test


def check_smaller_models_have_rows(fit: Fit) -> None:
    """Raise if the fit dropped rows that only some of its terms predict perfectly."""
    if fit.absorbs and fit.working.is_separated:
        raise Error(
            "The separated rows were dropped, and a model without the separating terms would "
            "need them. Remove those rows or terms, or test with a robust covariance."
        )


def has_sums_of_squares(fit: Fit) -> bool:
    """Return whether the fit minimised a sum of squares."""
    deviance = fit.find(Deviance)
    return deviance is not None and deviance.is_quadratic


def likelihood_ratio_of(fit: Fit) -> Deviance | None:
    """Return the fit's deviance, if its differences are valid tests."""
    return fit.find(Deviance) if _is_classical(fit) else None


def dispersion_of(fit: Fit) -> float | None:
    """Return what divides a difference of deviances; None for -2ℓ, whose tests are always χ²."""
    return None if fit.statistic("deviance") is None else fit.scale


def wald_heading(fit: Fit) -> str:
    """Return the words in the corner of a table of Wald tests."""
    if isinstance(fit.covariance.degrees, Rubin):
        return "Pooled Wald (D1)"
    return "Wald" if _is_classical(fit) else f"Wald ({fit.covariance.name})"


def _is_classical(fit: Fit) -> bool:
    return fit.covariance.is_own and fit.covariance.name == "nonrobust"


# The terms


def _parts(fit: Fit) -> list[str | None]:
    """Return the parts of the formula that have coefficients. None is the main one."""
    return list(dict.fromkeys(p.part for p in fit.working.predictors if not p.is_constant))


def _readers(fit: Fit, part: str | None) -> list[tuple[LinearPredictor, slice]]:
    """Return the linear predictors that have a part's terms, and where their coefficients are."""
    pairs = zip(fit.working.predictors, fit.working.spans, strict=True)
    return [(p, span) for p, span in pairs if p.part == part and not p.is_constant]


def _prefix(fit: Fit, part: str | None) -> str:
    """Return what marks a part's terms: if possible, what marks its coefficients."""
    if part is None:
        return ""
    predictor = _readers(fit, part)[0][0]
    for column in predictor.basis.layout.names[:1]:
        for name in fit.names:
            if predictor.name and name.startswith(predictor.name) and name.endswith(column):
                return str(name.removesuffix(column))
    return f"{part}:"


def _rows(fit: Fit, part: str | None, kind: int) -> list[_Row]:
    formula = fit.schema.formula if part is None else fit.schema.parts[part]
    keys = {term_label(term): constituents(fit.schema, term) for term in formula.terms}
    labels, rows = list(keys), []
    tests_intercept = kind == 3 and has_sums_of_squares(fit) and not fit.absorbs
    for position, label in enumerate(labels):
        if kind == 1:
            left_out = labels[position + 1 :]
        elif kind == 2:
            left_out = [other for other in labels if keys[label] < keys[other]]
        else:
            left_out = []
        if keys[label] or tests_intercept:
            rows.append(_Row(part, label, tuple(left_out)))
    return rows


# Wald tests


def _without(fit: Fit, part: str | None, labels: tuple[str, ...]) -> tuple[Array, Array]:
    """Return the restrictions that remove some of a part's terms, and their targets."""
    rows, targets = [], []
    for predictor, span in _readers(fit, part):
        own_rows, own_targets = _removing(predictor, labels)
        whole_rows = np.zeros((len(own_rows), len(fit.working.coef)))
        whole_rows[:, span] = own_rows
        rows.append(whole_rows)
        targets.append(own_targets)
    return np.vstack(rows), np.concatenate(targets)


def _removing(predictor: LinearPredictor, labels: tuple[str, ...]) -> tuple[Array, Array]:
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
        mix = null_space((scaled / np.abs(scaled).max(axis=0)).T, _RANK_TOLERANCE).T
        mix /= sizes[is_tied].T
        rows = np.vstack([rows[~is_tied], mix @ rows[is_tied]])
        targets = np.concatenate([targets[~is_tied], mix @ targets[is_tied]])
    return rows, targets


def _wald_tests(fit: Fit, rows: list[_Row], kind: int, cov: Array | None) -> list[Wald]:
    """Return each term's test, under the fit's covariance unless ``cov`` replaces it."""
    is_plain = cov is not None or (fit.covariance.is_own and not fit.covariance.degrees)
    if kind == 1 and is_plain and len(fit.working.predictors) == 1:
        tests = _in_sequence(fit, rows, fit.covariance.matrix if cov is None else cov)
    else:
        tests = [_wald_test(fit, row, kind, cov) for row in rows]
    fit.explain(tests)
    pairs = zip(tests, rows, strict=True)
    return [test._replace(chi2=np.nan) if _is_separated(fit, row) else test for test, row in pairs]


def _type_3_tests(as_written: Fit, recoded: Fit, rows: list[_Row]) -> list[Wald]:
    """Return Wald's tests, in which a term that no other contains has its test of type 2.

    That hypothesis is the same in every coding, but Satterthwaite's degrees of freedom are not.
    """
    of_type_2 = {row for part in _parts(as_written) for row in _rows(as_written, part, 2)}
    fits = [as_written if row in of_type_2 else recoded for row in rows]
    return [_wald_tests(fit, [row], 3, None)[0] for fit, row in zip(fits, rows, strict=True)]


def _wald_test(fit: Fit, row: _Row, kind: int, cov: Array | None) -> Wald:
    part, label, left_out = row
    given = _without(fit, part, left_out)[0] if left_out else None
    rows, targets = _without(fit, part, (label, *left_out))
    own = fit.find(TermHypotheses)
    if own and (left_out or kind == 1):
        term = _without(fit, part, (label,))[0]
        others = term[:0] if given is None else given
        # A term that is aliased with those left out has no restrictions of its own to adjust.
        if len(term) and len(term) + len(others) == len(rows):
            return fit.wald(own.restrictions(fit, term, others), cov=cov)
    return fit.wald(rows, targets, given, cov)


def _is_separated(fit: Fit, row: _Row) -> bool:
    for predictor, span in _readers(fit, row.part):
        if predictor.is_separated:
            params = predictor.params(fit.working.coef[span])
            if not np.isfinite(params[predictor.basis.layout.spans[row.label]]).all():
                return True
    return False


def _in_sequence(fit: Fit, rows: list[_Row], cov: Array) -> list[Wald]:
    """Return type 1 tests in one sweep from the end: working columns are in the terms' order."""
    effects = standardised(fit.working.coef[::-1], cov[::-1, ::-1])[::-1] if len(cov) else cov
    kept, spans, tests = fit.design.basis.kept, fit.design.layout.spans, []
    for row in rows:
        own = effects[(kept >= spans[row.label].start) & (kept < spans[row.label].stop)]
        tests.append(Wald(float(own @ own) if len(own) else np.nan, len(own), fit.covariance.df))
    return tests


# The tables


def _ranks(tests: list[Wald]) -> Array:
    return np.array([test.rank for test in tests], dtype=float)


def _test_columns(tests: list[Wald], use_f: bool) -> Columns:
    chi2, ranks = np.array([test.chi2 for test in tests], dtype=float), _ranks(tests)
    p_values = np.array([test.p_value(use_f) for test in tests], dtype=float)
    if not use_f:
        return {"chi2": chi2, "PR(>Chisq)": p_values}
    return {"F": chi2 / np.where(ranks > 0, ranks, np.nan), "PR(>F)": p_values}


def _wald_columns(fit: Fit, tests: list[Wald]) -> Columns:
    if not (fit.covariance.use_t or any(test.needs_f for test in tests)):
        return {"df": _ranks(tests), **_test_columns(tests, use_f=False)}
    tests = [test.as_f(fit.covariance.use_t) for test in tests]
    df_denom = np.array([test.df for test in tests], dtype=float)
    return {"df": _ranks(tests), **_test_columns(tests, use_f=True), "df_denom": df_denom}


def _sums_of_squares(fit: Fit, rows: list[_Row], kind: int) -> Columns:
    """Return the terms' rows and, last, the residual's, which has the df that the tests use."""
    # At unit dispersion, a Wald statistic is the rise in the sum of squares.
    rises = _wald_tests(fit, rows, kind, fit.working.bread)
    if likelihood_ratio_of(fit):
        tests = [rise._replace(chi2=rise.chi2 / (fit.scale or np.nan)) for rise in rises]
    else:
        tests = _wald_tests(fit, rows, kind, None)
    squares = np.array([rise.chi2 if rise.rank else 0.0 for rise in rises])
    ssr = fit.require(Deviance, "sums of squares").of(fit)
    of_terms = _test_columns(tests, use_f=True)
    has_own_df = bool(fit.covariance.degrees) or any(test.needs_f for test in tests)
    if has_own_df:
        of_terms["df_denom"] = np.array([test.df for test in tests], dtype=float)
    of_terms["partial_eta_sq"] = squares / np.where(squares + ssr > 0, squares + ssr, np.nan)
    columns = {name: np.append(values, np.nan) for name, values in of_terms.items()}

    sums, df = np.append(squares, ssr), np.append(_ranks(rises), fit.df_resid)
    mean_squares = sums / np.where(df > 0, df, np.nan)
    if not has_own_df:
        df[-1] = fit.covariance.df
    if kind == 1:
        return {"df": df, "sum_sq": sums, "mean_sq": mean_squares, **columns}
    return {"sum_sq": sums, "df": df, **columns}


def _deviances(fit: Fit, deviance: Deviance, rows: list[_Row], kind: int) -> Columns:
    @cache
    def without(part: str | None, labels: frozenset[str]) -> tuple[float, float]:
        """Return the deviance and the residual degrees of freedom of a smaller model."""
        if not labels:
            return deviance.of(fit), fit.df_resid
        layout = fit.design.layout if part is None else fit.design.parts[part]
        smaller = layout.only(set(layout.spans) - labels)
        if part is None:
            return deviance.on_columns(fit, fit.design.with_layout(smaller))
        return deviance.on_columns(fit, fit.design.with_part(part, smaller))

    with_term = [without(row.part, frozenset(row.left_out)) for row in rows]
    without_term = [without(row.part, frozenset([row.label, *row.left_out])) for row in rows]
    left, df = np.reshape(with_term, (-1, 2)).T
    worse, worse_df = np.reshape(without_term, (-1, 2)).T
    gain = np.where(worse_df > df, np.maximum(worse - left, 0), 0)
    columns = {"df": worse_df - df, "deviance": gain}
    if kind == 1:
        columns |= {"df_resid": df, "resid_deviance": left}
    scale = dispersion_of(fit)
    chi2 = gain if scale is None else gain / (scale or np.nan)
    pairs = zip(chi2, worse_df - df, strict=True)
    tests = [Wald(value, round(rank), fit.covariance.df) for value, rank in pairs]
    return columns | _test_columns(tests, fit.covariance.use_t and scale is not None)
