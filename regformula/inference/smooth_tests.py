"""Each smooth's effective degrees of freedom, its test against zero, and whether its k suffices.

With the information G, the penalty S and H = G + S, the matrix F = H⁻¹G maps unpenalised
coefficients to penalised ones. A smooth's effective df are the sum of its part of F's diagonal.

A smooth with free functions is tested by f'V⁻f, where f has its fitted values and V⁻ is an inverse
of their covariance with the fractional rank tr(2F - F²) (Wood 2013, "On p-values for smooth
components of an extended generalized additive model"). One that can shrink to zero is tested as a
variance component (Wood 2013, "A simple test for random effects in regression models").
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from regformula.core.capabilities import Penalised, Residuals
from regformula.core.fit import Fit
from regformula.core.rubin import Imputations
from regformula.data.values import Array
from regformula.design.layout import Monomial
from regformula.design.rows import InMemory, Rows
from regformula.design.smooths import Smooth, SmoothFunction, smooth_functions
from regformula.errors import Error, listing
from regformula.records import row_free

# Eigenvalues below this share of the largest are rounding error.
_ZERO_EIGENVALUE = 1e-13
# A smooth that uses this share of its columns may want more.
_NEARLY_FULL = 0.9
# To look for a pattern, the residuals are cut into this many cells for each column of a smooth.
_CELLS_PER_COLUMN = 3
# A pattern counts from this z-score on, which chance gives to under one smooth in a thousand.
_PATTERN = 4.0
# The search looks at no more rows than this.
_MOST_ROWS = 20_000
# Where the integral of a tail probability is evaluated, along its contour.
_CONTOUR = np.arange(0, 30, 0.05)
# A contour that bends damps oscillation, but passes nearer the poles. These are tried in turn.
_BENDS = 0.5, 0.15, 0.04, 0.0
# The relative error of a tail probability that ends those trials.
_TAIL_TOLERANCE = 1e-7

row_free("smooths")


def smooths(fit: Fit) -> pd.DataFrame:
    """Return the table of smooth terms, or raise."""
    if fit.find(Imputations):
        raise Error("anova() tests a pooled fit's smooths. For a set's edf, see imputations[0].")
    table = fit.statistic("smooths")
    if table is None:
        raise Error('This model has no smooth terms. rf.gam fits them, as in "y ~ s(x)".')
    return pd.DataFrame(table, copy=True)


def smooth_table(fit: Fit) -> pd.DataFrame:
    """Return a row for each smooth function, under the fit's covariance."""
    penalised, covariance = fit.require(Penalised, "smooth terms"), fit.covariance
    functions, rows = smooth_functions(fit.schema, fit.design.layout), []
    shrinkage = fit.working.bread @ penalised.information
    # The diagonal of 2F - F², which mgcv calls edf1.
    edf1 = 2 * shrinkage.diagonal() - (shrinkage * shrinkage.T).sum(axis=1)
    df = covariance.df if covariance.use_t or covariance.clusters else np.inf
    for function in functions:
        own = _working_columns(fit, function)
        if not len(own) or fit.is_perfect or not np.isfinite(covariance.matrix).all():
            rank, statistic, p_value = float(len(own)), np.nan, np.nan
        elif penalised.penalty.diagonal()[own].all():
            others = [f for f in functions if not f.term.variables and f is not function]
            rank, statistic, p_value = _variance_test(fit, penalised, own, others, df)
        else:
            rank, statistic, p_value = _wald_test(fit, penalised, own, edf1[own].sum(), df)
        statistic = statistic if np.isinf(df) else statistic / (rank or np.nan)
        rows.append([shrinkage.diagonal()[own].sum(), len(own), rank, statistic, p_value])
    columns = ["edf", "max_df", "ref_df", "chi2" if np.isinf(df) else "F", "p_value"]
    return pd.DataFrame(rows, [function.label for function in functions], columns)


def _working_columns(fit: Fit, function: SmoothFunction) -> Array:
    kept = fit.design.basis.kept
    return np.flatnonzero((kept >= function.columns.start) & (kept < function.columns.stop))


def _root(matrix: Array) -> Array:
    """Return R with R'R = ``matrix``."""
    values, vectors = np.linalg.eigh(matrix)
    return np.asarray((vectors * np.sqrt(np.maximum(values, 0))).T)


