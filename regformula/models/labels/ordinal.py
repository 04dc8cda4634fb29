"""Cumulative link models for ordered labels: P(y ≤ j) = F(cut_j - xβ - offset).

A row of level j lies between two bounds, u = cut_j - η and l = cut_(j-1) - η, so that

    P = F(u) - F(l),    ∂ℓ/∂u = f(u) / P = a,    ∂ℓ/∂l = -f(l) / P = b,
    ∂²ℓ/∂u² = f′(u) / P - a²,    ∂²ℓ/∂l² = -f′(l) / P - b²,    ∂²ℓ/∂u∂l = -ab.

The likelihood is concave for all four links (McCullagh 1980, "Regression models for ordinal data";
Pratt 1981, "Concavity of the log likelihood").

So Newton's method, in `maximize`, finds its one maximum. It starts from the fit with no slopes, and
the standard errors come from the observed information at the end.

While fitting, η = xβ + offset keeps its intercept and the first cut is 0, since that frees the
columns of their origins. The intercept is then moved into the cuts. So the linear predictors
``eta`` have η in line 0, and cut j in line j for j ≥ 1. Levels and cuts are numbered from 0.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Unpack

import numpy as np
from scipy import special

from regformula import limits
from regformula.compat import twins
from regformula.core.capabilities import Comparable, Conventions
from regformula.core.fit import ROW_OPTIONS, Estimate, Fit
from regformula.core.maximum import check_method, maximize
from regformula.core.predictor import Predictor
from regformula.core.settings import DISCRETE_PREDICTION_COLUMNS
from regformula.core.working import Working
from regformula.data.values import Array
from regformula.design.block import Block, Stack, times
from regformula.design.design import Design
from regformula.design.request import Needs
from regformula.errors import choose
from regformula.expressions.levels import plain_text
from regformula.formula.terms import Formula, in_order
from regformula.inference.diagnostics.assumptions import Diagnostics, RobustTest, Test
from regformula.inference.hypotheses.score import is_simple_sample, score_test
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.labels.shared import (
    RESIDUALS,
    LevelProbabilities,
    level_totals,
    null_loglik,
)
from regformula.numerics.likelihood import Derivatives, Equation, RowLikelihood
from regformula.numerics.links import LINKS, Link
from regformula.records import record
from regformula.report.layout import MAXIMUM_LIKELIHOOD

# A bound this far out acts as an infinite one, but makes no NaN.
_FAR = 1e100
# The same for a bound that others are measured from, and which must not swamp them.
_FAR_ORIGIN = 2.0**11
# Singular values of the scaled information below this share of the largest count as zero.
_RANK_TOLERANCE = 1e-11


@model_function
def ordinal(formula: str, data: object, link: str = "logit", **options: Unpack[Options]) -> Model:
    """Make a regression for ordered labels, with P(y ≤ j) = F(cut_j - xβ), as in R's polr.

    The response is numbers, an ordered Categorical, or ``ordered(y, levels=[...])``. Text is never
    sorted into an order. The cuts take the place of the intercept, and are named ``low|high``.
    ``predict`` gives a column of probabilities for each level, and ``diagnostics`` tests whether
    the slopes are the same at every cut.

    Parameters
    ----------
    formula, data
    link : {"logit", "probit", "cloglog", "loglog"}
        The inverse of F. With the logit, the odds are proportional.
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> data = {"stars": [1, 1, 2, 3, 1, 2, 3, 3], "new": [0, 0, 0, 0, 1, 1, 1, 1]}
    >>> rf.ordinal("stars ~ new", data).fit().params.round(2).to_dict()
    {'new': 1.1, '1|2': 0.0, '2|3': 1.1}
    """
    choose("link", link, ["logit", "probit", "cloglog", "loglog"])
    return make_model(formula, data, Ordinal(LINKS[link]), options)


@dataclass(frozen=True)
class Ordinal:
    """The estimator of `ordinal`."""

    link: Link

    supports = ROW_OPTIONS

    def needs(self, formula: Formula) -> Needs:
        """Read the response as ordered. The cuts span the constant, whatever the formula says."""
        return Needs(replace(formula, terms=in_order([(), *formula.terms])), response="ordered")

    def fit(
        self, design: Design, method: str = "newton", maxiter: int | None = None, tol: float = 1.0
    ) -> Estimate:
        """Estimate β and the cuts."""
        check_method(method, tol)
        levels, totals = design.schema.outcomes, level_totals(design)
        cuts = [f"{low}|{high}" for low, high in itertools.pairwise(map(plain_text, levels))]
        # η has the design's columns and no name. Each later cut has a constant alone.
        equations = [Equation(), *map(Equation.constant, cuts[1:])]
        # With no slopes, F of each cut is the share of the rows at or below it.
        null_cuts = self.link.forward(totals.cumsum()[:-1] / totals.sum())
        # The first cut is held at 0, so η's intercept is minus it, and the others count from it.
        start = {"": -null_cuts[0]} | dict(zip(cuts[1:], null_cuts[1:] - null_cuts[0], strict=True))
        maximum = maximize(OrdinalRows(self.link), design, equations, [start], maxiter)
        statistics: dict[str, object] = {"method": "MLE"}
        if not design.schema.inputs.offsets:
            statistics["llnull"] = null_loglik(totals)
        reported = maximum.combined(_to_slopes_and_cuts(len(design.names), len(cuts)))
        return reported.estimate(
            name=f"Ordered{self.link.title}",
            names=[*design.names[1:], *cuts],
            link=self.link,
            statistics=statistics,
            notes=[
                f"P({design.schema.response} <= j) = F(cut_j - xb), with the {self.link.name} link."
            ],
            predictors={
                "mean": OrdinalProbabilities(self.link, levels),
                "cumprob": Cumulative(cuts, self.link),
                "linear": Cumulative(cuts, LINKS["identity"]),
            },
            capabilities=[
                MAXIMUM_LIKELIHOOD,
                RESIDUALS,
                twins.if_comparable(twins.ordinal, design, maximum.working),
                OrdinalDiagnostics(),
            ],
            conventions=Conventions(
                prediction_columns=DISCRETE_PREDICTION_COLUMNS,
                likelihood_of="probabilities",
                left_sides=(f"cut_j - {self.link.name}(P({design.schema.response} <= j))",),
                has_intercept_on_left=True,
            ),
            comparable=Comparable(("Ordinal", self.link.name)),
        )


def _to_slopes_and_cuts(columns: int, cuts: int) -> Array:
    """Return the matrix that gives β and the cuts, from the intercept, β and the later cuts."""
    matrix = np.eye(columns + cuts - 1)
    intercept, slopes, later_cuts = matrix[0], matrix[1:columns], matrix[columns:]
    return np.vstack([slopes, -intercept, later_cuts - intercept])


@dataclass(frozen=True)
class OrdinalRows(RowLikelihood):
    """The log-probability of a row's level. The predictors are η and each cut but the first."""

    link: Link

    def loglik(self, y: Array, eta: Array) -> Array:
        """Return ℓ."""
        return _BoundDerivatives.of(self.link, y, eta).loglik

    def derivatives(self, y: Array, eta: Array) -> Derivatives:
        """Return ℓ with its derivatives in η and in the cuts, from those in the two bounds."""
        at, cuts = _BoundDerivatives.of(self.link, y, eta), range(1, len(eta))
        in_cuts, hessian = at.in_cuts(y, cuts)
        # A rise of η lowers both bounds, so ∂/∂η = −∂/∂u − ∂/∂l.
        in_eta = -at.upper - at.lower
        eta_upper = -at.upper_upper - at.upper_lower
        eta_lower = -at.lower_lower - at.upper_lower
        hessian[0, 0] = -eta_upper - eta_lower
        for j in cuts:
            hessian[0, j] = eta_upper * (y == j) + eta_lower * (y == j + 1)
        return Derivatives(at.loglik, [in_eta, *in_cuts], hessian)

    def margins(self, y: Array, eta: Array) -> Array:
        """Return the bounds u and l, by which separation is judged.

        The top level has no u, and the bottom one no l.
        """
        none = np.zeros(len(y))
        bounds, codes = np.vstack([none, _bounds(eta), none]), y.astype(np.intp)
        return np.take_along_axis(bounds, np.array([codes + 1, codes]), axis=0)


