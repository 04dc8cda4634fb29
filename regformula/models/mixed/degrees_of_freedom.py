"""The degrees of freedom of a mixed model's tests.

Linear models: Satterthwaite's, as in lmerTest
----------------------------------------------
The estimated variance v = c'Cc of a combination c'β is treated as a multiple of a χ² variable,
whose degrees of freedom are 2v²/Var(v). The delta method gives Var(v) from the derivatives of C in
the variance parameters, and those parameters' covariance, which is twice the inverse Hessian of the
criterion. In parameters that are uncorrelated and have unit variance, with derivatives Dₖ of C,

    df = 2 (c'Cc)² / Σₖ (c'Dₖc)².

Many parameters of the residuals in few rows
--------------------------------------------
Estimating an unstructured correlation, or a variance for each small level, makes β more variable
by a share E of C. It makes the estimate of C too small by the same share (Kenward and Roger 1997).
Those are first-order terms. For one mean of T visits in N people, E is about (T − 1)/N, each of the
two exact factors is about 1/(1 − E), and the degrees of freedom are N − T in place of N − 1. So C
is taken to fall short by the factor (1 − E)⁻², and to have 1 − E times Satterthwaite's degrees of
freedom. Where that matters, a test has the degrees of freedom for which t gives the 95% interval
that allows for both. Clustered errors are multiplied by 1/(1 − E) instead.

Mixed GLMs with few groups
--------------------------
Wald's z takes the variances as known, and their ML estimates are too small. With G equal groups
and k columns that are constant within them, the exact interval for normal rows is t with G − k
degrees of freedom, on a variance that is G/(G − k) times the ML one.

For any design, take the linear mixed model that approximates the fit, with C = (X'V⁻¹X)⁻¹,
B = Z'V⁻¹X and M = Z'V⁻¹Z − BCB'. For the entries θ of a term's Σ, with E = ∂Σ/∂θ,

    D = CB'EBC            is the derivative of C,
    I = tr(E M E M)/2     the REML information, and
    s = tr(CB'EB)/2       the REML score at the ML estimate.

D and I give Satterthwaite's degrees of freedom, and the step I⁻¹s gives what C falls short by.
Estimates and standard errors stay those of ML: a test has the degrees of freedom for which t
gives the 95% interval that allows for both. Each term is taken by itself, with only the diagonal
blocks of Z'V⁻¹Z.

References
----------
Kuznetsova, Brockhoff and Christensen (2017). lmerTest package: tests in linear mixed effects
models. Journal of Statistical Software 82(13).
Kenward and Roger (1997). Small sample inference for fixed effects from restricted maximum
likelihood. Biometrics 53, 983-997.
Fai and Cornelius (1996). Approximate F-tests of multiple degree of freedom hypotheses in
generalized least squares analyses of unbalanced split-plot experiments. Journal of Statistical
Computation and Simulation 54, 363-378.
Harville (1977). Maximum likelihood approaches to variance component estimation and to related
problems. Journal of the American Statistical Association 72, 320-338.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, cast

import numpy as np
from scipy import special
from scipy.linalg import solve_triangular

from regformula.core.capabilities import DegreesOfFreedom, TermHypotheses
from regformula.core.fit import Fit
from regformula.core.working import Working
from regformula.data.values import Array, quotient
from regformula.models.mixed.laplace import LaplacePoint
from regformula.models.mixed.linear import LinearPoint
from regformula.models.mixed.optimiser import Criterion, curved_directions, neighbour
from regformula.models.mixed.parameters import RelativeCovariance
from regformula.models.mixed.problems import LinearProblem, point_at
from regformula.models.mixed.residual.correlations import Unstructured
from regformula.models.mixed.residual.criterion import ResidualPoint
from regformula.models.mixed.residual.fitted import GroupScores, covariance_in, criterion_of
from regformula.models.mixed.residual.problem import ResidualProblem
from regformula.models.mixed.structure import sandwiched
from regformula.models.mixed.system import System, total_inner
from regformula.numerics.linear_algebra import quadratic_forms
from regformula.records import record, row_free

# The name of the statistic that holds the Dₖ, so that they are computed when first needed.
SLOPES = "cov_params_slopes"
row_free(SLOPES)
# The name of the statistic that holds a factor by which a fit has raised C.
INFLATION = "cov_params_factor"
# The least relative step of a central difference, whose error is about the square of this.
_STEP = 1e-4
# Within this relative error of a whole number, df are the exact ones of a balanced design.
_WHOLE = 1e-6
# A term with this many more levels than there are fixed effects has its variance known well enough.
_MANY_LEVELS = 50
# If no coefficient has fewer degrees of freedom, z's 95% intervals cover about 92% or more.
_FEW_DF = 10
# The degrees of freedom of a quantity that the groups hardly bear on, for which t is z.
_MOST_DF = 1e4
# The least share of a level's information that its variance is given, so that I − H⁻¹ has digits.
_LEAST_SHARE = 1e-6
# Eigenvalues of the information below this share of the largest are those of flat directions.
_FLAT = 1e-10
# With this many times as many groups at each visit as there are visits, C falls short by little.
_GROUPS_PER_VISIT = 12
# So it does with this many rows in each level that has its own variance.
_ROWS_PER_LEVEL = 30
# With an E above this, C falls short by so much that a 95% interval covers under about 91%.
_HARMFUL_EXCESS = 0.15
# No E is taken to be larger than this, so that 1/(1 − E) stays finite.
_MOST_EXCESS = 0.9
# The most rows times coefficients times parameters for which that is measured.
_MOST_CHANGES = 50_000_000
# The quantile of t that is matched.
_UPPER = 0.975


def covariance_slopes(fit: Fit) -> Array:
    """Return the Dₖ of the working coefficients along the first axis, by central differences."""
    problem, criterion = criterion_of(fit, fit.statistic("reml"))
    slopes = _slopes_at(problem, criterion, point_at(criterion, covariance_in(fit).parameters))
    # A fit may have raised C by a factor, which changes no degrees of freedom.
    return np.asarray((fit.statistic(INFLATION) or 1.0) * slopes)


def _slopes_at(problem: LinearProblem, criterion: Criterion[Any], point: LinearPoint) -> Array:
    units = point.parameters.units
    curvatures = np.abs(point.information + point.second_order_term).diagonal()
    # A parameter's natural size is its scale or, if that is near zero, its standard error.
    natural = np.maximum(point.parameters.sizes, 1 / np.maximum(np.sqrt(curvatures), 1 / units))
    sizes = natural * max(_STEP, np.cbrt(point.system.rounding))
    hessian, slopes = [], []
    for size, step in zip(sizes, np.diag(sizes), strict=True):
        above, gradient_above = neighbour(criterion, point, step)
        below, gradient_below = neighbour(criterion, point, -step)
        hessian.append((gradient_above - gradient_below) / (2 * size))
        slopes.append((_covariance(above) - _covariance(below)) / (2 * size))
    # These directions, times √2, are the parameters that are uncorrelated and have unit variance.
    every = []
    if slopes:
        root = curved_directions((np.array(hessian) + np.array(hessian).T) / 2, units)
        every = list(np.sqrt(2) * np.tensordot(root.T, np.array(slopes), 1))
    # σ² follows the other parameters in the above. Given them, its relative variance is 2/ν.
    every.append(np.sqrt(2 / problem.criterion.df) * _covariance(point))
    return np.asarray(problem.root @ np.array(every) @ problem.root.T)


def _covariance(point: LinearPoint) -> Array:
    return np.asarray(point.scale * point.root @ point.root.T)


@record("degrees.satterthwaite")
@dataclass(frozen=True)
class Satterthwaite(DegreesOfFreedom):
    """The degrees of freedom of a linear mixed model's tests."""

    def each(self, fit: Fit, gradients: Array) -> Array:
        """Return those of t, for the combinations c in the rows of ``gradients``."""
        variances = quadratic_forms(fit.scale * fit.working.bread, gradients)
        squares = np.zeros(len(gradients))
        for slope in fit.statistic(SLOPES):
            squares += quotient(quadratic_forms(slope, gradients), variances, np.nan) ** 2
        df = 2 / squares
        return np.where(np.abs(df - np.round(df)) < _WHOLE * df, np.round(df), df)

    def joint(self, fit: Fit, gradients: Array) -> float:
        """Return those that give F the mean of the average of its uncorrelated t²."""
        _, axes = np.linalg.eigh(gradients @ fit.working.bread @ gradients.T)
        df = self.each(fit, axes.T @ gradients)
        if np.ptp(df) <= _WHOLE * df[0]:
            return float(df[0])
        if df.min() <= 2:
            # F then has no mean, and lmerTest takes the limit.
            return 2.0
        mean = np.sum(df / (df - 2))
        return float(2 * mean / np.sum(2 / (df - 2)))


