"""Compare nested models, after checking that they are."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from scipy.linalg import null_space

from regformula.design.block import Block, times
from regformula.errors import DataError, Error
from regformula.estimators.least_squares import solve
from regformula.estimators.solution import Solution
from regformula.inference.anova import has_likelihood_ratio
from regformula.inference.fit import Fit


def compare_nested(fits: Sequence[Fit]) -> pd.DataFrame:
    """Test each model against the one before it, on the scale of the largest."""
    if len(fits) < 2:
        raise Error("Give two or more models. For the terms of one, use its anova() method.")
    largest = max(fits, key=lambda fit: fit.solution.rank)
    solution = largest.solution
    rows = [(np.nan, np.nan, np.nan)]
    for pair in itertools.pairwise(fits):
        small, big = sorted(pair, key=lambda fit: fit.solution.rank)
        check_nested(small.solution, big.solution)
        df = small.solution.df_resid - big.solution.df_resid
        gain = max(small.solution.deviance - big.solution.deviance, 0)
        if not has_likelihood_ratio(big):
            chi2 = _wald(small.solution, big)
        elif getattr(solution.estimator, "estimates_alpha", False):
            chi2 = gain = 2 * (big.statistics.llf - small.statistics.llf)  # type: ignore[attr-defined]
        else:
            chi2 = gain / (solution.scale or np.nan)
        rows.append((df, gain, chi2 if df else np.nan))
    df, gain, chi2 = np.array(rows).T
    is_linear = solution.style == "linear"
    table = {
        "df_resid": [float(fit.solution.df_resid) for fit in fits],
        "ssr" if is_linear else "deviance": [fit.solution.deviance for fit in fits],
        "df_diff": np.nan_to_num(df),
        "ss_diff" if is_linear else "deviance_diff": gain,
    }
    if is_linear or largest.use_t:
        return pd.DataFrame(
            table | {"F": chi2 / df, "Pr(>F)": special.fdtrc(df, largest.df, chi2 / df)}
        )
    return pd.DataFrame(table | {"chi2": chi2, "Pr(>Chisq)": special.chdtrc(df, chi2)})


def same_rows(first: Solution, second: Solution) -> bool:
    """Return whether two fits have rows of the same labels, in the same order."""
    return first.design.nobs == second.design.nobs and first.design.index.equals(
        second.design.index
    )


def check_nested(small: Solution, big: Solution) -> None:
    """Raise unless ``small`` is ``big`` with restrictions, on the same rows."""
    first, second = (solution.design.schema.formula for solution in (small, big))
    if not same_rows(small, big):
        raise DataError(
            f"The models were fitted on different rows ({small.design.nobs:,.0f} for {first}, and "
            f"{big.design.nobs:,.0f} for {second}). Fit both on the rows that they share."
        )
    for role in ("response", "weights"):
        if not np.allclose(getattr(small.design, role), getattr(big.design, role), 1e-13, 0):
            raise DataError(f"The models differ in their {role}, so they are not nested.")
    if _kind(small) != _kind(big):
        raise Error("The models differ in family, link or estimator, so they are not nested.")
    # A random mix of the smaller model's columns lies in the larger model only if they all do.
    random, design = np.random.default_rng(0), small.design
    whole = design.with_basis(replace(design.basis.only_shifted(), effects=()))
    sizes = np.sqrt(whole.gram().diagonal() / design.nobs)
    probe = whole.dot(random.normal(size=len(sizes)) / np.where(sizes > 0, sizes, 1))
    for codes in small.absorbed.rows.cells if small.absorbed else ():
        probe += random.normal(size=codes.max() + 1)[codes]
    gap = design.offset - big.design.offset
    probe += (
        gap / (np.abs(gap).max() or 1) * (np.abs(gap).max() > 1e-12 * np.abs(design.offset).max())
    )
    rows = replace(big.design.held("Comparing models"), response=probe, offset=None)
    layout = replace(big.design.layout, centres=[*big.design.layout.centres[:-1], 0.0])
    if solve(big.design.with_layout(layout).with_rows(rows)).deviance > 1e-12 * (
        times(rows.weights, probe) @ probe
    ):
        raise Error(
            f"{first} is not nested in {second}. Compare models that are not nested by AIC, "
            "with rf.compare()."
        )


def _kind(solution: Solution) -> tuple[Any, ...]:
    """Return all that two nested models must share besides their rows."""
    family, estimator = solution.family, solution.estimator
    if family is None:
        settings = {k: v for k, v in solution.options.items() if k != "cov_type"}
        return solution.name, solution.link.name, getattr(estimator, "fit_options", {}) | settings
    alpha = None if getattr(estimator, "estimates_alpha", False) else family.alpha
    return family.name, solution.link.name, alpha, getattr(estimator, "firth", False)


def _wald(small: Solution, fit: Fit) -> float:
    """Return the Wald statistic, under the larger model's covariance, that the smaller holds."""
    big = fit.solution
    sizes = [solution.absorbed and solution.absorbed.sizes for solution in (small, big)]
    if sizes[0] != sizes[1] or small.separation or big.separation:
        raise Error("With this covariance, the models must absorb the same and not be separated.")
    rows, gram = big.design.held(""), big.design.gram()
    block, scale = Block(rows, big.design.basis), np.sqrt(gram.diagonal())
    # The smaller model's columns, and last its own offset, in the larger model's.
    columns = [*small.design.dense().T, small.design.offset - big.design.offset]
    cross = np.array([block.tdot(times(rows.weights, column)) for column in columns])
    inside = np.linalg.solve(gram / scale / scale[:, None], (cross / scale).T).T
    free = inside[:-1] / np.linalg.norm(inside[:-1], axis=1, keepdims=True)
    restrictions = (null_space(free, 1e-10).T if len(free) else np.eye(len(scale))) * scale
    centre = big.design.basis.shift.response * (big.design.basis.kept == 0)
    return fit.wald(restrictions, restrictions @ (inside[-1] / scale - centre))[0]
