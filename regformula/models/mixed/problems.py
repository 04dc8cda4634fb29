"""From a design to the criterion that a mixed model minimises, and from there to its minimum."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from regformula.core.capabilities import Conventions
from regformula.core.fit import Fit
from regformula.core.working import LinearPredictor, Working
from regformula.data.values import Array
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.errors import ConvergenceError, DataError, Error
from regformula.models.glm.estimator import GLM
from regformula.models.linear.least_squares import sum_of_log_weights
from regformula.models.mixed.laplace import (
    LaplaceCriterion,
    LaplacePoint,
    Observations,
    accurate_minimum,
    laplace_bias,
)
from regformula.models.mixed.linear import LinearCriterion, LinearPoint
from regformula.models.mixed.optimiser import Criterion, P, free_root, hessian, lowest_minimum
from regformula.models.mixed.parameters import Parameters
from regformula.models.mixed.structure import Effects
from regformula.models.mixed.terms import (
    Identification,
    RandomDesign,
    check_not_fixed,
    check_outcomes_vary,
    identify,
)
from regformula.numerics.dense import held_densely
from regformula.numerics.glm.families import Family, FamilyRows
from regformula.numerics.least_squares import regress
from regformula.numerics.links import Link

# If the random effects leave less than this share of the sum of squares, what they leave has fewer
# than four digits, and is as good as zero.
_EXACT_FIT = 1e-11
# The scale at which a generalised model's effects start, in units of the linear predictor.
_STARTING_SCALE = 0.7


@dataclass(frozen=True, eq=False)
class Problem:
    """What the linear and the generalised problem share.

    Attributes
    ----------
    predictor : LinearPredictor
        The fixed effects' working columns W.
    root : ndarray
        The criterion's X is W times this, which makes its columns orthogonal.
    rows : int
        How many rows there are, whatever their frequencies.
    """

    random: RandomDesign
    identification: Identification
    predictor: LinearPredictor
    root: Array
    rows: int


@dataclass(frozen=True, eq=False)
class LinearProblem(Problem):
    """A linear mixed model. Its criterion's y is the residual of the least-squares fit ``coef``."""

    criterion: LinearCriterion
    coef: Array

    @classmethod
    def of(cls, design: Design, reml: bool) -> LinearProblem:
        """Take the cross-products, and check that the model can be estimated."""
        regression, nobs = regress(design), design.nobs
        design, root, coef = regression.design, regression.root, regression.coef
        random = RandomDesign.of(design, squares=nobs)
        for term, coding in zip(random.structure.terms, random.codings, strict=True):
            if term.size >= nobs:
                raise DataError(
                    f"{coding.label} has {term.size:,} effects for {nobs:,.0f} rows, so they "
                    f"cannot be told from the residuals. Each level of {coding.group} needs more "
                    "rows than effects: remove the term, or some of its slopes."
                )
        if not regression.ssr:
            raise DataError("The fixed effects fit the response exactly, so nothing is random.")

        weights = design.held("A mixed model").weights
        gram = random.structure.gram(weights)
        # From the working columns and the response to X and the residuals.
        change = np.eye(len(coef) + 1)
        change[:-1] = np.column_stack([root, -coef])
        by_level = _sums_by_level(design, random, weights) if gram else []
        sums = [change.T @ batch for batch in by_level]
        moments = np.diag([*np.ones(len(coef)), regression.ssr])
        check_not_fixed(random, gram, [batch[:, :-1] for batch in sums])

        constant = 0.0 if weights is None else -sum_of_log_weights(design)
        if reml:
            # The criterion is that of the formula's own columns. They differ from the working ones
            # by a triangle with a unit diagonal, which leaves a determinant as it is.
            constant -= 2 * np.log(root.diagonal()).sum()
        criterion = LinearCriterion(random.structure, gram, sums, moments, nobs, constant, reml)
        predictor = LinearPredictor(design.basis, null=regression.null)
        identification = identify(random, gram, nobs)
        rows = design.table.tally.rows
        return cls(random, identification, predictor, root, rows, criterion, coef)

    def solve(self, maxiter: int) -> tuple[LinearPoint, Working]:
        """Return the minimum, and the fixed effects there."""
        point = lowest_minimum(self.criterion, self.criterion.start(), self.rows, maxiter)
        return point, self.working(point)

    def working(self, point: LinearPoint) -> Working:
        """Return the fixed effects at a minimum."""
        if point.squares < _EXACT_FIT * self.criterion.moments[-1, -1]:
            raise ConvergenceError(
                "The fixed and random effects fit the response exactly, or to five digits, so the "
                "residual variance cannot be estimated. If the response is constant within "
                "groups, keep one row of each and use rf.ols."
            )
        root, coef = self.root @ point.root, self.coef + self.root @ point.coef
        return Working.of([self.predictor], coef, root @ root.T, float(point.scale), root)


