"""The likelihood of a generalised linear mixed model, by Laplace's method or by quadrature.

    g(μ) = η = offset + Xβ + ZΛu,    u ~ N(0, I).

Laplace's approximation
-----------------------
The conditional mode û minimises the penalised deviance D(η) + u'u. As in lme4, the criterion is

    D(η̂) + û'û + log |H| − 2ℓ(saturated),    H = Λ'Z'WZΛ + I,

where W holds each row's expected information w(η̂). It is minimised over β and Σ together.

The mode moves with the parameters, but that matters only through W. Let s be the rows' scores,
a = Z's, and t the derivative of log |H| in η, which is w'(η) times the diagonal of ZΛH⁻¹Λ'Z'. With
Wₒ and Hₒ made of the observed information, the mode's response to a change of η turns t into
t̃ = t − WₒZΛHₒ⁻¹Λ'Z't. The derivatives are then

    in β:  X'(t̃ − 2s),        in a term's Σ:  the sum over levels of Z'V⁻¹Z − aa' + a(Z't̃)'.

A negative binomial's α, which may be zero like any variance, is held as a last 1 × 1 Σ.

Adaptive Gauss-Hermite quadrature
---------------------------------
With a single scale θ, the likelihood is a product of integrals, one for each level. Let D(u) be
the level's penalised deviance, û its mode, and h = 1 + θ² Σ w z² its curvature there. For the
nodes xq and weights ωq of a standard normal variable,

    L = Σq ωq exp(−(D(uq) − xq²)/2) / √h,    uq = û + xq/√h.

One node gives Laplace's approximation. The derivative of −2 log L is the mean of the derivative
of D under the terms' shares πq of that sum, plus what comes of the nodes moving with û and h.

How many points are enough
--------------------------
At the minimum of one approximation, let g be the gradient of a finer one and H the Hessian. One
Newton step leads to about the finer one's minimum, and no combination of the parameters moves by
more than

    √(g'H⁻¹g / 2)

of its standard errors. With a single effect for each level, points are added until that distance
is negligible. Other models have no quadrature, so there the distance can only be reported.

References
----------
Kristensen, Nielsen, Berg, Skaug and Bell (2016). TMB: automatic differentiation and Laplace
approximation. Journal of Statistical Software 70(5).
Liu and Pierce (1994). A note on Gauss-Hermite quadrature. Biometrika 81, 624-629.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy.special import digamma

from regformula.caching import cached
from regformula.data.values import Array
from regformula.design.block import times
from regformula.models.mixed.optimiser import (
    CriterionPoint,
    Slopes,
    curved_directions,
    distance_to_minimum,
    lowest_minimum,
    minimise,
)
from regformula.models.mixed.parameters import Parameters, RelativeCovariance, triangle
from regformula.models.mixed.structure import Effects, Structure, Term, outer
from regformula.models.mixed.system import System, total_inner
from regformula.numerics.glm.families import Family, FamilyRows, negative_binomial
from regformula.numerics.links import Link

# The mode is found once Newton's step changes no spherical effect by more than this.
_AT_MODE = 1e-10
# Steps shorter than this that no longer shrink are rounding error, as with very large counts.
_STALLED = 1e-6
# A step that changes no row's η by more than this is too short to overshoot.
_SAFE_STEP = 0.3
# The most Newton steps towards the mode.
_STEPS = 100
# The most times that one of them is halved.
_HALVINGS = 40
# Below this, α is zero.
_NO_ALPHA = 1e-14
# Where α times a count is below this, a series in α avoids cancellation.
_SERIES = 1e-3
# If no h exceeds 1 by more than this, the integrands are normal and Laplace's method is exact.
_NORMAL = 1e-7
# The numbers of points that are tried in turn after Laplace's one.
_POINTS = (5, 11, 25, 51, 99)
# A distance, in standard errors, that no reader of the estimates would notice.
_NEGLIGIBLE = 0.1
# From more standard errors than this, the search starts afresh: the coarser minimum may be false.
_FAR = 2.0


@dataclass(frozen=True, eq=False)
class Observations:
    """The rows of a generalised linear mixed model.

    Attributes
    ----------
    columns : ndarray
        X', with shape (p, n).
    weights : ndarray, optional
        What multiplies each row's deviance: its weight, trials and frequency.
    constant : float
        −2ℓ(saturated). It is 0 if the model ``has_alpha`` to estimate, on which that depends.
    """

    structure: Structure
    columns: Array
    response: Array
    weights: Array | None
    offset: Array | None
    family: Family
    link: Link
    constant: float
    has_alpha: bool = False

    def family_at(self, parameters: Parameters) -> Family:
        """Return the family, with the α among the parameters if there is one."""
        if not self.has_alpha:
            return self.family
        alpha = parameters.covariances[-1].matrix.item()
        return negative_binomial(alpha if alpha > _NO_ALPHA else 0.0)


@dataclass(frozen=True, eq=False)
class LaplaceCriterion:
    """The criterion as a function of the parameters, by quadrature with ``points`` nodes."""

    rows: Observations
    points: int = 1

    def __call__(
        self, parameters: Parameters, near: LaplacePoint | None = None
    ) -> LaplacePoint | None:
        """Return the criterion, or None where the conditional modes cannot be found."""
        try:
            if self.points == 1:
                return LaplacePoint(self.rows, parameters, near)
            return QuadraturePoint(self.rows, parameters, near, self.points)
        except (_NoMode, np.linalg.LinAlgError):
            return None


class _NoMode(ArithmeticError):
    """The conditional mode cannot be found at the given parameters."""


class LaplacePoint(CriterionPoint):
    """The model at given β, Σ and α, with its effects at their conditional mode.

    Attributes
    ----------
    at : FamilyRows
        The rows at the mode.
    spherical : Effects
        û.
    observed, system : System
        Hₒ and H.
    fixed, eta, score, weights : ndarray
        For each row: offset + Xβ, η̂, the score s, and Wₒ.
    """

    def __init__(self, rows: Observations, parameters: Parameters, near: LaplacePoint | None):
        self.rows, self.parameters = rows, parameters
        self.structure, self.family = rows.structure, rows.family_at(parameters)
        self.covariances = parameters.covariances[: len(self.structure.terms)]
        self.fixed = parameters.free @ rows.columns
        if rows.offset is not None:
            self.fixed += rows.offset
        self._find_mode(near)
        self.system = self.observed
        if not self.family.is_natural(rows.link):
            gram = self.structure.gram(self.at.information())
            self.system = System(self.structure, gram, self.covariances)
        self.value = self._penalised(self.at, self.spherical) + self.system.factors.log_determinant
        self.value += self.constant
        if not np.isfinite(self.value):
            raise _NoMode

    @property
    def constant(self) -> float:
        """−2ℓ(saturated)."""
        rows, saturated = self.rows, self.family.saturated
        if not rows.has_alpha or saturated is None:
            return rows.constant
        return -2 * float(saturated(rows.response, times(rows.weights, 1.0), None, 1.0).sum())

    def rows_at(self, eta: Array) -> FamilyRows:
        """Return the rows at some linear predictor."""
        return FamilyRows(self.family, self.rows.link, self.rows.response, eta, self.rows.weights)

    def _penalised(self, at: FamilyRows, spherical: Effects) -> float:
        """Return D(η) + u'u, which is infinite if a mean is out of the family's range."""
        if at.mean.min() < 0 or (at.family.is_binomial and at.rest.min() < 0):
            return np.inf
        if at.link.needs_positive and at.eta.min() <= 0:
            return np.inf
        return float(at.deviance.sum() + total_inner(spherical, spherical).item())

    def _find_mode(self, near: LaplacePoint | None) -> None:
        """Take Newton's steps in u, halving those that overshoot."""
        self.spherical, self.at = self._start(near)
        previous = np.inf
        for _ in range(_STEPS):
            self.score = self.at.score
            self._linearise()
            # Newton's step solves Hₒ step = Λ'Z's − u, and changes η by ZΛ step.
            sums = self.observed.scaled(self.structure.tdot(self.score[None]))
            gradient = [total - u for total, u in zip(sums, self.spherical, strict=True)]
            step = self.observed.factors.solve(gradient)
            change = self.structure.dot(self.observed.effects(step))
            length = max(np.abs(batch).max() for batch in step)
            if length < _AT_MODE or previous / 2 < length < _STALLED:
                # Large weights would magnify even this step in the gradient, so it is not lost.
                self.spherical = [u + move for u, move in zip(self.spherical, step, strict=True)]
                self.score, self.eta = self.score - self.weights * change, self.at.eta + change
                return
            self.spherical, self.at = self._stepped(step, change)
            previous = length
        raise _NoMode

    def _linearise(self) -> None:
        """Set Wₒ and Hₒ. Far from the mode Hₒ may be indefinite, and H has to do."""
        for is_observed in (True, False):
            self.weights = self.at.information(is_observed)
            try:
                gram = self.structure.gram(self.weights)
                self.observed = System(self.structure, gram, self.covariances)
                return
            except np.linalg.LinAlgError:
                continue
        raise _NoMode

    def _start(self, near: LaplacePoint | None) -> tuple[Effects, FamilyRows]:
        """Return the mode of the quadratic approximation at a nearby point, or else u = 0."""
        structure = self.structure
        if near is not None:
            system = System(structure, near.observed.gram, self.covariances)
            working = near.score + near.weights * (near.eta - self.fixed)
            spherical = system.solve(structure.tdot(working[None]))
            at = self.rows_at(self.fixed + structure.dot(system.effects(spherical)))
            if np.abs(at.eta - near.eta).max() < _SAFE_STEP:
                return spherical, at
        zero = [np.zeros((term.width, 1, term.levels.size)) for term in structure.terms]
        at_zero = self.rows_at(self.fixed)
        if near is not None and self._penalised(at, spherical) < self._penalised(at_zero, zero):
            return spherical, at
        return zero, at_zero

    def _stepped(self, step: Effects, change: Array) -> tuple[Effects, FamilyRows]:
        """Take as much of a step in u, and its ``change`` of η, as lowers D(η) + u'u."""
        longest, before = np.abs(change).max(), None
        for _ in range(_HALVINGS):
            spherical = [u + move for u, move in zip(self.spherical, step, strict=True)]
            at = self.rows_at(self.at.eta + change)
            if longest < _SAFE_STEP:
                return spherical, at
            if before is None:
                before = self._penalised(self.at, self.spherical)
            if self._penalised(at, spherical) <= before:
                return spherical, at
            step, change, longest = [move / 2 for move in step], change / 2, longest / 2
        raise _NoMode

    @cached
    def weight_slope(self) -> Array:
        """w'(η), for the expected information w = μ'²/V(μ)."""
        at, link = self.at, self.rows.link
        variance_slope = self.family.variance_slope(at.mean)
        if at.gain is None:
            return np.asarray(self.weights * variance_slope)
        bend = 2 * link.curvature(at.eta) - at.gain * link.slope(at.eta) * variance_slope
        return np.asarray(times(at.weights, at.gain * bend))

    @property
    def damping(self) -> Array:
        """μ/(1 + αμ), the rate at which α lowers the logarithms of both s and w."""
        return np.asarray(self.at.mean / (1 + (self.family.alpha or 0.0) * self.at.mean))

    def derivatives(self) -> Slopes:
        """Return the derivatives in each Σ and α, and in β, in the symbols of the module's head."""
        structure, observed = self.structure, self.observed
        eta_variances = structure.diagonal(self.system.covariance())
        t = eta_variances * self.weight_slope
        # The mode's response to t, in u and in η.
        u_response = observed.solve(structure.tdot(t[None]))
        eta_response = structure.dot(observed.effects(u_response))
        t_tilde = t - self.weights * eta_response

        slopes = self.system.determinant_slopes()
        parts = zip(
            slopes, observed.scores(self.spherical), observed.scores(u_response), strict=True
        )
        for slope, a, z_t_tilde in parts:
            products = outer(a, z_t_tilde - a)
            slope += (products + products.T) / 2
        if self.rows.has_alpha:
            lowered = eta_variances * self.at.information() + eta_response * self.score
            slopes.append(np.full((1, 1), _alpha_slopes(self.at).sum() - lowered @ self.damping))
        return slopes, self.rows.columns @ (t_tilde - 2 * self.score)

    def average_information(self) -> Array:
        """Return the average information of the linear mixed model that approximates this one."""
        system, columns, at = self.system, self.rows.columns, self.parameters
        weighted = columns * (self.weights if system is self.observed else self.at.information())
        scaled = system.scaled(self.structure.tdot(weighted))
        solved = system.factors.solve(scaled)
        shifts = system.shifts(system.scores(self.spherical))

        information = np.zeros((at.size, at.size))
        variances, free = slice(shifts[0].shape[1]), at.free_span
        information[variances, variances] = system.information(shifts)
        information[free, variances] = total_inner(system.scores(solved), shifts)
        information[variances, free] = information[free, variances].T
        information[free, free] = 2 * (weighted @ columns.T - total_inner(scaled, solved))
        if self.rows.has_alpha:
            in_alpha = times(self.rows.weights, self.damping**2).sum()
            information[at.spans[-1], at.spans[-1]] = (
                in_alpha * at.covariances[-1].directions[0] ** 2
            )
        return information


