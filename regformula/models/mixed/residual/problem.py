"""From a design to the criterion with a covariance of the residuals, and on to its minimum."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from regformula.core.working import Working
from regformula.data.codes import is_nested
from regformula.data.values import Array
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.errors import ConvergenceError, DataError
from regformula.models.mixed.problems import LinearProblem
from regformula.models.mixed.residual.correlations import Spatial, correlation_of, derivatives
from regformula.models.mixed.residual.criterion import ResidualCriterion, ResidualPoint
from regformula.models.mixed.residual.terms import CorrelationTerm, ResidualTerms
from regformula.models.mixed.residual.variances import VarianceFunction, covariate_in
from regformula.models.mixed.structure import Partition, Structure, Term
from regformula.models.mixed.terms import RandomDesign
from regformula.numerics.dense import held_densely

# A variance function of the fitted values is refitted until no fitted value moves by more than this
# many residual standard deviations.
_SETTLED = 1e-7
# The limit on the number of such refits.
_MOST_ROUNDS = 200
# An eigenvalue of the standardised information below this marks a flat direction of the likelihood.
_FLAT = 1e-10
# A parameter with less than this share in a flat direction is not part of it.
_UNINVOLVED = 1e-4
# A residual variance counts as 0 if the variance from the random effects is this many times larger.
_VANISHING = 1e5
# The length of a trial step along a flat direction.
_PROBE = 1e-4
# A coefficient's variance depends on a flat direction if that step changes it by this share.
_UNCHANGED = 1e-6


@dataclass(frozen=True, eq=False)
class ResidualProblem:
    """A linear model, mixed or not, with the ``terms`` of its residuals.

    Attributes
    ----------
    plain : LinearProblem
        The same model with independent residuals.
    roots : ndarray or None
        The square roots of the weights, in the order of the correlation.
    """

    plain: LinearProblem
    terms: ResidualTerms
    criterion: ResidualCriterion
    function: VarianceFunction
    roots: Array | None

    @classmethod
    def of(
        cls, design: Design, reml: bool, terms: ResidualTerms, fitted: Array | None = None
    ) -> ResidualProblem:
        """Set up the criterion. ``fitted`` values, if needed, default to those of least squares."""
        rows = held_densely(design, "A model of the residuals' covariance")
        correlation = correlation_of(terms.correlation, design)
        plain, order = LinearProblem.of(design, reml), correlation.order
        if terms.correlation:
            _check_within_levels(terms.correlation, design, plain.random)

        def x_and_y(block: Block) -> Array:
            return np.vstack([block.dot(plain.root), block.target - block.dot(plain.coef)])

        columns = design.with_basis(plain.predictor.basis).collect(x_and_y, wide=True)
        covariate = covariate_in(rows, rows.response - columns[-1] if fitted is None else fitted)
        function = VarianceFunction.of(terms.variance, covariate)
        roots = None if rows.weights is None else np.sqrt(rows.weights)[order]
        criterion = ResidualCriterion(
            plain.criterion,
            _reordered(plain.random.structure, order, roots),
            np.ascontiguousarray(times(roots, columns[:, order])),
            correlation,
            function.columns(covariate[order]),
            rows.frequencies,
        )
        return cls(plain, terms, criterion, function, roots)

    def solved(self, design: Design, maxiter: int) -> tuple[ResidualProblem, ResidualPoint]:
        """Return the final problem and its minimum.

        As in nlme, a variance function of the fitted values holds them at those of the previous
        fit, so the problem changes from one round to the next.
        """
        problem, criterion, variance = self, self.criterion, self.terms.variance
        point = criterion.minimum(criterion.starts(), maxiter)
        if variance is None or variance.variables:
            return problem, point
        response = design.response[criterion.correlation.order]
        previous = criterion.columns[-1]
        for _ in range(_MOST_ROUNDS):
            residuals = point.residuals()
            if np.abs(residuals - previous).max() < _SETTLED * residuals.std():
                return problem, point
            previous = residuals
            fitted = response - residuals / times(self.roots, 1.0)
            function = VarianceFunction.of(variance, fitted)
            criterion = replace(criterion, covariates=function.columns(fitted))
            problem = replace(problem, criterion=criterion, function=function)
            point = criterion.minimum([point.parameters], maxiter)
        raise ConvergenceError(
            f"The fitted values in {variance.text} did not settle. Use a function of a "
            "column instead, or model a transformed response."
        )

    def working(self, point: ResidualPoint) -> Working:
        """Return the fixed effects at a point."""
        return self.plain.working(point)

    def natural(self, free: Array) -> Array:
        """Return the parameters of the correlation, and then of the variances, as reported."""
        _, phi, gamma = self.criterion.split(free)
        return np.append(self.criterion.correlation.natural(phi), self.function.natural(gamma))

    def vanishing_levels(self, point: ResidualPoint) -> Array:
        """Return the indices of the levels of ``by()`` whose residual variance is all but 0."""
        if self.function.kind != "by" or not self.criterion.structure.terms:
            return np.empty(0, dtype=np.intp)
        is_level = self.criterion.covariates[:, point.effect_ratios() > _VANISHING]
        levels = np.unique(np.arange(1, len(is_level) + 1) @ is_level).astype(np.intp)
        # If every level vanishes, none is special: the response is just measured very precisely.
        return levels if len(levels) < len(self.function.levels) else levels[:0]

    def unidentified(self, point: ResidualPoint) -> tuple[Array, int]:
        """Return which `natural` parameters are not identified, and the number of flat directions.

        Along a flat direction V does not change, so the information is singular.
        """
        free, span = point.parameters.free, point.parameters.free_span
        # The likelihood is also flat in the logarithm of a variance whose estimate is 0.
        if not len(free) or len(self.vanishing_levels(point)):
            return np.zeros(len(free), dtype=bool), 0
        # Standardise each parameter's information by what it would be if β and b were known.
        sizes = np.maximum(np.linalg.norm(point.shifts, axis=1), np.sqrt(np.finfo(float).tiny))
        values, vectors = np.linalg.eigh(point.information / sizes / sizes[:, None])
        flat = vectors[:, values < _FLAT]
        if not flat.size:
            return np.zeros(len(free), dtype=bool), 0
        rank_in_residuals, rank_in_effects = (
            int(np.count_nonzero(np.linalg.svdvals(part) > _UNINVOLVED))
            for part in (flat[span], flat[: span.start])
        )
        # The ranks add up to more if some flat direction needs parameters of both kinds.
        if rank_in_residuals + rank_in_effects > flat.shape[1]:
            raise DataError(
                f"The random effects cannot be told from {self.terms}, since both can give the "
                "same covariance, as (1 | id) and cs(1 | id) do. Keep one of the two."
            )
        slopes = derivatives(self.natural, free) / sizes[span, None]
        moves = np.abs(flat[span].T @ slopes).max(axis=0)
        is_unknown = moves > _UNINVOLVED * np.abs(slopes).max(axis=0)
        # An infinite range is a trend. It leaves the contrasts as they are, and gets a warning.
        if not isinstance(self.criterion.correlation, Spatial):
            self._check_standard_errors(point, flat.T / sizes)
        return is_unknown, rank_in_residuals

    def _check_standard_errors(self, point: ResidualPoint, directions: Array) -> None:
        """Raise if the coefficients' variances change in a direction that the data leave free."""
        for direction in directions:
            step = _PROBE * direction / np.abs(direction).max()
            moved = self.criterion(point.parameters.moved(step)) or point
            ratios = np.linalg.svdvals(np.linalg.solve(point.root, moved.root))
            if np.abs(ratios**2 * moved.scale / point.scale - 1).max() > _UNCHANGED:
                raise DataError(
                    f"The fixed effects leave nothing to estimate a part of {self.terms} from, "
                    "and the standard errors depend on it. That happens if each group, or the one "
                    "row of a level, has its own coefficient. Remove that term or the keyword. It "
                    "also happens if a series wanders like a random walk: model its differences."
                )


def _check_within_levels(term: CorrelationTerm, design: Design, random: RandomDesign) -> None:
    for group in random.present:
        if not (term.group and is_nested(design.group(term.text), design.group(group))):
            raise DataError(
                f"Rows that {term.text} correlates lie in different levels of {group}. Its groups "
                "must lie within those of every random term, so name such groups after the bar: "
                f"{group} itself, or a crossing as in {group}^id."
            )


def _reordered(structure: Structure, order: Array | slice, roots: Array | None) -> Structure:
    """Return Z in another order of the rows, times the roots of their weights."""
    levels = {t.levels: Partition(t.levels.labels[order], t.levels.size) for t in structure.terms}
    terms = [Term(levels[t.levels], times(roots, t.columns[:, order])) for t in structure.terms]
    return replace(structure, terms=terms)
