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

# A variance function of the fitted values is fitted again until they move by less than this many
# standard deviations of a residual,
_SETTLED = 1e-7
# but no more often than this.
_MOST_ROUNDS = 200
# An eigenvalue of the standardised information below this is that of a flat direction.
_FLAT = 1e-10
# A parameter with less than this share in a flat direction is not part of it.
_UNINVOLVED = 1e-4
# A residual variance is at its bound of 0 if that of the random effects is this many times more.
_VANISHING = 1e5
# The length of a trial step along such a direction.
_PROBE = 1e-4
# A variance that it changes by more than this share depends on that direction.
_UNCHANGED = 1e-6


@dataclass(frozen=True, eq=False)
class ResidualProblem:
    """A linear model, mixed or not, with the ``terms`` of its residuals.

    Attributes
    ----------
    plain : LinearProblem
        The same with independent residuals.
    roots : ndarray or None
        The roots of the weights, in the order of the correlation.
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
        """Write out the rows. A function of the ``fitted`` values starts from least squares."""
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
        """Return the minimum, and the problem that it is of.

        As in nlme, a function of the fitted values takes those of the last fit as given.
        """
        problem, criterion = self, self.criterion
        point = criterion.minimum(criterion.starts(), maxiter)
        if self.terms.variance is None or self.terms.variance.variables:
            return problem, point
        order, roots, before = criterion.correlation.order, self.roots, criterion.columns[-1]
        response = design.response[order]
        for _ in range(_MOST_ROUNDS):
            residuals = point.residuals()
            if np.abs(residuals - before).max() < _SETTLED * residuals.std():
                return problem, point
            fitted, before = response - residuals / times(roots, 1.0), residuals
            function = VarianceFunction.of(self.terms.variance, fitted)
            criterion = replace(criterion, covariates=function.columns(fitted))
            problem = replace(problem, criterion=criterion, function=function)
            point = criterion.minimum([point.parameters], maxiter)
        raise ConvergenceError(
            f"The fitted values in {self.terms.variance.text} did not settle. Use a function of a "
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
        """Return the numbers of the levels of ``by()`` that the random effects explain wholly."""
        if self.function.kind != "by" or not self.criterion.structure.terms:
            return np.empty(0, dtype=np.intp)
        is_level = self.criterion.covariates[:, point.effect_ratios() > _VANISHING]
        levels = np.unique(np.arange(1, len(is_level) + 1) @ is_level).astype(np.intp)
        # If that is all of them, the response is only measured very precisely.
        return levels if len(levels) < len(self.function.levels) else levels[:0]

    def unidentified(self, point: ResidualPoint) -> tuple[Array, int]:
        """Return which of the `natural` parameters the data leave free, and in how many directions.

        Those are the directions in which the information is singular, since V does not change.
        """
        free, span = point.parameters.free, point.parameters.free_span
        # Towards a variance of 0 the likelihood is flat in its logarithm, yet that is its estimate.
        if not len(free) or len(self.vanishing_levels(point)):
            return np.zeros(len(free), dtype=bool), 0
        # Each is measured against what it would be if β and b were known.
        sizes = np.maximum(np.linalg.norm(point.shifts, axis=1), np.sqrt(np.finfo(float).tiny))
        values, vectors = np.linalg.eigh(point.information / sizes / sizes[:, None])
        flat = vectors[:, values < _FLAT]
        if not flat.size:
            return np.zeros(len(free), dtype=bool), 0
        own, of_effects = (
            int(np.count_nonzero(np.linalg.svdvals(part) > _UNINVOLVED))
            for part in (flat[span], flat[: span.start])
        )
        if own + of_effects > flat.shape[1]:
            raise DataError(
                f"The random effects cannot be told from {self.terms}, since both can give the "
                "same covariance, as (1 | id) and cs(1 | id) do. Keep one of the two."
            )
        slopes = derivatives(self.natural, free) / sizes[span, None]
        moves = np.abs(flat[span].T @ slopes).max(axis=0)
        is_unknown = moves > _UNINVOLVED * np.abs(slopes).max(axis=0)
        # An infinite range is a trend. It leaves the contrasts as they are, and gets a warning.
        if not isinstance(self.criterion.correlation, Spatial):
            self._check_errors_are_known(point, flat.T / sizes)
        return is_unknown, own

    def _check_errors_are_known(self, point: ResidualPoint, directions: Array) -> None:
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
