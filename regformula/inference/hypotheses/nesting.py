"""Compare nested models, after checking that they are.

Each is tested against the one before it, by the fall in the deviance over the largest model's
scale, or by Wald's test where the covariance is not the likelihood's own. One model is nested in
another if they share their rows and their distribution, and its columns lie in the other's span.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special
from scipy.linalg import block_diag, null_space

from regformula.core.capabilities import Comparisons, Deviance, Leverage, Penalised
from regformula.core.fit import Fit
from regformula.core.quantities import Wald, ratio
from regformula.core.rubin import Imputations, fits_of_sets, with_rows
from regformula.core.working import LinearPredictor
from regformula.data.values import Array
from regformula.design.block import Block, times
from regformula.design.rows import NoRows, Rows, offset_name
from regformula.errors import DataError, Error
from regformula.inference.hypotheses.anova import (
    dispersion_of,
    has_sums_of_squares,
    likelihood_ratio_of,
    wald_heading,
)
from regformula.numerics.least_squares import regress

# The share of a column's sum of squares that may lie outside a model that contains it.
_OUTSIDE = 1e-12
# The relative difference between numbers that were computed in two ways and are the same.
_ROUNDING = 1e-13
# Singular values of columns of unit length below this share of the largest count as zero.
_RANK_TOLERANCE = 1e-10
_MORE_THAN_COEFFICIENTS = (
    "The models differ in more than their coefficients, which a Wald test cannot judge. "
    "Compare them under their own covariance."
)


def compare_nested(fits: Sequence[Fit]) -> pd.DataFrame:
    """Test each model against the one before it, on the scale of the largest."""
    if len(fits) < 2:
        raise Error("Give two or more models. For the terms of one, use its anova() method.")
    check_testable(fits)
    for fit in fits:
        if own_rules := fit.find(Comparisons):
            return own_rules.table(fits)
    for pair in itertools.pairwise(fits):
        of_small, of_big = map(fits_of_sets, sorted(pair, key=_size))
        if len(of_small) != len(of_big):
            raise DataError("Fit all the models to the same completed data sets.")
        for small, big in zip(of_small, of_big, strict=True):
            check_nested(small, big)
            _check_same_groups(small, big)
    return compare_in_turn(fits)


def check_testable(fits: Sequence[Fit]) -> None:
    """Raise if a fit has no tests, or a penalty under which those of nested models do not hold."""
    for fit in fits:
        fit.require_covariance("tests")
        if with_rows(fit).find(Penalised) or with_rows(fit).statistic("smooths") is not None:
            raise Error(
                "Fits that choose their own smoothness are not nested. smooths() tests each smooth "
                "term, and with x + s(x) whether it bends. rf.compare shows each model's AIC."
            )


def compare_in_turn(fits: Sequence[Fit]) -> pd.DataFrame:
    """Return the table of `compare_nested`, for models that are known to be nested."""
    largest = max(fits, key=_size)
    deviance = largest.find(Deviance)
    scale = dispersion_of(largest)
    deviances = [_deviance(fit) if deviance is None else deviance.of(fit) for fit in fits]

    df_diff, gains, tests, heading = [0.0], [np.nan], [Wald(np.nan, 0, np.nan)], None
    for i, pair in enumerate(itertools.pairwise(fits)):
        small, big = sorted(pair, key=_size)
        df = _size(big) - _size(small)
        if deviance and likelihood_ratio_of(big):
            gain = deviance.gain(small, big)
            chi2 = gain if scale is None else gain / (scale or np.nan)
            test = Wald(chi2, round(df), largest.df_resid)
        else:
            fall = deviances[i] - deviances[i + 1]
            gain, heading = max(fall if small is fits[i] else -fall, 0), wald_heading(big)
            test = _wald(small, big)
        df_diff.append(df)
        gains.append(gain)
        tests.append(test if df else test._replace(chi2=np.nan))
    statistics, ranks = np.array([test.chi2 for test in tests]), np.array(df_diff)

    is_linear = has_sums_of_squares(largest)
    table = {
        "df_resid": np.array([fit.df_resid for fit in fits]),
        "ssr" if is_linear else "deviance": np.array(deviances),
        "df_diff": ranks,
        "ss_diff" if is_linear else "deviance_diff": np.array(gains),
    }
    use_f = is_linear or bool(largest.covariance.use_t and (heading or scale is not None))
    if use_f or any(test.needs_f for test in tests):
        tests[1:] = [test.as_f(use_f) for test in tests[1:]]
        table["F"] = statistics / np.where(ranks > 0, ranks, np.nan)
        table["Pr(>F)"] = np.array([test.p_value(use_f=True) for test in tests])
        if heading:
            table["df_denom"] = np.array([test.df for test in tests])
    else:
        table |= {"chi2": statistics, "Pr(>Chisq)": special.chdtrc(ranks, statistics)}
    if largest.find(Imputations):
        del table["deviance"], table["deviance_diff"]
    frame = pd.DataFrame(table)
    frame.columns.name = heading
    return frame


def shares_dispersion(fit: Fit) -> bool:
    """Return whether a fit's likelihood is at a dispersion that was estimated apart from it.

    Two such likelihoods do not compare: the larger model's may even be the lower.
    """
    is_glm = fit.statistic("family_name") is not None and fit.find(Comparisons) is None
    return is_glm and dispersion_of(fit) not in (None, 1)


def likelihood_ratio(fit: Fit, other: Fit) -> float:
    """Return twice the log-likelihood of a fit less that of another, at one dispersion.

    As in R's ``drop1``, that is the first fit's, and a normal model's is profiled out.
    """
    if not shares_dispersion(fit):
        return float(2 * (fit.statistic("llf") - other.statistic("llf")))
    deviance, other_deviance = fit.statistic("deviance"), other.statistic("deviance")
    if fit.statistic("family_name").lower() == "gaussian":
        return float(fit.design.nobs * np.log(ratio(other_deviance, deviance)))
    return ratio(other_deviance - deviance, fit.scale)


def _size(fit: Fit) -> float:
    return float(fit.statistic("k_params"))


def _deviance(fit: Fit) -> float:
    """Return the deviance, or else -2 times the log-likelihood, or else NaN."""
    deviance, llf = fit.statistic("deviance"), fit.statistic("llf")
    if deviance is not None:
        return float(deviance)
    return np.nan if llf is None else float(-2 * llf)


def _key(fit: Fit) -> Hashable:
    """Return all that two nested models must share besides their rows."""
    if comparable := fit.estimate.comparable:
        return comparable.key
    return fit.name, fit.link.name, repr(sorted(fit.estimation_options.items()))


def same_rows(first: Fit, second: Fit) -> bool:
    """Return whether two fits have rows of the same labels, in the same order."""
    one, other = first.design, second.design
    if isinstance(one.table, NoRows) or isinstance(other.table, NoRows):
        # A saved fit knows only how many rows it used, and why it dropped others.
        return one.table.tally == other.table.tally
    return one.nobs == other.nobs and one.index.equals(other.index)


def check_same_rows(small: Fit, big: Fit) -> None:
    """Raise unless two fits have the same rows, response and weights."""
    first, second = _written(small), _written(big)
    if not same_rows(small, big):
        raise DataError(
            f"The models were fitted on different rows ({small.design.nobs:,.0f} for {first}, and "
            f"{big.design.nobs:,.0f} for {second}). Fit both on the rows that they share."
        )
    for role in ("response", "weights"):
        if not np.allclose(getattr(small.design, role), getattr(big.design, role), _ROUNDING, 0):
            raise DataError(f"The models differ in their {role}, so they are not nested.")


def check_nested(small: Fit, big: Fit, same_columns: bool = True) -> None:
    """Raise unless ``small`` is ``big`` with restrictions, on the same rows.

    With ``same_columns``, the further numbers that the models read of each row must agree too.
    """
    check_same_rows(small, big)
    comparable = big.estimate.comparable
    if _key(small) not in (_key(big), *(comparable.special_cases if comparable else ())):
        raise Error("The models differ in family, link or estimator, so they are not nested.")
    if same_columns:
        _check_same_columns(small, big)
    is_nested = len(small.working.predictors) <= len(big.working.predictors)
    if not (is_nested and _spans_all(big, small)):
        raise Error(
            f"{_written(small)} is not nested in {_written(big)}. Compare models that are not "
            "nested by AIC, with rf.compare()."
        )


def _written(fit: Fit) -> str:
    """Return a fit's formula with its further parts."""
    parts = [f"{name}: {formula.right}" for name, formula in fit.schema.parts.items()]
    return f"{fit.schema.formula} ({'; '.join(parts)})" if parts else str(fit.schema.formula)