def _wald_test(
    fit: Fit, penalised: Penalised, own: Array, rank: float, df: float
) -> tuple[float, float, float]:
    """Return the rank, statistic and p-value of a smooth that has unpenalised functions."""
    block = np.ix_(own, own)
    root = _root(penalised.information[block])
    variances, axes = np.linalg.eigh(root @ fit.covariance.matrix[block] @ root.T)
    is_known = variances > _ZERO_EIGENVALUE * variances[-1]
    z = ((root @ fit.working.coef[own] @ axes)[is_known] / np.sqrt(variances[is_known]))[::-1]
    rank = float(np.clip(rank, 1, len(z)))
    whole, part = int(rank), rank % 1
    statistic, weights, cross = float(z[:whole] @ z[:whole]), np.ones(whole), 0.0
    if part:
        # The last two directions share a block whose sign is arbitrary, so both signs are tried.
        statistic += part * z[whole] ** 2
        cross = np.sqrt(2 * part * (1 - part)) * z[whole - 1] * z[whole]
        spread = np.sqrt(1 - part**2)
        weights = np.append(weights[1:], [(1 + part + spread) / 2, (1 + part - spread) / 2])
    tails = [weighted_chi2_tail(statistic + shift, weights, df) for shift in {cross, -cross}]
    return rank, statistic, float(np.mean(tails))


def _variance_test(
    fit: Fit, penalised: Penalised, own: Array, random: list[SmoothFunction], df: float
) -> tuple[float, float, float]:
    """Return the rank, statistic and p-value of a smooth that can shrink to zero.

    The other ``random`` effects count as noise.
    """
    information, penalty, bread = penalised.information, penalised.penalty, fit.working.bread
    # The covariance over repeated samples lacks the part that allows for the bias of smoothing.
    bias = fit.scale * bread[own] @ penalty @ bread[own].T
    sampling = fit.covariance.matrix[np.ix_(own, own)] - bias
    noise = np.array([i for function in random for i in _working_columns(fit, function)], dtype=int)
    added = information[:, noise] / penalty.diagonal()[noise] @ information[noise]
    sampling += fit.scale * bread[own] @ added @ bread[own].T
    rest = np.delete(np.arange(len(bread)), noise)
    places = np.searchsorted(rest, own)
    total = (information + added + penalty)[np.ix_(rest, rest)]
    units = np.sqrt(total.diagonal())
    inverse = np.linalg.inv(total / units / units[:, None])[np.ix_(places, places)]
    root = _root(np.linalg.inv(inverse)) * units[places]
    statistic = float(np.sum((root @ fit.working.coef[own]) ** 2) / fit.scale)
    weights = np.linalg.eigvalsh(root @ sampling @ root.T / fit.scale)
    weights = weights[weights > max(1e-9 * weights[-1], 0)]
    return float(len(weights)), statistic, weighted_chi2_tail(statistic, weights, df)


def weighted_chi2_tail(x: float, weights: Array, df: float) -> float:
    """Return P(Σ aⱼZⱼ² > x χ²/df), for standard normal Z and an independent χ² on ``df``.

    With K the cumulant generating function of the difference, that is ∫ exp K(t) / t dt / 2πi along
    any contour that passes between 0 and K's first pole. A hyperbola through the saddlepoint has
    little cancellation, so far tails keep their digits.
    """
    from scipy.optimize import brentq  # slow to import

    if not (len(weights) and x > 0):
        return 1.0
    x, weights = x / weights.max(), weights / weights.max()

    def slope(t: float) -> float:
        return float((weights / (1 - 2 * weights * t)).sum() - x / (1 + 2 * x * t / df) - 1 / t)

    saddle = brentq(slope, 1e-12, 0.5 - 1e-15, xtol=1e-15, rtol=1e-8)
    width = (2 * ((weights / (1 - 2 * weights * saddle)) ** 2).sum() + saddle**-2) ** -0.5
    best, least_error = np.nan, np.inf
    for bend in _BENDS:
        t = saddle + width * (1j * np.sinh(_CONTOUR) + bend * (np.cosh(_CONTOUR) - 1))
        speed = width * (1j * np.cosh(_CONTOUR) + bend * np.sinh(_CONTOUR))
        cumulant = -np.log(1 - 2 * np.outer(t, weights)).sum(axis=1) / 2
        cumulant -= x * t if np.isinf(df) else df / 2 * np.log(1 + 2 * x * t / df)
        with np.errstate(over="ignore", invalid="ignore"):
            terms = (np.exp(cumulant) / t * speed).imag * _CONTOUR[1] / np.pi
            terms[0] /= 2
            # The trapezoid rule with every second point shows how far the sum can be trusted.
            tail, error = terms.sum(), abs(terms.sum() - 2 * terms[::2].sum())
        if error < least_error:
            best, least_error = tail, error
        if error <= _TAIL_TOLERANCE * tail:
            break
    return float(np.clip(best, 0, 1))


