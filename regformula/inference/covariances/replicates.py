"""The covariance from a survey's replicate weights.

The model is fitted again under each set of weights, and the covariance is

    Σ a_r (θ_r - θ̄)(θ_r - θ̄)',

where the factors a_r follow from how the replicates were made, and θ̄ is their mean or the full
sample's estimate (Wolter 2007, "Introduction to Variance Estimation").

Without fitting again, θ_r - θ is about B Σ (w_ri / w_i - 1) u_i, for the bread B and the weighted
scores u_i (Rao and Tausi 2004, "Estimating function jackknife variance estimators under stratified
multistage sampling"). That stands in where a replicate has no estimate. Leaving such a replicate
out would understate the variance, since it is among those that differ most.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import linalg

from regformula.core.fit import Covariance, Fit
from regformula.data.source import Chunk
from regformula.data.values import Array, quotient
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.design.inputs import Tally
from regformula.design.request import SurveyMethod
from regformula.design.rows import InMemory, Rows, Streamed
from regformula.errors import DataError, Error, count
from regformula.inference.covariances.bootstrap import refitted
from regformula.inference.covariances.sandwich import Scored
from regformula.numerics.linear_algebra import is_positive_definite

# Eigenvalues of cross-products below this share of the largest are rounding error, as in R.
_RANK_TOLERANCE = 1e-10
# The mean ratio of replicate weights to full weights must lie between 1 / this and this.
_MOST_RATIO = 2.0
# A replicate leaves out a row that has less than this share of its weight. Fay's keep up to half.
_LEFT_OUT = 0.6
# A direction rests on one unit if Σ a_r (1 - w_r / w)², over the replicates that leave out all its
# rows, is above this. With one unit the sum is 0.5 or more in a jackknife or BRR, and 0.37 in a
# bootstrap. With two units it is less.
_ONE_UNIT = 0.3
_FEW_UNITS = "too few sampling units bear on it, or there are more restrictions than replicates"


def replicated(fit: Fit, method: SurveyMethod, refit: bool) -> tuple[Covariance, float]:
    """Return the covariance, and the design's degrees of freedom: the replicates' rank less 1."""
    factors = np.array(method.factors)
    changes, rank = _linear_changes(fit)
    # A quantile is no smooth function of the weights, and a jackknife of it is inconsistent.
    refit &= not (fit.covariance.bread_degrees or fit.working.is_separated or fit.is_perfect)
    failed = 0
    for replicate in range(len(factors) if refit else 0):
        try:
            coef, _ = refitted(fit, _replicate_design(fit.design, replicate))
            changes[replicate] = coef - fit.working.coef
        except (Error, np.linalg.LinAlgError):
            failed += 1
    if not method.mse:
        changes -= changes[factors > 0].mean(axis=0)
    words = f"from {len(factors):,} {method.name} replicate weights".replace("  ", " ")
    covariance = replace(
        fit.covariance, description=words if refit else f"{words}, linearised", reason=_FEW_UNITS
    )
    if not fit.is_perfect:
        covariance = replace(covariance, matrix=(changes.T * factors) @ changes)
    warnings = []
    if failed:
        warnings.append(
            f"{count(failed, 'replicate')} had no estimate, as with a rare level or negative "
            "weights, so a linear approximation stands in."
        )
    if (unknown := _resting_on_one_unit(fit, factors)) is not None:
        warnings.append(
            "What rests on one sampling unit, as a rare level may, has no standard error (NaN)."
        )
    covariance = replace(covariance, unknown=unknown, warnings=tuple(warnings))
    return covariance, rank - 1


def ratios(rows: Rows) -> Array:
    """Return each replicate's weights over the full sample's, with a row for each replicate."""
    return np.asarray(np.array(rows.replicates) / rows.sampling_weights)


def _linear_changes(fit: Fit) -> tuple[Array, int]:
    """Return the approximate θ_r - θ in rows, and the rank of the replicate weights."""
    scored = Scored(fit)

    def sums(block: Block) -> tuple[Array, Array, float, int]:
        stack, scores = scored.of(block)
        weights, relative = np.array(block.rows.replicates), ratios(block.rows)
        totals = (relative - 1) @ stack.dense(scores).T
        return totals, weights @ weights.T, relative.sum(), relative.size

    totals, products, ratio, entries = scored.design.reduce(sums, wide=True, most=2**12)
    if not 1 / _MOST_RATIO < ratio / entries < _MOST_RATIO:
        raise DataError(
            f"The replicate weights are on average {ratio / entries:.3g} times the full sample's, "
            "so they are not replicates of those. If they multiply the weights, give "
            "Survey(combined=False)."
        )
    values = np.linalg.eigvalsh(products)
    return totals @ scored.bread.T, int((values > _RANK_TOLERANCE * values[-1]).sum())


def _replicate_design(design: Design, replicate: int) -> Design:
    """Return the design with one replicate's weights."""
    table = design.table
    if isinstance(table, Streamed):
        evaluate = partial(_reweighted_chunk, table.evaluate, replicate)
        return replace(design, table=Streamed(table.source, table.columns, evaluate))
    return design.with_rows(_reweighted(design.held("Replication"), replicate))