def _check_same_columns(small: Fit, big: Fit) -> None:
    """Raise if further numbers of the rows differ, such as which times are censored."""
    own, others = (fit.design.held("Comparing models").columns for fit in (small, big))
    offsets = {offset_name(part) for fit in (small, big) for part in fit.schema.parts}
    for name in sorted((set(own) | set(others)) - offsets):
        if name not in own or name not in others or not np.array_equal(own[name], others[name]):
            raise DataError(f"The models differ in their {name}, so they are not nested.")


def _check_same_groups(first: Fit, second: Fit) -> None:
    """Raise unless two fits group their rows alike, as into strata, whatever the labels."""
    own, others = (fit.design.held("Comparing models").groups for fit in (first, second))
    for name in sorted(set(own) | set(others)):
        codes = [pd.factorize(groups[name])[0] for groups in (own, others) if name in groups]
        if len(codes) < 2 or not np.array_equal(*codes):
            raise DataError(f"The models differ in their {name}, so they are not nested.")


def _spans_all(big: Fit, small: Fit) -> bool:
    """Return whether each linear predictor of the smaller model lies in its counterpart."""
    pairs = zip(big.working.predictors, small.working.predictors, strict=False)
    # The equations of a multinomial model all have the same columns, and one check will do.
    distinct = {(p.basis, q.basis, p.part, p.has_offset, q.has_offset): (p, q) for p, q in pairs}
    return all(_spans(big, outer, small, inner) for outer, inner in distinct.values())


