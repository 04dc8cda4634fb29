"""The wild cluster bootstrap of a test in least squares, with the null imposed.

Each draw multiplies every cluster's restricted residuals by a random v_g, adds them to the
restricted fit, and repeats the clustered test (Cameron, Gelbach and Miller 2008). None of that
needs the rows again (Roodman, MacKinnon, Nielsen and Webb 2019, "Fast and wild").

In orthonormal columns Q, let the restrictions have orthonormal rows R and be missed by δ. Then the
restricted residuals are e + Q R'δ, and cluster g's sum of their scores is

    s_g = u_g + T_g'δ,        T_g = R Q_g'Q_g.

A draw moves the coefficients by b = Σ v_g s_g, so it misses the restrictions by R b, and its
clusters' scores along them are v_g R s_g - T_g b.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.design.block import Block, summing, times
from regformula.errors import Error, choose, count
from regformula.inference.covariances.bootstrap import check_reps
from regformula.inference.covariances.cluster_shares import crossing_columns
from regformula.inference.covariances.sandwich import Scored, one_way
from regformula.inference.hypotheses.anova import has_sums_of_squares
from regformula.inference.hypotheses.wald import restrictions
from regformula.inference.residuals import instruments
from regformula.numerics.linear_algebra import orthonormal

_NEED = "The wild bootstrap"
_WEIGHTS = {
    "rademacher": np.array([-1.0, 1.0]),
    "webb": np.concatenate([-np.sqrt([1.5, 1, 0.5]), np.sqrt([0.5, 1, 1.5])]),
}
# Equal weights give the sample's own statistic, and must count as ties despite rounding.
_TIE = 1e-9
# How many numbers the draws of one batch hold.
_BATCH = 2**17


@dataclass(frozen=True)
class WildTest:
    """A test whose p-value comes from the wild cluster bootstrap.

    Attributes
    ----------
    statistic : float
        The fit's own t for one restriction, or its F for several.
    pvalue : float
        The share of draws that are at least as extreme, two-sided.
    reps : int
        The number of draws.
    is_enumerated : bool
        Whether they are all possible ones, so that the seed does not matter.
    """

    statistic: float
    pvalue: float
    reps: int
    is_enumerated: bool
    clusters: int
    weights: str
    restrictions: Sequence[str]

    def __repr__(self) -> str:
        name = "t" if len(self.restrictions) == 1 else "F"
        draws = f"{'all ' if self.is_enumerated else ''}{count(self.reps, 'draw')}"
        return (
            f"<Wild cluster bootstrap of {', '.join(self.restrictions)}: "
            f"{name}={self.statistic:.4g}, p={self.pvalue:.4g} ({count(self.clusters, 'cluster')}, "
            f"{draws} of {self.weights.title()} weights)>"
        )


def wild_test(fit: Fit, hypothesis: object, reps: int, seed: int, weights: str) -> WildTest:
    """Test linear restrictions jointly, by the clusters that the fit was given."""
    check_reps(reps)
    choose("value for weights=", weights, _WEIGHTS)
    if not has_sums_of_squares(fit) or instruments(fit) is not None:
        raise Error(
            f"{_NEED} is for least squares, not {fit.name}. Use "
            'fit(cov_type="bootstrap") or, in a GLM, fit(cov_type="CR2", cluster=...).'
        )
    if fit.schema.inputs.survey:
        raise Error(f"{_NEED} would ignore the survey's design. Use wald_test().")
    codes, clusters = one_way(fit, _NEED)
    found, rows, targets = restrictions(fit, hypothesis)
    if not found.is_linear:
        raise Error(f"{_NEED} imposes the null, so it takes only linear restrictions.")
    # The draws take the place of degrees of freedom, but cannot help with one treated cluster.
    shares = tuple(replace(way, sets_df=False) for way in fit.covariance.shares)
    plain = replace(fit, covariance=replace(fit.covariance, shares=shares))
    test, values = plain.wald(rows, targets), _WEIGHTS[weights]
    statistic = test.chi2 / test.rank
    if len(rows) == 1:
        statistic = np.copysign(np.sqrt(statistic), rows[0] @ fit.working.coef - targets[0])
    is_enumerated = clusters * np.log(len(values)) < np.log(reps + 0.5)
    reps = len(values) ** clusters if is_enumerated else reps

    fit.explain([test])
    pvalue = np.nan
    if np.isfinite(statistic):
        sums = _RestrictedScores.of(fit, codes, clusters, rows, targets)
        observed = sums.statistics(np.ones((1, clusters)))[0]
        step = max(_BATCH // (clusters * test.rank), 1)
        extreme = 0
        for draws in _draws(len(values), clusters, reps, None if is_enumerated else seed, step):
            extreme += int((sums.statistics(values[draws]) >= observed * (1 - _TIE)).sum())
        # The sample itself is one of all possible draws, and joins those that are random.
        pvalue = extreme / reps if is_enumerated else (extreme + 1) / (reps + 1)
    return WildTest(float(statistic), pvalue, reps, is_enumerated, clusters, weights, found.labels)


def _draws(choices: int, clusters: int, reps: int, seed: int | None, step: int) -> Iterator[Array]:
    """Yield batches of draws, as each cluster's choice of weight. With no seed, yield every one."""
    random = np.random.default_rng(seed)
    for start in range(0, reps, step):
        numbers = np.arange(start, min(start + step, reps))
        if seed is None:
            yield np.column_stack(np.unravel_index(numbers, (choices,) * clusters))
        else:
            yield random.integers(choices, size=(len(numbers), clusters), dtype=np.uint8)