class _BoundDerivatives(NamedTuple):
    """ℓ, and its first and second derivatives in the upper and the lower bound."""

    loglik: Array
    upper: Array
    lower: Array
    upper_upper: Array
    lower_lower: Array
    upper_lower: Array

    @classmethod
    def of(cls, link: Link, y: Array, eta: Array) -> _BoundDerivatives:
        """Evaluate the equations of the module's head. ``y`` has each row's level."""
        # The cuts are the same in all rows. The bottom and top levels have a bound at infinity.
        cuts, levels = np.concatenate([[-_FAR, 0], eta[1:, 0], [_FAR]]), y.astype(np.intp)
        upper, lower = cuts.take(levels + 1) - eta[0], cuts.take(levels) - eta[0]
        # F is the inverse link, so its slope is the density f, and its curvature is f′.
        probability = _probability_between(link, lower, upper)
        a, b = link.slope(upper) / probability, -link.slope(lower) / probability
        upper_upper = link.curvature(upper) / probability - a * a
        lower_lower = -link.curvature(lower) / probability - b * b
        return cls(np.log(probability), a, b, upper_upper, lower_lower, -a * b)

    def in_cuts(self, y: Array, cuts: range) -> tuple[list[Array], dict[tuple[int, int], Array]]:
        """Return the derivatives in some cuts. Cut j is above level j, and below level j + 1."""
        score, hessian = [], {}
        for j in cuts:
            is_upper, is_lower = y == j, y == j + 1
            score.append(self.upper * is_upper + self.lower * is_lower)
            hessian[j, j] = self.upper_upper * is_upper + self.lower_lower * is_lower
            if j + 1 in cuts:
                hessian[j, j + 1] = self.upper_lower * is_lower
        return score, hessian