def _alpha_slopes(at: FamilyRows) -> Array:
    """Return the derivative in α of −2 times each row's negative binomial log-likelihood."""
    y, mean, alpha = at.y, at.mean, at.family.alpha or 0.0
    # The sum of j/(1 + αj) over j < y, and (log(1 + αμ) − αμ/(1 + αμ))/α².
    pairs, x = y * (y - 1) / 2, alpha * mean
    of_count = pairs * (1 - alpha * (2 * y - 1) / 3 + alpha**2 * pairs)
    of_mean = mean**2 * (1 / 2 - 2 * x / 3 + 3 * x**2 / 4)
    if alpha:
        exact = (y - (digamma(y + 1 / alpha) - digamma(1 / alpha)) / alpha) / alpha
        of_count = np.where(alpha * y < _SERIES, of_count, exact)
        of_mean = np.where(x < _SERIES, of_mean, (np.log1p(x) - x / (1 + x)) / alpha**2)
    return np.asarray(times(at.weights, -2 * (of_count + of_mean - y * mean / (1 + x))))


class QuadraturePoint(LaplacePoint):
    """The model at given parameters, with Laplace's value and derivatives refined."""

    def __init__(
        self, rows: Observations, parameters: Parameters, near: LaplacePoint | None, points: int
    ) -> None:
        super().__init__(rows, parameters, near)
        [self._term] = self.structure.terms
        self._scale = self.covariances[0].root.item()
        self._curvature = 1 + self._scale**2 * self.system.gram[0, 0].ravel()
        nodes, weights = _rule(points)
        self._distances = nodes / np.sqrt(self._curvature)
        self._nodes = self.spherical[0].ravel() + self._distances

        # Each level's terms of the sum L, of which the largest is taken out against overflow.
        deviances = np.array([self._term.levels.total(at.deviance) for at in self._at_nodes()])
        logs = np.log(weights) - (deviances + self._nodes**2 - nodes**2) / 2
        terms = np.exp(logs - logs.max(axis=0))
        self._shares = terms / terms.sum(axis=0)
        integrals = logs.max(axis=0) + np.log(terms.sum(axis=0))
        self.value = self.constant + self.system.factors.log_determinant - 2 * integrals.sum()
        if not np.isfinite(self.value):
            raise _NoMode

    def _at_nodes(self) -> Iterator[FamilyRows]:
        """Yield the rows at each node in turn, since all at once might not fit in memory."""
        levels, column = self._term.levels, self._term.columns[0]
        for effects in self._scale * self._nodes:
            yield self.rows_at(self.fixed + column * levels.expand(effects))

    def derivatives(self) -> Slopes:
        """Return the derivatives in θ² and α, and in β."""
        if self._curvature.max() < 1 + _NORMAL:
            return super().derivatives()
        levels, column, scale = self._term.levels, self._term.columns[0], self._scale
        mode, shares = self.spherical[0].ravel(), self._shares

        # in_x is the derivative of the criterion in x. First, with the nodes held still.
        in_eta, in_alpha, scores = np.zeros(len(column)), 0.0, np.empty(shares.shape)
        for q, at in enumerate(self._at_nodes()):
            share = levels.expand(shares[q])
            # Where a node's mean overflows, its share is zero.
            score = np.where(share > 0, at.score, 0.0)
            scores[q] = levels.total(column * score)
            in_eta -= 2 * share * score
            if self.rows.has_alpha:
                in_alpha += share @ np.where(share > 0, _alpha_slopes(at), 0.0)
        in_scale = -2 * (shares * scores * self._nodes).sum()

        # Through h, which depends on θ directly and on η by way of the weights.
        in_nodes = 2 * shares * (self._nodes - scale * scores)
        in_curvature = (1 - (in_nodes * self._distances).sum(axis=0) / 2) / self._curvature
        in_weights = levels.expand(in_curvature) * (scale * column) ** 2
        t = in_weights * self.weight_slope
        t_by_level = levels.total(column * t)
        in_eta += t
        in_scale += 2 * scale * in_curvature @ self.system.gram[0, 0].ravel() + t_by_level @ mode

        # Through the mode, which solves û = θ Σ z s.
        observed = self.observed.gram[0, 0].ravel()
        in_mode = (in_nodes.sum(axis=0) + scale * t_by_level) / (1 + scale**2 * observed)
        response = scale * column * levels.expand(in_mode)
        in_eta -= self.weights * response
        in_scale += in_mode @ (mode / scale - scale * observed * mode)

        slopes = [np.full((1, 1), in_scale / (2 * scale))]
        if self.rows.has_alpha:
            lowered = in_weights * self.at.information() + response * self.score
            slopes.append(np.full((1, 1), in_alpha - lowered @ self.damping))
        return slopes, self.rows.columns @ in_eta