@dataclass(frozen=True)
class EstimableFunctions(TermHypotheses):
    """The hypotheses of types 1 and 2 as in lmerTest and SAS: those of least squares.

    They are the same whatever the variances turn out to be, since they come from X'X alone.
    """

    def restrictions(self, fit: Fit, term: Array, left_out: Array) -> Array:
        """Return the term's rows in the Doolittle factor of X'X, with ``left_out`` ordered last."""
        rows = fit.design.held("A mixed model")
        gram = fit.design.with_rows(replace(rows, weights=rows.frequencies)).gram()
        gradients = np.vstack([term, left_out])
        # Each coefficient less its regression on the later ones, under least squares' covariance.
        roots = gradients @ np.linalg.inv(np.linalg.cholesky(gram)).T
        triangle = np.linalg.qr(roots[::-1].T).R.T[::-1, ::-1]
        return np.asarray(solve_triangular(triangle / triangle.diagonal(), gradients)[: len(term)])


@record(
    "degrees.few-groups",
    slopes="float[variances, working, working]",
    shortfall="float[working, working]",
)
@dataclass(frozen=True, eq=False)
class FewGroups(Satterthwaite):
    """The degrees of freedom of a mixed GLM, or of unstructured residuals, with few groups.

    Attributes
    ----------
    slopes : ndarray
        The derivatives of C in parameters that are uncorrelated and have unit variance.
    shortfall : ndarray
        What C falls short by. In a mixed GLM, that is what it would gain by REML.
    """

    slopes: Array
    shortfall: Array

    name = "few-group"

    def each(self, fit: Fit, gradients: Array) -> Array:
        """Return those of t, for the combinations in the rows of ``gradients``."""
        return self.under(fit.working.bread, gradients)

    def under(self, covariance: Array, gradients: Array) -> Array:
        """Return `each`, given the covariance of the working coefficients."""
        variances = quadratic_forms(covariance, gradients)
        squares = sum(quadratic_forms(slope, gradients) ** 2 for slope in self.slopes)
        df = 2 / np.maximum(quotient(squares, variances**2, np.nan), 2 / _MOST_DF)
        missed = np.maximum(quotient(quadratic_forms(self.shortfall, gradients), variances, 0.0), 0)
        return allowing_for_shortfall(df, missed)