def _probability_between(link: Link, lower: Array, upper: Array) -> Array:
    """Return F(u) - F(l) as F(u) (1 - F(l)) - F(l) (1 - F(u)), which is accurate in both tails."""
    (below_upper, above_upper), (below_lower, above_lower) = link.tails(upper), link.tails(lower)
    return np.asarray(below_upper * above_lower - below_lower * above_upper)


def _bounds(eta: Array) -> Array:
    """Return cut_j - η, with a line for each cut."""
    return np.vstack([-eta[0], eta[1:] - eta[0]])


def _bounds_at_limits(working: Working, stack: Stack) -> Array:
    """Return `_bounds` of some rows. Under separation they may be finite where η is not."""
    return working.combinations(stack, _bounds(np.eye(len(working.predictors))))


@record("ordinal.probabilities")
@dataclass(frozen=True)
class OrdinalProbabilities(LevelProbabilities):
    """P(y = j) for each level."""

    distribution: Link
    outcomes: Sequence[Hashable]

    def at_limits(self, eta: Array, working: Working, stack: Stack) -> Array:
        """Return the predictors, or under separation finite ones with the same probabilities."""
        if not working.is_separated:
            return eta
        bounds = np.clip(_bounds_at_limits(working, stack), -_FAR_ORIGIN, _FAR_ORIGIN)
        return np.vstack([-bounds[0], bounds[1:] - bounds[0]])

    def values(self, eta: Array) -> Array:
        """Return the probabilities."""
        far = np.full(eta.shape[1], _FAR)
        bounds = np.vstack([-far, _bounds(eta), far])
        with np.errstate(over="ignore"):
            return _probability_between(self.distribution, bounds[:-1], bounds[1:])

    def gradient(self, eta: Array) -> Array:
        """Return the derivatives of F(u) - F(l)."""
        return _by_level(self.distribution.slope(_bounds(eta)))

    def curvature(self, eta: Array, direction: Array) -> Array:
        """Return how `gradient` changes as ``eta`` moves along ``direction``."""
        return _by_level(self.distribution.curvature(_bounds(eta)) * _bounds(direction))