@dataclass(frozen=True, eq=False)
class _RestrictedScores:
    """All that the draws need: R, the s_g in rows, and the T_g by restriction and cluster."""

    directions: Array
    scores: Array
    responses: Array

    @classmethod
    def of(
        cls, fit: Fit, codes: Array, clusters: int, rows: Array, targets: Array
    ) -> _RestrictedScores:
        scored, root, held = Scored(fit), fit.working.triangle, fit.design.held(_NEED)
        directions, gaps = orthonormal(rows @ root, rows @ fit.working.coef - targets)
        crossing = crossing_columns(fit, codes, held.weights, _NEED)
        levels = int(held.clusters[0].max()) + 1

        def lines(block: Block) -> list[Array]:
            """Return the weighted residuals, and the weighted columns of Q R'."""
            tested = times(block.rows.weights, block.dot(root @ directions.T))
            return [scored.of(block)[1][0], *tested]

        def of_block(block: Block) -> Array:
            owners = block.rows.clusters[0]
            return np.array([block.sums_by(owners, levels, line)[:, :-1] for line in lines(block)])

        used = np.flatnonzero(np.bincount(held.clusters[0])) if levels > clusters else slice(None)
        sums = fit.design.reduce(of_block)[:, used] @ root
        if crossing.shape[1]:
            whole = fit.design.collect(lambda block: np.array(lines(block)))
            further = [summing(codes, clusters, line) @ crossing for line in whole]
            sums = np.concatenate([sums, further], axis=2)
        directions = np.pad(directions, ((0, 0), (0, crossing.shape[1])))
        return cls(directions, sums[0] + np.tensordot(gaps, sums[1:], 1), sums[1:])

    def statistics(self, draws: Array) -> Array:
        """Return the Wald statistic for each row of weights, without its constant factor."""
        moves = draws @ self.scores
        misses = moves @ self.directions.T
        scores = draws[:, None] * (self.directions @ self.scores.T)
        scores -= np.tensordot(moves, self.responses, (1, 2))
        if len(self.directions) == 1:
            return np.asarray(misses[:, 0] ** 2 / np.einsum("bsg,bsg->b", scores, scores))
        solved = np.linalg.solve(scores @ scores.mT, misses[..., None])[..., 0]
        return np.asarray((misses * solved).sum(axis=1))
