"""The multinomial logit: log(p_k / p_reference) = η_k = Xβ_k, for each other level k.

With y_k = 1 in the rows of level k and 0 elsewhere, a row has

    p_k = exp(η_k) / (1 + Σ exp(η_j)),    ℓ = Σ y_k η_k - log(1 + Σ exp(η_j)),
    ∂ℓ/∂η_k = y_k - p_k,                  ∂²ℓ/∂η_j∂η_k = p_j p_k - [j = k] p_k.

The likelihood is concave (Agresti 2013, "Categorical Data Analysis", section 8.1). Newton's
method, in `maximize`, starts from the fit in which each level has its share of the rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Unpack

import numpy as np

from regformula.compat import twins
from regformula.core.capabilities import Comparable, Conventions
from regformula.core.fit import Estimate
from regformula.core.maximum import check_method, maximize
from regformula.core.predictor import Predictor
from regformula.core.settings import DISCRETE_PREDICTION_COLUMNS
from regformula.core.working import Working
from regformula.data.values import Array
from regformula.design.block import Stack
from regformula.design.design import Design
from regformula.design.request import Needs
from regformula.errors import DataError, listing
from regformula.expressions.levels import plain_text
from regformula.formula.terms import Formula
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.labels.shared import (
    RESIDUALS,
    LevelProbabilities,
    level_totals,
    null_loglik,
    rest_of,
)
from regformula.numerics.likelihood import Derivatives, Equation, QuickScore
from regformula.records import record
from regformula.report.layout import MAXIMUM_LIKELIHOOD

# A level whose linear predictor is this far below another's has probability 0.
_FAR = 800.0


@model_function
def mnlogit(
    formula: str, data: object, reference: Hashable = None, **options: Unpack[Options]
) -> Model:
    """Make a multinomial logit, for a response of labels with no order.

    ``params`` has a column for each level but the reference, as in statsmodels, and ``predict``
    a column of probabilities for each level. There is no offset.

    Parameters
    ----------
    formula, data
    reference : label, optional
        The level that the others are compared with. By default, the first.
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> penguins = rf.datasets.load("penguins")
    >>> res = rf.mnlogit("species ~ body_mass_g", penguins, reference="Gentoo").fit()
    >>> res.predict({"body_mass_g": [4500]}).round(2).to_dict("list")
    {'Adelie': [0.29], 'Chinstrap': [0.15], 'Gentoo': [0.56]}
    """
    return make_model(formula, data, Multinomial(reference), options)


@dataclass(frozen=True)
class Multinomial:
    """The estimator of `mnlogit`."""

    reference: Hashable = None

    supports = frozenset(["weights", "freq_weights"])

    def needs(self, formula: Formula) -> Needs:
        """Read the response as labels."""
        return Needs(formula, response="labels")

    def fit(
        self, design: Design, method: str = "newton", maxiter: int | None = None, tol: float = 1.0
    ) -> Estimate:
        """Estimate the β_k."""
        check_method(method, tol)
        response, levels = design.schema.response, design.schema.outcomes
        reference, totals = self._code_of_reference(response, levels), level_totals(design)
        others = [level for k, level in enumerate(levels) if k != reference]
        names = list(map(plain_text, levels))
        base = f"{response} = {names.pop(reference)}"
        equations = [Equation(f"{response}={name}") for name in names]
        log_odds = np.log(np.delete(totals, reference) / totals[reference])
        start = dict(zip([equation.name for equation in equations], log_odds, strict=True))
        maximum = maximize(MultinomialRows(reference), design, equations, [start], maxiter)
        recipe = partial(twins.multinomial, reference=reference)
        return maximum.estimate(
            name="MNLogit",
            link="logit",
            statistics={"method": "MLE", "llnull": null_loglik(totals)},
            notes=[f"The coefficients are log odds against {base}."],
            predictors={
                "mean": MultinomialProbabilities(reference, levels),
                # statsmodels predicts a column for the reference, but has none in fittedvalues.
                "linear": LogOdds(levels, reference),
                "log-odds": LogOdds(others),
            },
            capabilities=[
                MAXIMUM_LIKELIHOOD,
                RESIDUALS,
                twins.if_comparable(recipe, design, maximum.working),
            ],
            conventions=Conventions(
                "log-odds",
                DISCRETE_PREDICTION_COLUMNS,
                likelihood_of="probabilities",
                outcomes=tuple(names),
                left_sides=tuple(f"log(P({response} = {k}) / P({base}))" for k in names),
            ),
            comparable=Comparable("MNLogit"),
        )

    def _code_of_reference(self, response: str | None, levels: list[Hashable]) -> int:
        if self.reference is None:
            return 0
        if self.reference not in levels:
            raise DataError(
                f"The reference {self.reference!r} is not a level of {response} in the fitted "
                f"rows. Choose from {listing(levels)}."
            )
        return levels.index(self.reference)


@dataclass(frozen=True)
class MultinomialRows(QuickScore):
    """The log-probability of a row's level. ``reference`` is the code of that level."""

    reference: int

    def loglik(self, y: Array, eta: Array) -> Array:
        """Return ℓ."""
        return self.derivatives(y, eta).loglik

    def derivatives(self, y: Array, eta: Array) -> Derivatives:
        """Return ℓ with its derivatives."""
        p, largest, total = _probabilities(eta)
        observed = self._indicators(y, len(eta))
        hessian = {(k, k): p[k] * (p[k] - 1) for k in range(len(p))}
        for j, k in itertools.combinations(range(len(p)), 2):
            hessian[j, k] = p[j] * p[k]
        loglik = np.einsum("kn,kn->n", observed, eta) - largest - np.log(total)
        return Derivatives(loglik, observed - p, hessian)

    def score(self, y: Array, eta: Array) -> Array:
        """Return y_k - p_k."""
        p, _, _ = _probabilities(eta)
        return np.asarray(self._indicators(y, len(eta)) - p)

    def margins(self, y: Array, eta: Array) -> Array:
        """Return by how much the predictor of a row's own level exceeds that of each level."""
        own = (self._indicators(y, len(eta)) * eta).sum(axis=0)
        return np.vstack([own, own - eta])

    def _indicators(self, y: Array, size: int) -> Array:
        """Return y_k, with a line for each level but the reference."""
        codes = np.delete(np.arange(size + 1.0), self.reference)
        return np.asarray(y == codes[:, None], dtype=float)