def _reweighted_chunk(
    evaluate: Callable[[Chunk], tuple[Rows, Tally]], replicate: int, chunk: Chunk
) -> tuple[Rows, Tally]:
    rows = evaluate(chunk)[0]
    rows = _reweighted(rows.gathered(), replicate)
    return rows, InMemory.of(rows).tally


def _reweighted(rows: Rows, replicate: int) -> Rows:
    """Return the rows that have a weight in a replicate, with that weight."""
    sampling = rows.replicates[replicate]
    if (sampling < 0).any():
        raise DataError("A model cannot be fitted to negative weights.")
    weights = times(rows.weights, sampling / rows.sampling_weights)
    rows = replace(rows, weights=weights, sampling_weights=sampling, replicates=())
    return rows if sampling.all() else rows.select(np.flatnonzero(sampling))


def _resting_on_one_unit(fit: Fit, factors: Array) -> Array | None:
    """Return the directions of the coefficients that only one sampling unit bears on, if any.

    The units are unknown. But a replicate that leaves out such a unit has no information in that
    direction, so the directions are found from the cross-products of the rows that each replicate
    leaves out.
    """
    basis, gram = fit.working.main.basis, fit.design.gram()
    if not len(gram) or not is_positive_definite(gram):
        return None

    def sums(block: Block) -> tuple[Array, Array, Array]:
        relative = ratios(block.rows)
        is_out = relative < _LEFT_OUT
        products = [block.moments(block.weights * out).matrix(basis.slots) for out in is_out]
        squared_drops = ((1 - relative) ** 2 * is_out).sum(axis=1)
        return np.array(products)[:, :-1, :-1], squared_drops, is_out.sum(axis=1)

    left_out, squared_drops, rows = fit.design.reduce(sums)
    root, lacking = np.linalg.cholesky(gram), np.zeros_like(gram)
    for products, weight in zip(
        left_out, factors * quotient(squared_drops, rows, 0.0), strict=True
    ):
        shares, axes = linalg.eigh(products, gram)
        lost = root.T @ axes[:, shares > 1 - _RANK_TOLERANCE]
        lacking += weight * lost @ lost.T
    totals, axes = np.linalg.eigh(lacking)
    own = np.linalg.solve(root.T, axes[:, totals > _ONE_UNIT])
    if not own.size:
        return None
    directions = linalg.block_diag(
        *(own if b is basis else np.empty((len(b.kept), 0)) for b in fit.working.bases)
    )
    lengths = np.sqrt((directions * np.linalg.solve(fit.working.bread, directions)).sum(axis=0))
    return np.asarray(directions / lengths)