@cache
def _rule(points: int) -> tuple[Array, Array]:
    """Return the nodes xq and the weights ωq, as columns."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(points)
    return nodes[:, None], weights[:, None] / weights.sum()


def accurate_minimum(
    laplace: LaplaceCriterion, start: Parameters, maxiter: int
) -> tuple[LaplaceCriterion, LaplacePoint]:
    """Return the criterion with the fewest points that is accurate, and its minimum."""
    criterion, rows = laplace, len(laplace.rows.response)
    point = lowest_minimum(criterion, start, rows, maxiter)
    for points in _POINTS:
        finer = replace(laplace, points=points)
        refined = finer(point.parameters, point)
        distance = np.inf if refined is None else distance_to_minimum(refined)
        if distance < _NEGLIGIBLE:
            break
        criterion = finer
        if refined is not None and distance < _FAR:
            point = minimise(finer, refined, maxiter)
        else:
            point = lowest_minimum(finer, start, rows, maxiter)
    return criterion, point


def laplace_bias(point: LaplacePoint, hessian: Array) -> float:
    """Return roughly how many standard errors Laplace's estimates are from the exact ones.

    Each principal axis of each Σ is integrated by quadrature in turn, with all other effects held
    at their modes. The changes that this makes to the gradient are added up.
    """
    at, terms = point.parameters, len(point.covariances)
    gradient = np.zeros(at.size)
    shared = range(at.spans[terms - 1].stop, at.size)  # α and β
    for f, cov in enumerate(point.covariances):
        diagonal = at.spans[f].start + np.flatnonzero(np.equal(*triangle(len(cov.scales))))
        for axis in np.flatnonzero(cov.scales > 0):
            gradient[[diagonal[axis], *shared]] += _gradient_change(point, f, int(axis))
    return float(np.linalg.norm(gradient @ curved_directions(hessian, at.units)) / np.sqrt(2))


def _gradient_change(point: LaplacePoint, f: int, axis: int) -> Array:
    """Return what quadrature along one axis of term f adds to the slopes in its scale, α and β."""
    rows, at = point.rows, point.parameters
    term, cov = rows.structure.terms[f], at.covariances[f]
    column, scale = cov.axes[:, axis] @ term.columns, cov.scales[axis]
    own = scale * column * term.levels.expand(point.spherical[f][axis, 0])
    alone = replace(
        rows,
        structure=Structure.of([Term(term.levels, column[None])]),
        offset=point.eta - own - at.free @ rows.columns,
    )
    covariances = [
        RelativeCovariance.of(np.array([[scale]])),
        *at.covariances[len(point.covariances) :],
    ]
    coarse = LaplaceCriterion(alone)(Parameters(covariances, at.free))
    fine = LaplaceCriterion(alone, _POINTS[1])(Parameters(covariances, at.free), coarse)
    if coarse is None or fine is None:
        return np.zeros(len(covariances) + len(at.free))
    return np.asarray(fine.gradient - coarse.gradient)
