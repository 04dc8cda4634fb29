"""How many clusters bear on a quantity, and the degrees of freedom that its test then has.

Let H_g be cluster g's information, in columns for which Σ H_g = I, and t a quantity's gradient in
those columns, of length 1. The cluster's share of the quantity's variance is L_g = t' H_g t, and

    G* = 1 / Σ L_g²

is the effective number of clusters (Carter, Schnepel and Steigerwald 2017, "Asymptotic behavior
of a t-test robust to cluster heterogeneity", here for independent errors). Fitting shrinks the
residuals, so a clustered variance has on average only the share

    r = 1 - Σ |H_g t|²

of the true one. Correlation within clusters gives the large ones still more of the variance, so r
is also found for a correlation of 1/2. A cluster's scores then have some variance V_g, and the same
scores computed from residuals have the variance t' (V_g - 2 H_g V_g + H_g (Σ V) H_g) t.

The estimated variance is about a χ² with r G* degrees of freedom, which is G - k for equal clusters
and k columns that are constant within them. From that and the smaller r follows the level of the
usual test. Where it is near 5%, the usual test stands. Elsewhere the statistic stays, and takes
r G* degrees of freedom, or fewer if the critical value at 5% must also make up for the bias.

A dispersion's scores are squares, whose skewed sums make the estimated variance smallest where the
estimate is too low. Where its usual test fails, it takes half those degrees of freedom, a share
that was found by simulation.

For q restrictions T, with A_g = T H_g T', G* is q (q + 1) / Σ (tr A_g² + (tr A_g)²), and the
critical value is that of Hotelling's T² (Pustejovsky and Tipton 2018). Each stratum of a survey
takes one degree of freedom. That matters in joint tests, so their G* is reduced in proportion.

Both r are quadratic forms in t, and G* ≥ 1 / (1 - r) since L_g ≤ |H_g t|. So a saved fit that may
not keep the H_g can still tell from sums over all clusters that the usual test holds.

`regformula.inference.covariances.cluster_shares` finds the H_g and V_g. In the code, t is a
``direction``, H_g t is ``weighted``, G* is ``g_star``, and 1 - r is the ``shortfall``. A "heavy"
cluster has a large share of some quantity's variance, and the others are "light".
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, special

from regformula.caching import cached
from regformula.data.values import Array
from regformula.errors import needs_rows
from regformula.records import record

# The level at which tests are judged.
_ALPHA = 0.05
# The usual test is replaced if it would reject a larger share of true nulls than this.
_MOST_REJECTED = 0.09
# The same limit for a joint test within strata. It is higher because the predicted level then errs
# high: in NHANES's design it is 9.5% where the true level is 7%.
_MOST_REJECTED_IN_STRATA = 0.1
# With fewer effective clusters than this, the level is harder to predict.
_FEW = 10
# The stricter limit on the rejected share that applies below `_FEW` effective clusters.
_MOST_REJECTED_OF_FEW = 0.06
# With fewer degrees of freedom there is no test. Two treated clusters give about 1, and one 0.03.
_FEWEST_DF = 0.75
# A cluster's variance is hidden by the fit if its residuals keep less than this share of it.
_HIDDEN = 0.1
# A quantity has no standard error if hidden clusters have more than this share of its variance.
_MOST_HIDDEN = 0.1
# Stands in for an r that rounding has made zero or less.
_TINY = 1e-16
# How many numbers are held at once.
_BATCH = 2**20
# The cross-products of a cluster with fewer rows than this could give them away.
_FEWEST_ROWS_TO_SAVE = 10
# The same holds for a cluster with fewer rows for each column than this.
_ROWS_PER_COLUMN_TO_SAVE = 2
# Sums over fewer heavy clusters than this could be solved for each one's cross-products.
_FEWEST_CLUSTERS_TO_SUM = 10
# If 1 - r is below this, hidden clusters cannot have as much as `_MOST_HIDDEN` of the variance.
_SAFE_SHORTFALL = (1 - _HIDDEN) * _MOST_HIDDEN


@record(
    "cluster-shares",
    root="float[working, axes]",
    heavy="float[clusters, axes, axes]",
    correlated="float[kinds, axes, axes]",
    confined="bool[columns]",
    dispersions="bool[columns]",
    known="float[parameters, coefficients]",
    known_df="float[parameters]",
    totals="float[sums, axes, axes]",
    is_valid=lambda shares: (
        shares.light >= 1
        and 0 < shares.left_by_strata <= 1
        and len(shares.correlated) == len(shares.heavy) + 1
        and (shares.known is None) == (shares.known_df is None) == (shares.totals is None)
        and (shares.totals is None or len(shares.totals) == 3)
    ),
)
@dataclass(frozen=True, eq=False)
class ClusterShares:
    """How a fit's information is shared among the clusters of one way of clustering.

    Attributes
    ----------
    root : ndarray
        The matrix that takes a gradient to the columns for which Σ H_g = I.
    heavy : ndarray
        The H_g of the clusters that have a large share in some direction.
    correlated : ndarray
        The V_g of the heavy clusters, and last the V_g that each light cluster is taken to have.
    light : float
        The effective number of the other clusters, which are taken to share the rest equally.
    fewest_rows : int
        The number of rows in the smallest heavy cluster, or in all the light ones if that is less.
    correction : float
        The small-sample factor that the covariance has already.
    usual_df : float
        The degrees of freedom of the usual test: infinite for the normal distribution.
    sets_df : bool
        Whether tests take their degrees of freedom from here, or only learn if they are NaN.
    confined : ndarray, optional
        In a design too wide to keep every heavy cluster: the columns that are zero in all clusters
        but one. A quantity that involves only those has no estimable variance.
    dispersions : ndarray, optional
        The columns that are further parameters with no terms of their own, such as a scale.
    known, known_df : ndarray, optional
        If a saved fit dropped ``heavy``: the parameters' gradients, and their degrees of freedom.
    totals : ndarray, optional
        In such a saved fit, sums over clusters: of H_g², of 2 H_g V_g - H_g (Σ V) H_g, and of V_g.
    left_by_strata : float
        The share of the clusters' degrees of freedom that a survey's strata leave.
    """

    root: Array
    heavy: Array
    correlated: Array
    light: float
    fewest_rows: int
    correction: float = 1.0
    usual_df: float = np.inf
    sets_df: bool = True
    confined: Array | None = None
    dispersions: Array | None = None
    known: Array | None = None
    known_df: Array | None = None
    totals: Array | None = None
    left_by_strata: float = 1.0

    @classmethod
    def equal(cls, clusters: float, correction: float) -> ClusterShares:
        """Return the shares of a given number of equal clusters."""
        root, heavy, correlated = np.empty((0, 0)), np.empty((0, 0, 0)), np.empty((1, 0, 0))
        return cls(root, heavy, correlated, clusters, 0, correction)

    def each(self, gradients: Array) -> Array:
        """Return each quantity's df: inf if the usual test holds, and NaN if none does."""
        if self.known is not None and self.known_df is not None:
            return self._each_if_saved(gradients, self.known, self.known_df)
        df = np.full(len(gradients), np.inf)
        if self._usual_test_always_holds:
            return df
        if len(self.heavy):
            df, valid, directions = self._unit_directions(gradients)
            step = max(_BATCH // ((len(self.heavy) + 1) * directions.shape[1]), 1)
            for start in range(0, len(valid), step):
                batch = slice(start, start + step)
                df[valid[batch]] = self._of_directions(directions[batch])
        else:
            df[:] = self._of_equal_clusters(1)
        if self.dispersions is not None:
            is_dispersion = ~gradients[:, ~self.dispersions].any(axis=1)
            df[is_dispersion & (df > 2 * _FEWEST_DF)] /= 2
        return df

    def _unit_directions(self, gradients: Array) -> tuple[Array, Array, Array]:
        """Return the df that need no H_g, and the positions and unit t of the other gradients."""
        df = np.full(len(gradients), np.inf)
        directions = gradients @ self.root
        lengths = np.sqrt(_dots(directions, directions))
        remains = np.isfinite(lengths) & (lengths > 0)
        if self.confined is not None:
            is_confined = ~gradients[:, ~self.confined].any(axis=1)
            df[remains & is_confined] = np.nan
            remains &= ~is_confined
        return df, np.flatnonzero(remains), directions[remains] / lengths[remains, None]

    def _each_if_saved(self, gradients: Array, known: Array, known_df: Array) -> Array:
        """Return `each` in a saved fit that has no H_g, or refuse."""
        df, valid, directions = self._unit_directions(gradients)
        is_known = np.zeros(len(gradients), dtype=bool)
        for gradient, own_df in zip(known, known_df, strict=True):
            is_same = (gradients == gradient).all(axis=1)
            df[is_same], is_known[is_same] = own_df, True
        self._require_usual_test(directions[~is_known[valid], None])
        return df

    def joint(self, gradients: Array) -> float:
        """Return the denominator df of F for independent restrictions, or inf or NaN as `each`."""
        rank = len(gradients)
        if rank == 1:
            return float(self.each(gradients)[0])
        if self.known is None and not len(self.heavy):
            return self._of_equal_clusters(rank)
        directions = np.linalg.qr((gradients @ self.root).T)[0].T
        if self.known is not None:
            self._require_usual_test(directions[None])
            return np.inf
        weighted = directions @ self._information
        shortfall, axes = np.linalg.eigh(np.tensordot(self._repeats, weighted @ weighted.mT, 1))
        worst_direction = axes[:, -1:].T @ directions
        if np.isnan(self._of_directions(worst_direction)[0]):
            return np.nan
        shares = weighted @ directions.T
        spread = (shares**2).sum(axis=(1, 2)) + np.trace(shares, axis1=1, axis2=2) ** 2
        g_star = rank * (rank + 1) / (self._repeats @ spread)
        r_if_correlated = self._r_if_correlated(axes.T @ directions).mean()
        r = 1 - shortfall.mean()
        return float(self._df(rank, *np.atleast_1d(g_star, r, r_if_correlated))[0])

    def without_rows(self, gradients: Array, reveals_a_row: bool) -> ClusterShares:
        """Return what a saved fit may keep, given the gradients of its parameters.

        ``reveals_a_row`` says that some H_g holds a row, however large its cluster is.
        """
        if self.known is not None:
            return self
        if not len(self.heavy):
            return self.pooled()
        fewest = max(_FEWEST_ROWS_TO_SAVE, _ROWS_PER_COLUMN_TO_SAVE * len(self.root))
        if self.fewest_rows >= fewest and not reveals_a_row:
            return self
        return replace(
            self,
            heavy=self.heavy[:0],
            correlated=np.eye(self.root.shape[1])[None],
            known=gradients,
            known_df=self.each(gradients),
            totals=self._totals_to_save(fewest),
        )

    def _totals_to_save(self, fewest_rows: int) -> Array:
        """Return ``totals``, or only their worst case if they could reveal a row."""
        information, total = self._information, np.tensordot(self._repeats, self.correlated, 1)
        squares = np.tensordot(self._repeats, information @ information, 1)
        missed = information @ (2 * self.correlated - total @ information)
        missed = np.tensordot(self._repeats, missed + missed.mT, 1) / 2
        clusters = len(self.heavy)
        if clusters >= _FEWEST_CLUSTERS_TO_SUM and clusters * self.fewest_rows >= fewest_rows:
            return np.array([squares, missed, total])
        worst = [linalg.eigvalsh(squares)[-1], linalg.eigvalsh(missed, total)[-1], 1.0]
        return np.multiply.outer(worst, np.eye(len(total)))

    def _require_usual_test(self, sets: Array) -> None:
        """Raise unless ``totals`` show that the usual test holds for each set of orthonormal t."""
        assert self.totals is not None
        squares, missed, total = self.totals
        shortfall, axes = np.linalg.eigh(sets @ squares @ sets.mT)
        sets = axes.mT @ sets
        shortfall_if_correlated = _dots(sets @ missed, sets) / _dots(sets @ total, sets)
        r = 1 - np.maximum(shortfall.mean(axis=1), shortfall_if_correlated.mean(axis=1))
        holds = shortfall[:, -1] < _SAFE_SHORTFALL
        if holds.all() and self.sets_df:
            least_g_star = 1 / shortfall.mean(axis=1)
            holds = self._usual_test_holds(sets.shape[1], least_g_star, r)
        if not holds.all():
            raise needs_rows("A test or interval that few clusters may bear on")

    def pooled(self) -> ClusterShares:
        """Return the shares of as many equal clusters as these are worth on average."""
        light = self.light
        if len(self.heavy):
            traces = np.trace(self._information, axis1=1, axis2=2)
            light = max(float((self._repeats @ traces) ** 2 / (self._repeats @ traces**2)), 1.0)
        root, heavy, correlated = np.empty((0, 0)), np.empty((0, 0, 0)), np.empty((1, 0, 0))
        return replace(self, root=root, heavy=heavy, correlated=correlated, light=light)

    @cached
    def _information(self) -> Array:
        """The H_g of the heavy clusters, and last that of each light one."""
        rest = np.eye(self.root.shape[1]) - self.heavy.sum(axis=0)
        return np.concatenate([self.heavy, rest[None] / self.light])

    @cached
    def _repeats(self) -> Array:
        """How many clusters each matrix of `_information` stands for."""
        return np.append(np.ones(len(self.heavy)), self.light)

    @cached
    def _usual_test_always_holds(self) -> bool:
        """Whether the usual test holds for every quantity, given that no L_g exceeds |H_g|."""
        norms = np.sqrt((self.heavy**2).sum(axis=(1, 2)))
        largest = max(norms.max(initial=0), 1 / self.light)
        g_star, r = 1 / largest, (1 - largest) ** 2
        return largest < 1 / _FEW and bool(self._usual_test_holds(1, g_star, r))

    def _of_equal_clusters(self, rank: int) -> float:
        """Return the df of any test of ``rank`` restrictions, if no cluster is heavy."""
        r = np.array([max(1 - 1 / self.light, _TINY)])
        return float(self._df(rank, np.array([self.light]), r, r)[0])

    def _of_directions(self, directions: Array) -> Array:
        """Return the df as `each` does, for unit directions t in rows."""
        weighted = directions @ self._information
        shares, shortfall = _dots(weighted, directions), _dots(weighted, weighted)
        g_star = 1 / (self._repeats @ shares**2)
        r = np.maximum(1 - self._repeats @ shortfall, _TINY)
        is_hidden = shares - shortfall < _HIDDEN * shares
        is_lost = self._repeats @ (shares * is_hidden) > _MOST_HIDDEN
        is_lost |= r * g_star < _FEWEST_DF
        df, kept = np.full(len(directions), np.nan), ~is_lost
        r_if_correlated = self._r_if_correlated(directions[kept])
        df[kept] = self._df(1, g_star[kept], r[kept], r_if_correlated)
        return df

    def _r_if_correlated(self, directions: Array) -> Array:
        """Return r under the V_g, for each row t."""
        weighted, correlated = directions @ self._information, directions @ self.correlated
        total = np.tensordot(self._repeats, self.correlated, 1)
        shortfall = self._repeats @ _dots(2 * correlated - weighted @ total, weighted)
        return np.asarray(np.maximum(1 - shortfall / _dots(directions @ total, directions), _TINY))

    def _df(self, rank: int, g_star: Array, r: Array, r_if_correlated: Array) -> Array:
        """Return the df of tests of ``rank`` restrictions, given each test's G* and r."""
        df = np.full(len(g_star), np.inf)
        if not self.sets_df:
            return df
        wishart_df = g_star * self._left_by_strata(rank)
        is_lost = r * wishart_df - rank + 1 < _FEWEST_DF
        df[is_lost] = np.nan
        least_r = np.minimum(r, r_if_correlated)
        few = ~is_lost & ~self._usual_test_holds(rank, g_star, least_r)
        if few.any():
            for_spread = _hotelling_critical(rank, (r * wishart_df)[few])
            for_bias = _hotelling_critical(rank, wishart_df[few]) / self._bias(least_r[few])
            own = special.fdtridfd(rank, 1 - _ALPHA, np.maximum(for_spread, for_bias))
            df[few] = np.where(own < self.usual_df, own, np.inf)
        return df

    def _left_by_strata(self, rank: int) -> float:
        return self.left_by_strata if rank > 1 else 1.0

    def _bias(self, r: Array | float) -> Array:
        """Return the mean of the estimated variance over the true one, but at most 1."""
        return np.asarray(np.minimum(r * self.correction, 1))

    def _usual_test_holds(self, rank: int, g_star: Array | float, r: Array | float) -> Array:
        """Return whether the usual test of ``rank`` restrictions is near enough to its level."""
        if np.isinf(self.usual_df):
            critical = special.chdtri(rank, _ALPHA) / rank
        else:
            critical = special.fdtri(rank, self.usual_df, 1 - _ALPHA)
        df = np.maximum(r * g_star * self._left_by_strata(rank) - rank + 1, _FEWEST_DF)
        level = special.fdtrc(rank, df, critical * self._bias(r) * df / (df + rank - 1))
        most = _MOST_REJECTED_IN_STRATA if self._left_by_strata(rank) < 1 else _MOST_REJECTED
        return np.asarray(level <= np.where(g_star < _FEW, _MOST_REJECTED_OF_FEW, most))


def _hotelling_critical(rank: int, wishart_df: Array) -> Array:
    """Return the critical value of T² / q. For one restriction it is that of t²."""
    df = wishart_df - rank + 1
    return np.asarray(special.fdtri(rank, df, 1 - _ALPHA) * wishart_df / df)


def _dots(first: Array, second: Array) -> Array:
    """Return the inner products along the last axis."""
    return np.asarray(np.einsum("...j,...j->...", first, second))