def _by_level(in_bounds: Array) -> Array:
    """Turn derivatives of P(y ≤ j) in its bound into those of P(y = j) in each predictor."""
    cumulative = in_bounds[:, None] * _bounds(np.eye(len(in_bounds)))[:, :, None]
    return np.asarray(np.diff(cumulative, axis=0, prepend=0, append=0))


@record("ordinal.cumulative")
@dataclass(frozen=True)
class Cumulative(Predictor):
    """P(y ≤ j) for each cut, through a link; with the identity, cut_j - xβ itself."""

    outcomes: Sequence[Hashable]
    link: Link

    def at_limits(self, eta: Array, working: Working, stack: Stack) -> Array:
        """Return the predictors as `OrdinalProbabilities` does."""
        return OrdinalProbabilities(self.link, ()).at_limits(eta, working, stack)

    def index(self, eta: Array) -> Array:
        """Return cut_j - η."""
        bounds = _bounds(eta)
        return np.where(np.abs(bounds) > _FAR_ORIGIN / 2, np.copysign(np.inf, bounds), bounds)

    def index_gradient(self, eta: Array) -> Array:
        """Return -1 for η, and 1 for the cut."""
        of_bounds = _bounds(np.eye(len(eta)))[:, :, None]
        return np.broadcast_to(of_bounds, (len(eta), *eta.shape))


class OrdinalDiagnostics(Diagnostics):
    """The check that the slopes are the same at every cut."""

    def tests(self, fit: Fit, lags: int) -> dict[str, Test]:
        """Return the score test."""
        name = "Proportional odds" if fit.link.name == "logit" else "Equal slopes"
        return {name: RobustTest(*_equal_slopes(fit), "Do the slopes differ from cut to cut?")}


def _equal_slopes(fit: Fit) -> tuple[float, float, float]:
    """Return the score test of one β against a β_j for each cut: χ², df and the p-value."""
    working, design, link = fit.working, fit.design, fit.link
    cuts, width = len(working.predictors), len(design.basis.kept)
    df = (cuts - 1) * (width - 1)
    if not df or cuts * width > limits.COLUMNS or working.is_separated:
        return np.nan, df, np.nan

    # In the larger model, each cut's bound is a linear predictor with all the columns.
    def derivatives(block: Block) -> tuple[Stack, Array, dict[tuple[int, int], Array]]:
        y, weights = block.response, block.rows.weights
        with np.errstate(all="ignore"):
            at = _BoundDerivatives.of(link, y, fit.linear(block))
            score, hessian = at.in_cuts(y, range(cuts))
        weighted = {pair: times(weights, h) for pair, h in hessian.items()}
        return Stack(block, [design.basis] * cuts), times(weights, np.array(score)), weighted

    def sums(block: Block) -> tuple[Array, Array]:
        stack, score, hessian = derivatives(block)
        return stack.tdot(score), -stack.cross(hessian)

    score, information = design.reduce(sums)
    sizes = np.sqrt(information.diagonal())
    sizes[sizes == 0] = 1
    information = information / sizes / sizes[:, None]
    if not is_simple_sample(fit):
        # Each row's part in one Newton step of the differences between neighbouring cuts' slopes.
        scores = design.collect(lambda block: Stack.dense(*derivatives(block)[:2]), wide=True)
        inverse = np.linalg.pinv(information, _RANK_TOLERANCE) / sizes / sizes[:, None]
        steps = (inverse @ scores).reshape(cuts, width, -1)
        contributions = np.diff(steps[:, 1:], axis=0).reshape(df, -1).T
        return score_test(fit, design.held("A robust score test"), contributions)
    # χ² = s'I⁻¹s, on as many degrees of freedom as the larger model adds.
    solution, _, rank, _ = np.linalg.lstsq(information, score / sizes, rcond=_RANK_TOLERANCE)
    chi2, df = float(score / sizes @ solution), int(rank) - working.rank
    return chi2, df, float(special.chdtrc(df, chi2))