def allowing_for_shortfall(df: Array, share: Array) -> Array:
    """Return the degrees of freedom whose 95% interval is as if the variance were a share more."""
    critical = special.stdtrit(df, _UPPER) * np.sqrt(1 + share)
    with np.errstate(divide="ignore"):
        return np.asarray(1 / np.maximum(_inverse_df_of_log_quantile()(np.log(critical)), 0))


@cache
def _inverse_df_of_log_quantile() -> Callable[[Array], Array]:
    """Return a spline through a table of t. SciPy's ``stdtridf`` is too slow for every row."""
    from scipy.interpolate import CubicSpline

    df = np.append(np.inf, 1 / np.linspace(0.001, 4, 4000))
    return cast(Callable[[Array], Array], CubicSpline(np.log(special.stdtrit(df, _UPPER)), 1 / df))


def few_groups(point: LaplacePoint, root: Array, working: Working) -> FewGroups | None:
    """Return the degrees of freedom, or None if z will do. ``root`` takes X to working columns."""
    structure, columns = point.structure, point.rows.columns
    most = _MANY_LEVELS + len(columns)
    small = [f for f, term in enumerate(structure.terms) if term.levels.size < most]
    if not small or not len(columns):
        return None
    system, weighted = _off_the_boundary(point), columns * point.at.information()
    scaled = system.scaled(structure.tdot(weighted))
    solved = system.factors.solve(scaled)
    covariance = np.linalg.inv(weighted @ columns.T - total_inner(scaled, solved))
    sums = system.scores(solved)
    slopes, shortfalls = zip(
        *(_of_term(system, f, sums[f], covariance) for f in small), strict=True
    )
    degrees = FewGroups(root @ np.concatenate(slopes) @ root.T, root @ sum(shortfalls) @ root.T)

    # The first working column is the mean row, on which the groups bear most.
    gradients = np.vstack([working.gradients[np.isfinite(working.params)], np.eye(1, len(root))])
    return degrees if (degrees.under(working.bread, gradients) < _FEW_DF).any() else None


