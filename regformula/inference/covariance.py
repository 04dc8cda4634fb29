"""Covariances: classical, heteroskedasticity-robust, clustered and Newey-West."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from regformula.data.values import Array
from regformula.design.block import Block, summing
from regformula.errors import DataError, Error, choose, count, listing
from regformula.estimators.solution import Solution
from regformula.inference.bootstrap import bootstrap
from regformula.inference.fit import Fit

# Each type, with the keys that it takes in cov_kwds.
_KEYWORDS = {
    **dict.fromkeys(["nonrobust", "HC0", "HC1", "HC2", "HC3"], ()),
    "cluster": ("use_correction", "df_correction"),
    "HAC": ("maxlags", "use_correction", "kernel"),
    "bootstrap": ("reps", "seed", "progress"),
}
_SPELLINGS = {name.lower(): name for name in _KEYWORDS}


def choose_type(cov_type: str | None, keywords: dict[str, Any], is_clustered: bool) -> str:
    """Return the covariance type that the arguments of ``fit`` ask for, or raise."""
    name = _SPELLINGS.get(
        str(cov_type).lower(), cov_type or ("cluster" if is_clustered else "nonrobust")
    )
    choose("cov_type", name, _KEYWORDS)
    if unknown := set(keywords) - set(_KEYWORDS[name]):
        known = listing(_KEYWORDS[name]) or "none"
        raise TypeError(f"cov_kwds has {listing(unknown)}, but cov_type={name!r} takes {known}.")
    if name == "cluster" and not is_clustered:
        raise Error('Clustered errors need the clusters, as in fit(cluster="firm").')
    if is_clustered and name not in ("cluster", "bootstrap"):
        raise Error(f"cov_type={name!r} does not use clusters. Leave out one of the two.")
    return name


def with_covariance(
    solution: Solution, cov_type: str = "nonrobust", use_t: bool | None = None, **keywords: Any
) -> Fit:
    """Return the fit under one type of covariance."""
    options = {"cov_type": cov_type, "use_t": use_t, **keywords}
    use_t = solution.use_t and cov_type != "HAC" if use_t is None else use_t
    fit = Fit(
        solution, solution.scale * solution.bread, solution.df_resid, use_t, cov_type, "", options
    )
    if cov_type == "nonrobust":
        return fit
    if cov_type == "bootstrap":
        return bootstrap(fit, _cluster_counts(solution), **keywords)
    if solution.family is None:
        return replace(fit, description=f"of type {cov_type}")
    if getattr(solution.estimator, "firth", False):
        raise Error(
            'Sandwich errors are not defined for Firth\'s method. Use cov_type="bootstrap".'
        )
    sandwiches: dict[str, Callable[..., Fit]] = {"cluster": _clustered, "HAC": _newey_west}
    robust = sandwiches.get(cov_type, _heteroskedastic)(fit, **keywords)
    # With no residual variation the scores are rounding error, and the classical answer stands.
    return replace(robust, cov=fit.cov, unknown=None, flaws=()) if solution.is_perfect else robust


def _sandwich(solution: Solution, meat: Array) -> Array:
    return np.asarray(solution.bread @ meat @ solution.bread)


def _small_sample(solution: Solution, numerator: float, regained: int = 0) -> float:
    return numerator / (solution.df_resid + regained) if solution.df_resid > 0 else np.nan


def _heteroskedastic(fit: Fit) -> Fit:
    solution, power = fit.solution, {"HC2": 1, "HC3": 2}.get(fit.cov_type, 0)
    if power and solution.absorbed:
        raise Error(f"{fit.cov_type} is not available with absorbed factors. Use HC1 or clusters.")
    at, leverage = solution.at, solution.leverage

    def sums(block: Block) -> tuple[Any, list[Array]]:
        fitted, frequencies, pinned = at(block), block.rows.frequencies, []
        weights = fitted.score**2 if frequencies is None else fitted.score**2 / frequencies
        if power:
            room = 1 - leverage(block, fitted)
            if (is_pinned := room < 1e-10).any():
                pinned, room[is_pinned] = [block.dense()[:, is_pinned]], np.inf
            weights /= room**power
        return block.moments(weights), pinned

    design = solution.design
    moments, pinned = design.reduce(sums, wide=bool(power))
    meat = moments.matrix(design.basis.slots)[:-1, :-1]
    factor = _small_sample(solution, design.nobs) if fit.cov_type == "HC1" else 1
    fit = replace(
        fit,
        cov=factor * _sandwich(solution, meat),
        description=f"robust to heteroskedasticity ({fit.cov_type})",
    )
    if not pinned:
        return fit
    rows = np.hstack(pinned)
    unknown = solution.bread @ rows
    flaw = (
        f"{fit.cov_type} is undefined (NaN) for what depends on {count(rows.shape[1], 'row')} with "
        "leverage 1, such as the only row of a level."
    )
    return replace(fit, unknown=unknown / np.sqrt((unknown * rows).sum(axis=0)), flaws=(flaw,))


@dataclass(frozen=True, eq=False)
class _ClusterSums:
    """The scores summed by cluster. Parts are added up only once they outweigh the total."""

    keys: list[Array]
    sums: list[Array]

    def __add__(self, other: _ClusterSums) -> _ClusterSums:
        both = _ClusterSums(self.keys + other.keys, self.sums + other.sums)
        return both.compact() if sum(map(len, both.keys)) > 3 * len(both.keys[0]) else both

    def compact(self) -> _ClusterSums:
        codes, keys = pd.factorize(np.concatenate(self.keys))
        return _ClusterSums([keys], [summing(codes, len(keys), None) @ np.vstack(self.sums)])


def _cluster_counts(solution: Solution) -> list[int]:
    schema = solution.design.schema
    return [len(schema.levels[item]) for item in schema.inputs.clusters]


def _clustered(fit: Fit, use_correction: bool = True, df_correction: bool = True) -> Fit:
    solution, design = fit.solution, fit.solution.design
    labels = [item.label for item in design.schema.inputs.clusters]
    sizes, at = _cluster_counts(solution), solution.at

    def sums(block: Block) -> tuple[_ClusterSums, ...]:
        score, ways, parts = at(block).score, list(block.rows.clusters), []
        if len(ways) == 2:
            ways.append(ways[0].astype(np.int64) * sizes[1] + ways[1])
        for codes, size in zip(ways, [*sizes, np.inf], strict=False):
            if size <= block.size:
                keys = np.flatnonzero(np.bincount(codes, minlength=int(size)))
                parts.append(
                    _ClusterSums([keys], [block.sums_by(codes, int(size), score)[keys, :-1]])
                )
            else:
                codes, keys = pd.factorize(codes)
                parts.append(_ClusterSums([keys], [block.sums_by(codes, len(keys), score)[:, :-1]]))
        return tuple(parts)

    totals = [part.compact().sums[0] for part in design.reduce(sums, wide=len(sizes) == 2)]
    counts = [len(total) for total in totals]
    for label, groups in zip(labels, counts, strict=False):
        if groups < 2:
            raise DataError(
                f"{label} has one cluster in the fitted rows, and at least two are needed."
            )
    meat = np.zeros_like(solution.bread)
    for total, groups, sign in zip(totals, counts, (1, 1, -1), strict=False):
        # statsmodels corrects each way by its own count, and fixest all by the smallest.
        groups = min(counts) if solution.absorbed else groups
        meat += sign * (groups / (groups - 1) if use_correction else 1) * (total.T @ total)
    if use_correction:
        nested = solution.absorbed.nested_rank() if solution.absorbed else 0
        meat *= _small_sample(solution, design.nobs - 1, nested)
    ways = [f"{label} ({count(n, 'cluster')})" for label, n in zip(labels, counts, strict=False)]
    df = min(counts) - 1 if df_correction else fit.df
    fit = replace(
        fit, cov=_sandwich(solution, meat), df=df, description=f"clustered by {' and '.join(ways)}"
    )
    return _repaired(fit) if len(labels) == 2 else fit


def _repaired(fit: Fit) -> Fit:
    """Deal with a two-way covariance, which being a difference can have negative variances."""
    solution = fit.solution
    sizes = np.sqrt(solution.bread.diagonal())
    spectrum = np.linalg.eigvalsh(fit.cov / sizes / sizes[:, None])
    if not solution.absorbed or not (spectrum > 0).any():
        negative = fit.names[fit.raw_cov.diagonal() < 0]
        flaw = f"The two-way variance of {listing(negative)} is negative, so the error is NaN."
        return replace(fit, flaws=(flaw,)) if len(negative) else fit
    if spectrum[0] >= 0:
        return fit
    to_raw = solution.mapping[solution.design.basis.kept]
    values, vectors = np.linalg.eigh(to_raw @ fit.cov @ to_raw.T)
    root = np.linalg.solve(to_raw, vectors * np.sqrt(np.maximum(values, 0)))
    flaw = "The two-way covariance had negative eigenvalues, which are set to zero, as in fixest."
    return replace(fit, cov=root @ root.T, flaws=(flaw,))


def default_lags(rows: int) -> int:
    """Return Newey and West's rule of thumb."""
    return int(4 * (rows / 100) ** (2 / 9))