def _offset(predictor: LinearPredictor, rows: Rows) -> Array:
    offset = predictor.offset(rows)
    return np.zeros(rows.size) if offset is None else offset


def _spans(big: Fit, outer: LinearPredictor, small: Fit, inner: LinearPredictor) -> bool:
    """Return whether all values of the ``inner`` predictor are values of the ``outer`` one.

    A random mix of the smaller model's columns lies in the larger model only if they all do.
    """
    if inner.is_constant and outer.is_constant:
        return True
    random = np.random.default_rng(0)
    own_rows, rows = small.design.held("Comparing models"), big.design.held("Comparing models")
    whole = small.design.with_basis(replace(inner.basis.only_shifted(), effects=()))
    sizes = np.sqrt(whole.gram().diagonal() / whole.nobs)
    probe = whole.dot(random.normal(size=len(sizes)) / np.where(sizes > 0, sizes, 1))
    if inner.absorbs:
        probe += own_rows.absorbed_part([random.normal(size=c.max() + 1) for c in own_rows.cells])
    offset = _offset(inner, own_rows)
    gap = offset - _offset(outer, rows)
    if np.abs(gap).max() > _OUTSIDE * np.abs(offset).max():
        probe += gap / np.abs(gap).max()
    rows = replace(rows, response=probe, offset=None)
    layout = replace(outer.basis.layout, centres=[*outer.basis.layout.centres[:-1], 0.0])
    outside = regress(big.design.with_layout(layout).with_rows(rows)).ssr
    return bool(outside <= _OUTSIDE * (times(rows.weights, probe) @ probe))


def _wald(small: Fit, big: Fit) -> Wald:
    """Return the Wald test, under the larger model's covariance, that the smaller holds."""
    inner, outer = small.working.predictors, big.working.predictors
    if len(inner) != len(outer):
        raise Error(_MORE_THAN_COEFFICIENTS)
    sizes = [[p.absorbed and p.absorbed.sizes for p in predictors] for predictors in (inner, outer)]
    if sizes[0] != sizes[1] or small.working.is_separated or big.working.is_separated:
        raise Error("With this covariance, the models must absorb the same and not be separated.")
    # In pooled fits, the restrictions are those in the set whose columns the larger one has.
    own = with_rows(big)
    other = fits_of_sets(small)[fits_of_sets(big).index(own)]
    pairs = zip(own.working.predictors, other.working.predictors, strict=True)
    parts = [_restrictions(own, p, other, q) for p, q in pairs]
    rows, targets = zip(*parts, strict=True)
    test = big.wald(block_diag(*rows), np.concatenate(targets))
    if test.rank < _size(big) - _size(small):
        raise Error(_MORE_THAN_COEFFICIENTS)
    big.explain([test])
    return test


def _restrictions(
    big: Fit, outer: LinearPredictor, small: Fit, inner: LinearPredictor
) -> tuple[Array, Array]:
    """Return R and q such that the ``outer`` predictor is the ``inner`` one where R θ = q."""
    rows, basis = big.design.held("Comparing models"), outer.basis
    leverage = big.find(Leverage)
    if outer.absorbs and leverage and not leverage.is_exact:
        # The columns are orthogonal to the absorbed factors only under the fit's own weights.
        rows = replace(rows, weights=leverage.information(big, Block(rows, basis)))
    design = big.design.with_rows(rows).with_basis(basis)
    block, gram = Block(rows, basis), design.gram()
    # The smaller model's columns, and last its own offset, in the larger model's.
    gap = _offset(inner, small.design.held("Comparing models")) - _offset(outer, rows)
    columns = [*small.design.with_basis(inner.basis).dense().T, gap]
    if basis.layout.has_intercept and 0 not in basis.kept:
        # The constant is no coefficient, as in Cox's model, so columns count only about their mean.
        weights = design.weights
        sums = block.tdot(weights)
        gram = gram - np.outer(sums, sums) / weights.sum()
        columns = [column - np.average(column, weights=weights) for column in columns]
    scale = np.sqrt(gram.diagonal())
    cross = np.array([block.tdot(times(rows.weights, column)) for column in columns])
    inside = np.linalg.solve(gram / scale / scale[:, None], (cross / scale).T).T
    free = inside[:-1] / np.linalg.norm(inside[:-1], axis=1, keepdims=True)
    restricted = null_space(free, _RANK_TOLERANCE).T if len(free) else np.eye(len(scale))
    centre = np.where(basis.kept == 0, basis.shift.response, 0.0)
    return restricted * scale, (restricted * scale) @ (inside[-1] / scale - centre)