def basis_size_remarks(fit: Fit) -> tuple[list[str], list[str]]:
    """Return the notes and the warnings that name each smooth whose k looks too small."""
    functions = [f for f in smooth_functions(fit.schema, fit.design.layout) if f.term.variables]
    table = fit.design.table
    if not (functions and isinstance(table, InMemory)) or fit.is_perfect:
        return [], []
    stride = math.ceil(table.rows.size / _MOST_ROWS)
    some = table.rows.select(np.arange(0, table.rows.size, stride))
    sample = fit.design.with_rows(some.gathered())
    residuals = fit.require(Residuals, "residuals").kinds["pearson"](replace(fit, design=sample))
    rows, edf = sample.held(""), np.asarray(fit.estimate.effective_df)
    patterned, full = [], []
    for function in functions:
        term = function.term
        values = residuals if term.by is None else residuals * _product(rows, term.by)
        inside = np.ones(rows.size, dtype=bool)
        if term.factors:
            levels = len(fit.schema.levels[fit.schema.inputs.factors[term.factors[0]]])
            inside = rows.codes[term.factors[0]] == function.level + levels - len(term.labels)
        variables = [_product(rows, monomial)[inside] for monomial in term.variables]
        if _pattern_z_score(values[inside], variables, len(function.columns)) > _PATTERN:
            patterned.append(function.label)
        elif term.penalties and edf[function.columns].sum() > _NEARLY_FULL * len(function.columns):
            full.append(function.label)
    advice = "Refit with twice the k, and see whether the curve changes."
    note = f"k may be too small for {listing(full, quote=False)}: the edf is near its limit."
    warning = (
        f"k looks too small for {listing(patterned, quote=False)}: the residuals still follow a "
        f"pattern. {advice} If it does not, the rows may be dependent."
    )
    return [f"{note} {advice}"] if full else [], [warning] if patterned else []


def _product(rows: Rows, monomial: Monomial) -> Array:
    return np.asarray(
        np.prod([rows.atoms[atom].astype(float) ** k for atom, k in monomial], axis=0)
    )


def _pattern_z_score(residuals: Array, variables: list[Array], columns: int) -> float:
    """Return the z-score of the sum of products of residuals that share a small cell."""
    if len(residuals) < 2:
        return 0.0
    cuts = int(np.ceil((_CELLS_PER_COLUMN * columns) ** (1 / len(variables))))
    cells = np.zeros(len(residuals), dtype=int)
    for x in variables:
        cells = cells * cuts + np.searchsorted(np.sort(x)[len(x) * np.arange(1, cuts) // cuts], x)
    sums, squares, fourths = (np.bincount(cells, residuals**power) for power in (1, 2, 4))
    variance = 2 * (squares**2 - fourths).sum()
    return float((sums**2 - squares).sum() / np.sqrt(variance)) if variance > 0 else 0.0


def with_smooth_tests(fit: Fit, table: pd.DataFrame) -> pd.DataFrame:
    """Return a table of Wald tests, with each smooth's own test in place of its columns'."""
    own = smooths(fit)
    is_f, df = "F" in table, own["ref_df"]
    chi2 = own["F"] * df if "F" in own else own["chi2"]
    columns = [df, chi2 / df if is_f else chi2, own["p_value"]]
    if is_f:
        columns.append(np.full(len(own), fit.covariance.df))
    is_smooth = [isinstance(fit.schema.variables.get(label), Smooth) for label in table.index]
    rows = pd.DataFrame(np.column_stack(columns), own.index, table.columns)
    return rows if all(is_smooth) else pd.concat([table[~np.array(is_smooth)], rows])