def _newey_west(
    fit: Fit, maxlags: int | None = None, use_correction: bool = False, kernel: str = "bartlett"
) -> Fit:
    solution, design = fit.solution, fit.solution.design
    choose("kernel", kernel, ["bartlett"])
    rows = design.held("Newey-West's covariance")
    if rows.frequencies is not None:
        raise Error(
            "Newey-West errors need rows in time order, which frequency weights do not have."
        )
    lags = default_lags(rows.size) if maxlags is None else maxlags
    if not 0 <= lags < rows.size or lags % 1:
        raise Error(f"maxlags must be a whole number from 0 to {rows.size - 1:,}, not {maxlags}.")
    at: Callable[[Block], Any] = solution.at
    scores = design.collect(lambda block: block.dense() * at(block).score, wide=True)
    # Bartlett's weights are the overlaps of moving windows, so one product does for all lags.
    width = int(lags) + 1
    windows = np.pad(scores, ((0, 0), (0, width - 1))).cumsum(axis=1)
    windows[:, width:] -= windows[:, :-width]
    factor = _small_sample(solution, design.nobs) if use_correction else 1
    cov = factor * _sandwich(solution, windows @ windows.T / width)
    return replace(fit, cov=cov, description=f"Newey-West (HAC) with {count(lags, 'lag')}")
