"""The wild cluster bootstrap of a test in least squares, with the null imposed.

Each draw multiplies every cluster's restricted residuals by a random v_g, adds them to the
restricted fit, and repeats the clustered test (Cameron, Gelbach and Miller 2008). None of that
needs the rows again (Roodman, MacKinnon, Nielsen and Webb 2019, "Fast and wild").

In orthonormal columns Q, let the restrictions have orthonormal rows R and be missed by δ. Then the
restricted residuals are e + Q R'δ, and cluster g's sum of their scores is

    s_g = u_g + T_g'δ,        T_g = R Q_g'Q_g.

A draw moves the coefficients by b = Σ v_g s_g, so it misses the restrictions by R b, and its
clusters' scores along them are v_g R s_g - T_g b. Both are linear in δ, so one pass over the draws
gives the test of every value, and the values that are not rejected are an interval.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise

import numpy as np

from regformula.caching import cached
from regformula.core.fit import Fit
from regformula.core.quantities import check_alpha
from regformula.data.values import Array
from regformula.design.block import Block, summing, times
from regformula.errors import Error, choose, count
from regformula.inference.covariances.bootstrap import check_reps
from regformula.inference.covariances.crossing import crossing_columns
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
# An interval's ends are looked for at so many standard errors from the estimate.
_SEARCHED = 1.25 ** np.arange(-3, 40)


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
    _inversion: _Inversion | None = field(default=None, compare=False)

    def conf_int(self, alpha: float = 0.05) -> tuple[float, float]:
        """Return the interval of the values that this test, with the same draws, does not reject.

        An end is infinite if there are too few clusters to reject any value.
        """
        check_alpha(alpha)
        if len(self.restrictions) > 1:
            raise Error("An interval is of one quantity. Call wild_test() for each restriction.")
        return self._inversion.interval(alpha) if self._inversion else (np.nan, np.nan)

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
            f"{_NEED} is for least squares, not {fit.name}. Use wald_test(), which allows for "
            'few clusters, or in a GLM fit(cov_type="CR2", cluster=...).'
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
    pvalue, by_null = np.nan, None
    if np.isfinite(statistic):
        sums = _RestrictedScores.of(fit, codes, clusters, rows, targets)
        step = max(_BATCH // (clusters * test.rank), 1)
        draws = _Draws(values, clusters, reps, None if is_enumerated else seed, step)
        observed = sums.statistics(np.ones((1, clusters)))[0]
        pvalue = draws.pvalue(np.concatenate([sums.statistics(v) for v in draws]), observed)
        if len(rows) == 1:
            per_unit = float(orthonormal(rows @ fit.working.triangle, np.ones(1))[1][0])
            by_null = _Inversion(sums, draws, float(found.effects[0]), per_unit)
    return WildTest(
        float(statistic), pvalue, reps, is_enumerated, clusters, weights, found.labels, by_null
    )


@dataclass(frozen=True, eq=False)
class _Draws:
    """The clusters' weights, in batches of ``step`` draws. With no seed, every possible draw."""

    values: Array
    clusters: int
    reps: int
    seed: int | None
    step: int

    def __iter__(self) -> Iterator[Array]:
        random, choices = np.random.default_rng(self.seed), len(self.values)
        for start in range(0, self.reps, self.step):
            numbers = np.arange(start, min(start + self.step, self.reps))
            if self.seed is None:
                chosen = np.column_stack(np.unravel_index(numbers, (choices,) * self.clusters))
            else:
                chosen = random.integers(
                    choices, size=(len(numbers), self.clusters), dtype=np.uint8
                )
            yield self.values[chosen]

    def pvalue(self, statistics: Array, observed: float) -> float:
        """Return the share of the draws' statistics that reach the sample's."""
        extreme = int(np.count_nonzero(statistics >= observed * (1 - _TIE)))
        # The sample itself is one of all possible draws, and joins those that are random.
        return extreme / self.reps if self.seed is None else (extreme + 1) / (self.reps + 1)


@dataclass(frozen=True, eq=False)
class _RestrictedScores:
    """All that the draws need: R, the u_g in rows, the T_g by restriction and cluster, and δ."""

    directions: Array
    scores: Array
    responses: Array
    gaps: Array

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
        return cls(directions, sums[0], sums[1:], gaps)

    def moved(self, draws: Array, scores: Array) -> tuple[Array, Array]:
        """Return each draw's R b, and its clusters' scores along R, given the s_g."""
        moves = draws @ scores
        along = draws[:, None] * (self.directions @ scores.T)
        return moves @ self.directions.T, along - np.tensordot(moves, self.responses, (1, 2))

    def statistics(self, draws: Array) -> Array:
        """Return the Wald statistic for each row of weights, without its constant factor."""
        misses, scores = self.moved(draws, self._restricted)
        if len(self.directions) == 1:
            return np.asarray(misses[:, 0] ** 2 / np.einsum("bsg,bsg->b", scores, scores))
        solved = np.linalg.solve(scores @ scores.mT, misses[..., None])[..., 0]
        return np.asarray((misses * solved).sum(axis=1))

    @cached
    def _restricted(self) -> Array:
        return np.asarray(self.scores + np.tensordot(self.gaps, self.responses, 1))


@dataclass(frozen=True, eq=False)
class _Inversion:
    """The test of one quantity against any value. ``per_unit`` is the δ of a miss by 1."""

    sums: _RestrictedScores
    draws: _Draws
    estimate: float
    per_unit: float

    def interval(self, alpha: float) -> tuple[float, float]:
        """Return the nearest values on each side whose p-value is at most ``alpha``."""
        from scipy import optimize

        sample = np.ones((1, self.draws.clusters))
        terms = np.hstack([self._terms(draws) for draws in chain([sample], self.draws)])

        def excess(miss: float) -> float:
            a, b, c, d, e = terms
            statistics = (a + b * miss) ** 2 / (c + 2 * d * miss + e * miss**2)
            return 1.0 if self.draws.pvalue(statistics[1:], statistics[0]) > alpha else -1.0

        def end(error: float) -> float:
            misses = error * np.append(0, _SEARCHED)
            for inside, outside in pairwise(misses):
                if excess(outside) < 0:
                    return float(optimize.bisect(excess, inside, outside, xtol=_TIE * abs(error)))
            return float(error * np.inf)

        error = float(np.sqrt(terms[2, 0]) / abs(self.per_unit))
        return self.estimate - end(error), self.estimate - end(-error)

    def _terms(self, draws: Array) -> Array:
        """Return a to e, where a miss by m gives the statistic (a + bm)² / (c + 2dm + em²)."""
        sums = self.sums
        a, fixed = sums.moved(draws, sums.scores)
        b, varying = sums.moved(draws, self.per_unit * sums.responses[0])
        products = (fixed * fixed, fixed * varying, varying * varying)
        return np.array([a[:, 0], b[:, 0], *(each.sum(axis=(1, 2)) for each in products)])