def _sums_by_level(design: Design, random: RandomDesign, weights: Array | None) -> Effects:
    """Return Z'W times the working columns and the response. Dummies are never written out."""
    terms = random.structure.terms
    rows = design.held("A mixed model")
    # Z travels with the rows, so that each block gets its own part of it.
    carried = replace(
        rows,
        groups={str(f): term.levels.labels for f, term in enumerate(terms)},
        columns={
            f"{f} {a}": times(weights, column)
            for f, term in enumerate(terms)
            for a, column in enumerate(term.columns)
        },
    )

    def sums(block: Block) -> tuple[Array, ...]:
        batches = []
        for f, term in enumerate(terms):
            codes, size = block.rows.groups[str(f)], term.levels.size
            columns = [block.rows.columns[f"{f} {a}"] for a in range(term.width)]
            batches.append(np.array([block.sums_by(codes, size, column).T for column in columns]))
        return tuple(batches)

    # A block's sums must not outweigh its rows.
    least = 4 * max(term.levels.size for term in terms)
    return list(design.with_rows(carried).reduce(sums, least=least))


class GeneralisedSolution(NamedTuple):
    """The minimum of a generalised problem, by quadrature with ``points`` nodes.

    ``bias`` is `laplace_bias`, where Laplace's approximation was neither asked for nor avoidable.
    """

    point: LaplacePoint
    working: Working
    points: int
    bias: float


@dataclass(frozen=True, eq=False)
class GeneralisedProblem(Problem):
    """A generalised linear mixed model, which starts from the fit without random effects."""

    criterion: LaplaceCriterion
    start: Parameters
    conventions: Conventions
    chooses_points: bool

    @classmethod
    def of(
        cls, design: Design, family: Family, link: Link, has_alpha: bool, points: int | None
    ) -> GeneralisedProblem:
        """Gather the rows. Those that the fixed effects separate tell nothing, and are left out."""
        held_densely(design, "A mixed GLM")
        plain = Fit.of(GLM(family, link), design)
        design, predictor = plain.working.without_separated_rows(plain.design), plain.working.main
        response, weights = design.response, design.weights
        random = RandomDesign.of(design, squares=weights.sum())
        structure = random.structure
        if family.is_binomial:
            check_outcomes_vary(random, response)
        if points and points > 1 and not structure.is_single:
            raise Error(
                "points= above 1 needs a single random effect, such as (1 | g). "
                "Leave it out, for Laplace's approximation."
            )

        columns = design.collect(lambda block: block.dot(plain.working.triangle), wide=True)
        gram = structure.gram(weights)
        # X can span a term only if it has a column for each level.
        if len(columns) >= min(term.levels.size for term in structure.terms):
            unit = np.linalg.inv(np.linalg.cholesky(columns * weights @ columns.T))
            check_not_fixed(random, gram, structure.tdot(unit @ columns * weights))
        # These columns are orthonormal in the plain fit's information. At this size a step of 1
        # moves the rows that inform the fit by about 1, however far out the other rows lie.
        eta = design.collect(lambda block: plain.linear(block)[0])
        size = np.sqrt(FamilyRows(family, link, response, eta, weights).information().sum())
        root = plain.working.triangle * size

        # The deviance lacks −2ℓ(saturated), which is a constant unless α is estimated.
        constant = 0.0 if has_alpha else -2 * plain.statistic("llf") - plain.statistic("deviance")
        rows = Observations(
            structure,
            columns * size,
            response,
            weights if design.schema.inputs.weightings else None,
            design.offset if design.offset.any() else None,
            family,
            link,
            constant,
            has_alpha,
        )
        # α is held as one more variance.
        widths = [term.width for term in structure.terms] + [1] * has_alpha
        start = Parameters.start(widths, np.linalg.solve(root, plain.working.coef), _STARTING_SCALE)
        return cls(
            random,
            identify(random, gram, nobs=None),
            predictor,
            root,
            len(response),
            LaplaceCriterion(rows, points or 1),
            start,
            plain.conventions,
            chooses_points=points is None,
        )

    def solve(self, maxiter: int) -> GeneralisedSolution:
        """Return the minimum, and the fixed effects there.

        As in lme4, their covariance comes from the Hessian in β and Σ together, with α held fixed.
        """
        criterion, is_single = self.criterion, self.random.structure.is_single
        if self.chooses_points and is_single:
            criterion, point = accurate_minimum(criterion, self.start, maxiter)
        else:
            point = lowest_minimum(criterion, self.start, self.rows, maxiter)
        at = point.parameters
        varied = np.arange(at.size)
        if self.criterion.rows.has_alpha:
            varied = np.delete(varied, at.spans[-1])
        whole = hessian(criterion, point)
        curvature = whole[np.ix_(varied, varied)]
        root = self.root @ free_root(curvature, at.units[varied], len(varied) - len(at.free))
        # The criterion is −2ℓ, so the covariance is twice its inverse Hessian.
        working = Working.of([self.predictor], self.root @ at.free, 2 * root @ root.T)
        bias = laplace_bias(point, whole) if self.chooses_points and not is_single else 0.0
        return GeneralisedSolution(point, working, criterion.points, bias)


def point_at(criterion: Criterion[P], parameters: Parameters) -> P:
    """Return the criterion at a fit's parameters, from which a further question starts."""
    point = criterion(parameters, None)
    if point is None:
        raise ConvergenceError("The likelihood cannot be computed at the estimates.")
    return point