def few_for_residuals(
    problem: ResidualProblem, point: ResidualPoint, factor: float
) -> tuple[FewGroups, GroupScores] | None:
    """Return degrees of freedom and scores that allow for E, or None if that is small.

    The fit has raised C by the ``factor``.
    """
    is_large = problem.criterion.columns.size * point.parameters.size > _MOST_CHANGES
    if is_large or not len(point.coef) or not _has_few_rows(problem):
        return None
    working, excess = problem.working(point), point.excess_covariance()
    root = problem.plain.root @ point.root
    gradients = working.gradients[np.isfinite(working.params)] @ root
    if (quadratic_forms(excess, gradients) <= _HARMFUL_EXCESS * (gradients**2).sum(axis=1)).all():
        return None
    shares, axes = np.linalg.eigh(excess)
    axes, remaining = root @ axes, 1 - shares.clip(0, _MOST_EXCESS)
    # The degrees of freedom go as the inverse square of the slopes, which this multiplies twice.
    stretch = axes * remaining**-0.25 @ np.linalg.inv(axes)
    slopes = stretch @ _slopes_at(problem.plain, problem.criterion, point) @ stretch.T
    shortfall = axes * (remaining**-2 - 1) @ axes.T
    degrees = FewGroups(factor * slopes / point.scale, factor * shortfall)
    return degrees, GroupScores(axes / remaining @ axes.T)


def _has_few_rows(problem: ResidualProblem) -> bool:
    """Return whether E may be large, which costs more than a fit to find out."""
    structure, criterion = problem.criterion.correlation, problem.criterion
    if isinstance(structure, Unstructured) and structure.groups_per_position < _GROUPS_PER_VISIT:
        return True
    if problem.function.kind != "by":
        return False
    counts = criterion.covariate_totals  # The rows of each level but the first.
    return bool(np.append(counts, criterion.plain.nobs - counts.sum()).min() < _ROWS_PER_LEVEL)


def _off_the_boundary(point: LaplacePoint) -> System:
    """Return H with each scale of zero a little above it."""
    gram, covariances = point.system.gram, []
    for f, cov in enumerate(point.covariances):
        least = np.sqrt(_LEAST_SHARE / gram[f, f].diagonal().mean())
        covariances.append(RelativeCovariance(cov.axes, np.maximum(cov.scales, least)))
    return System(point.structure, gram, covariances)


def _of_term(system: System, f: int, sums: Array, covariance: Array) -> tuple[Array, Array]:
    """Return a term's slopes and shortfall. ``sums`` is B, by effect, column of X and level."""
    width, _, levels = sums.shape
    whiten = system.covariances[f].inverse_root.T
    # The diagonal blocks of Z'V⁻¹Z = Λ⁻ᵀ(I − H⁻¹)Λ⁻¹.
    blocks = sandwiched(whiten, np.eye(width)[:, :, None] - system.factors.inverse[f, f], whiten)
    cb = covariance @ sums  # CB'
    m = blocks[..., None] * np.eye(levels) - sums.mT[:, None] @ cb  # M
    e = RelativeCovariance.of(np.eye(width)).directions  # E, for each entry of θ

    products = np.tensordot(m, m, ([2, 3], [2, 3]))
    information = np.einsum("sac,abcd,tbd->st", e, products, e, optimize=True) / 2  # I
    scores = np.tensordot(e, np.tensordot(sums, cb, ([1, 2], [1, 2])), 2) / 2  # s
    derivatives = np.tensordot(e, cb[:, None] @ cb.mT, 2)  # D

    values, vectors = np.linalg.eigh(information)
    is_curved = values > _FLAT * values[-1]
    inverse_root = vectors[:, is_curved] / np.sqrt(values[is_curved])
    slopes = np.tensordot(inverse_root.T, derivatives, 1)
    return slopes, np.tensordot(scores @ inverse_root, slopes, 1)
