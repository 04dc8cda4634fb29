"""Compare nested models, after checking that they are."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special
from scipy.linalg import null_space

from regformula.core.capabilities import Comparable
from regformula.core.fit import Fit
from regformula.design.block import Block, times
from regformula.errors import DataError, Error
from regformula.inference.anova import has_sums_of_squares, likelihood_ratio_of
from regformula.numerics.least_squares import regress

# The share of a column's sum of squares that may lie outside a model that contains it.
_OUTSIDE = 1e-12


def compare_nested(fits: Sequence[Fit]) -> pd.DataFrame:
    """Test each model against the one before it, on the scale of the largest."""
    if len(fits) < 2:
        raise Error("Give two or more models. For the terms of one, use its anova() method.")
    largest = max(fits, key=lambda fit: fit.working.rank)
    rows = [(np.nan, np.nan, np.nan)]
    for pair in itertools.pairwise(fits):
        small, big = sorted(pair, key=lambda fit: fit.working.rank)
        check_nested(small, big)
        df = small.df_resid - big.df_resid
        if deviance := likelihood_ratio_of(big):
            gain = deviance.gain(small, big)
            chi2 = gain / (largest.scale or np.nan)
        else:
            gain, chi2 = max(_deviance(small) - _deviance(big), 0), _wald(small, big)
        rows.append((df, gain, chi2 if df else np.nan))
    df, gain, chi2 = np.array(rows).T
    is_linear = has_sums_of_squares(largest)
    table = {
        "df_resid": [fit.df_resid for fit in fits],
        "ssr" if is_linear else "deviance": [_deviance(fit) for fit in fits],
        "df_diff": np.nan_to_num(df),
        "ss_diff" if is_linear else "deviance_diff": gain,
    }
    if is_linear or largest.covariance.use_t:
        p_values = special.fdtrc(df, largest.covariance.df, chi2 / df)
        return pd.DataFrame(table | {"F": chi2 / df, "Pr(>F)": p_values})
    return pd.DataFrame(table | {"chi2": chi2, "Pr(>Chisq)": special.chdtrc(df, chi2)})


def _deviance(fit: Fit) -> float:
    """Return the deviance, or else -2 times the log-likelihood, or else NaN."""
    deviance, llf = fit.statistic("deviance"), fit.statistic("llf")
    if deviance is not None:
        return float(deviance)
    return np.nan if llf is None else float(-2 * llf)


def same_rows(first: Fit, second: Fit) -> bool:
    """Return whether two fits have rows of the same labels, in the same order."""
    one, other = first.design, second.design
    return one.nobs == other.nobs and one.index.equals(other.index)


def check_nested(small: Fit, big: Fit) -> None:
    """Raise unless ``small`` is ``big`` with restrictions, on the same rows."""
    first, second = small.schema.formula, big.schema.formula
    if not same_rows(small, big):
        raise DataError(
            f"The models were fitted on different rows ({small.design.nobs:,.0f} for {first}, and "
            f"{big.design.nobs:,.0f} for {second}). Fit both on the rows that they share."
        )
    for role in ("response", "weights"):
        if not np.allclose(getattr(small.design, role), getattr(big.design, role), 1e-13, 0):
            raise DataError(f"The models differ in their {role}, so they are not nested.")
    if _key(small) != _key(big):
        raise Error("The models differ in family, link or estimator, so they are not nested.")
    if not _spans(big, small):
        raise Error(
            f"{first} is not nested in {second}. Compare models that are not nested by AIC, "
            "with rf.compare()."
        )


def _key(fit: Fit) -> Hashable:
    """Return all that two nested models must share besides their rows."""
    if comparable := fit.find(Comparable):
        return comparable.key
    settings = {k: v for k, v in fit.options.items() if k not in ("cov_type", "cov_kwds")}
    return fit.name, fit.link.name, repr(sorted(settings.items()))


def _spans(big: Fit, small: Fit) -> bool:
    """Return whether every linear predictor of the smaller model is one of the larger's.

    A random mix of the smaller model's columns lies in the larger model only if they all do.
    """
    random, design = np.random.default_rng(0), small.design
    whole = design.with_basis(replace(design.basis.only_shifted(), effects=()))
    sizes = np.sqrt(whole.gram().diagonal() / design.nobs)
    probe = whole.dot(random.normal(size=len(sizes)) / np.where(sizes > 0, sizes, 1))
    if small.working.main.absorbed:
        for codes in design.held("Comparing models").cells:
            probe += random.normal(size=codes.max() + 1)[codes]
    gap = design.offset - big.design.offset
    if np.abs(gap).max() > 1e-12 * np.abs(design.offset).max():
        probe += gap / np.abs(gap).max()
    rows = replace(big.design.held("Comparing models"), response=probe, offset=None)
    layout = replace(big.design.layout, centres=[*big.design.layout.centres[:-1], 0.0])
    outside = regress(big.design.with_layout(layout).with_rows(rows)).ssr
    return bool(outside <= _OUTSIDE * (times(rows.weights, probe) @ probe))


def _wald(small: Fit, big: Fit) -> float:
    """Return the Wald statistic, under the larger model's covariance, that the smaller holds."""
    predictors = small.working.main, big.working.main
    sizes = [predictor.absorbed and predictor.absorbed.sizes for predictor in predictors]
    if sizes[0] != sizes[1] or any(predictor.separation for predictor in predictors):
        raise Error("With this covariance, the models must absorb the same and not be separated.")
    if len(big.working.predictors) > 1:
        raise Error("With this covariance, test the further terms with the larger's wald_test().")
    rows, gram = big.design.held("Comparing models"), big.design.gram()
    block, scale = Block(rows, big.design.basis), np.sqrt(gram.diagonal())
    # The smaller model's columns, and last its own offset, in the larger model's.
    columns = [*small.design.dense().T, small.design.offset - big.design.offset]
    cross = np.array([block.tdot(times(rows.weights, column)) for column in columns])
    inside = np.linalg.solve(gram / scale / scale[:, None], (cross / scale).T).T
    free = inside[:-1] / np.linalg.norm(inside[:-1], axis=1, keepdims=True)
    restrictions = (null_space(free, 1e-10).T if len(free) else np.eye(len(scale))) * scale
    centre = np.where(big.design.basis.kept == 0, big.design.basis.shift.response, 0.0)
    return big.wald(restrictions, restrictions @ (inside[-1] / scale - centre)).chi2