def _probabilities(eta: Array) -> tuple[Array, Array, Array]:
    """Return p_k, the largest predictor m, and the sum of exp(η - m) over all levels."""
    # Taking away the largest predictor keeps the exponentials from overflowing.
    largest = np.maximum(eta.max(axis=0), 0)
    p = np.exp(eta - largest)
    total = p.sum(axis=0) + np.exp(-largest)
    p /= total
    return p, largest, total


@record("mnlogit.probabilities")
@dataclass(frozen=True)
class MultinomialProbabilities(LevelProbabilities):
    """p_k for each level, the reference among them."""

    reference: int
    outcomes: Sequence[Hashable]

    def at_limits(self, eta: Array, working: Working, stack: Stack) -> Array:
        """Return the predictors, or under separation finite ones with the same probabilities."""
        if not working.is_separated:
            return eta
        # p_k = 1 / Σ_j exp(η_j - η_k), and a difference can be finite where its terms are not.
        levels = np.eye(len(self.outcomes), len(self.outcomes) - 1, -1)
        gaps = np.array([working.combinations(stack, levels - own) for own in levels])
        is_beaten = (gaps == np.inf).any(axis=1)
        with np.errstate(all="ignore"):
            logs = np.where(is_beaten, -_FAR, -np.logaddexp.reduce(gaps, axis=1))
        return np.asarray(logs[1:] - logs[0])

    def values(self, eta: Array) -> Array:
        """Return the probabilities."""
        eta = np.insert(eta, self.reference, 0, axis=0)
        odds = np.exp(eta - eta.max(axis=0))
        return np.asarray(odds / odds.sum(axis=0))

    def gradient(self, eta: Array) -> Array:
        """Return ∂p_j/∂η_k = p_j ([j = k] - p_k)."""
        p = self.values(eta)
        gradient, levels = -p[:, None] * p, np.arange(len(p))
        gradient[levels, levels] = p * rest_of(p)
        return np.delete(gradient, self.reference, axis=1)

    def curvature(self, eta: Array, direction: Array) -> Array:
        """Return how `gradient` changes as ``eta`` moves along ``direction``."""
        p, moves = self.values(eta), np.insert(direction, self.reference, 0, axis=0)
        change, levels = p * (moves - (p * moves).sum(axis=0)), np.arange(len(p))
        curvature = -change[:, None] * p - p[:, None] * change
        curvature[levels, levels] += change
        return np.asarray(np.delete(curvature, self.reference, axis=1))


@record("mnlogit.log-odds")
@dataclass(frozen=True)
class LogOdds(Predictor):
    """η_k for each level. Given its position, the ``reference`` is among them, at 0."""

    outcomes: Sequence[Hashable]
    reference: int | None = None

    def index(self, eta: Array) -> Array:
        """Return the linear predictors."""
        return eta if self.reference is None else np.insert(eta, self.reference, 0, axis=0)

    def index_gradient(self, eta: Array) -> Array:
        """Return 1 for each level's own linear predictor."""
        own = self.index(np.eye(len(eta)))
        return np.broadcast_to(own[:, :, None], (len(own), *eta.shape))
