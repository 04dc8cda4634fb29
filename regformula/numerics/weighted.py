"""The weighted solve: the one thing that a GLM's iteration asks of its design.

Given each row's score s and information λ about its linear predictor η, Newton's step is the
weighted regression of s / λ on the columns. For η = Wβ, with Λ = diag(λ), that is

    Δβ = (W'ΛW)⁻¹ W's.

For η = Wβ + Dα, where D has the dummies of absorbed factors, first regress W and s / λ on D:

    B = (D'ΛD)⁻ D'ΛW,    γ = (D'ΛD)⁻ D's.

The columns W̃ = W - DB are within the factors under these weights, and

    Δβ = (W̃'ΛW̃)⁻¹ W̃'s,    Δα = γ - B Δβ,    W̃'ΛW̃ = W'ΛW - (D'ΛW)'B,    W̃'s = W's - B'D's.

So one pass over the rows gives the step, with or without factors. See Bergé (2018), "Efficient
estimation of maximum likelihood models with multiple fixed-effects", for the model.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.errors import ConvergenceError
from regformula.numerics.dummies import Dummies, NormalEquations
from regformula.numerics.factorization import inverse_root
from regformula.numerics.newton import ROUNDING_OF_DECREMENT, Point
from regformula.numerics.projection import TOLERANCE, block_length, level_sums

# Far from the optimum, B and γ need only this relative accuracy. Nearer, their error is this share
# of the distance that is left, which keeps the convergence quadratic (Dembo, Eisenstat and
# Steihaug 1982, "Inexact Newton methods").
_ROUGH, _FORCING = 1e-3, 1e-2
# A damped level steps by about this much at most, plus this share of its effect.
_REACH, _FURTHER_REACH = 4.0, 0.5


class Terms(NamedTuple):
    """A block's deviance, and each of its rows' s and λ. None stands for λ = 1."""

    deviance: float
    score: Array
    information: Array | None


@dataclass(frozen=True, eq=False)
class Columns:
    """η = Wβ, for the working columns W of a design."""

    design: Design

    def predictor(self, coef: Array) -> Callable[[Block], Array]:
        """Return the function that gives η in a block, without the offset."""
        return lambda block: block.dot(coef)

    def solve(
        self, coef: Array, terms: Callable[[Block], Terms], wide: bool = False
    ) -> Point | None:
        """Return the point with these terms, or None if they give no step.

        ``wide`` is as for `Design.reduce`.
        """
        deviance, score, moments = self.design.reduce(lambda b: _sums(b, terms(b)), wide)
        information = moments.matrix(self.design.basis.slots)[:-1, :-1]
        root = inverse_root(information) if np.isfinite(deviance + information.trace()) else None
        return None if root is None else Point(coef, float(deviance), score, information, root)


def _sums(block: Block, terms: Terms) -> tuple[Any, ...]:
    with np.errstate(all="ignore"):
        return terms.deviance, block.tdot(terms.score), block.moments(terms.information)


@dataclass(frozen=True, eq=False)
class AbsorbedPoint(Point):
    """A point whose ``coef`` has β and then α. The score and information are those of W̃.

    Attributes
    ----------
    regressions : ndarray
        B, with a row for each level of each factor.
    level_step, level_score, level_information : ndarray
        γ, D's and the diagonal of D'ΛD.
    """

    regressions: Array
    level_step: Array
    level_score: Array
    level_information: Array

    @property
    def step(self) -> Array:
        """Δβ and then Δα."""
        change = super().step
        return np.concatenate([change, self.level_step - self.regressions @ change])

    @property
    def decrement(self) -> float:
        """By how much that step should lower the deviance."""
        return super().decrement + float(self.level_score @ self.level_step)

    @property
    def rounding(self) -> float:
        """The decrement that rounding error alone may cause."""
        diagonal = np.concatenate([self.information.diagonal(), self.level_information])
        return float(ROUNDING_OF_DECREMENT * (diagonal @ self.coef**2))


@dataclass(frozen=True, eq=False)
class ColumnsAndFactors(Columns):
    """η = Wβ + Dα. The coefficients are β, and then each factor's α.

    A level whose rows are all far out in a tail has next to no information, and its step would be
    so long that halving it would stop all others too. If ``is_damped``, such a level gets a ridge,
    as in Levenberg's method. That needs an η without units, and vanishes with the level's score.
    """

    dummies: Dummies
    is_damped: bool = False

    def split(self, coef: Array) -> tuple[Array, list[Array]]:
        """Return β, and each factor's α."""
        width = len(self.design.basis.kept)
        return coef[:width], self.dummies.by_factor(coef[width:])

    def predictor(self, coef: Array) -> Callable[[Block], Array]:
        """Return the function that gives η in a block, without the offset."""
        slopes, effects = self.split(coef)

        def eta(block: Block) -> Array:
            values = block.dot(slopes)
            for effect, codes in zip(effects, block.rows.cells, strict=True):
                values += effect.take(codes)
            return values

        return eta

    def solve(
        self, coef: Array, terms: Callable[[Block], Terms], wide: bool = False
    ) -> AbsorbedPoint | None:
        """Return the point with these terms, or None if they give no step."""
        design, dummies = self.design, self.dummies

        def sums(block: Block) -> tuple[Any, ...]:
            own = terms(block)
            totals = level_sums(block, dummies, own.information)
            weights = np.ones(block.size) if own.information is None else own.information
            counts = []
            for total, codes in zip(totals, block.rows.cells, strict=True):
                # The sums of the score take the place of the response's.
                total[:, -1] = np.bincount(codes, own.score, len(total))
                counts.append(np.bincount(codes, weights, len(total)))
            return *_sums(block, own), totals, np.concatenate(counts), [weights]

        reduced = design.reduce(sums, wide, least=block_length(design, dummies))
        deviance, score, moments, totals, counts, weights = reduced
        gram = moments.matrix(design.basis.slots)[:-1, :-1]
        if not np.isfinite(deviance + gram.trace() + totals[0].sum()):
            return None
        weights, stacked = np.concatenate(weights), np.vstack(totals)
        # The observed information may be negative.
        if counts.min() < 0 or (gram.diagonal() < 0).any():
            return None
        if self.is_damped:
            reach = _REACH + _FURTHER_REACH * np.abs(coef[len(score) :])
            counts = np.maximum(counts, np.abs(stacked[:, -1]) / reach)
        equations = NormalEquations(dummies, weights, dummies.by_factor(counts))
        try:
            tolerances = _tolerances(deviance, gram, stacked[:, -1], counts)
            solved = np.vstack(equations.solve(totals, tolerances))
        except ConvergenceError:
            return None
        regressions, level_step, level_score = solved[:, :-1], solved[:, -1], stacked[:, -1]
        information = gram - stacked[:, :-1].T @ regressions
        root = inverse_root(information)
        if root is None or level_score @ level_step < 0:
            return None
        score = score - level_score @ regressions
        levels = regressions, level_step, level_score, counts
        return AbsorbedPoint(coef, float(deviance), score, information, root, *levels)


def _tolerances(deviance: float, gram: Array, level_score: Array, counts: Array) -> Array:
    """Return the errors allowed in the regressions of the columns and, last, of the score."""
    occupied = counts > 0
    # What the levels would gain if each stepped alone tells how far the optimum is.
    gain = float(level_score[occupied] @ (level_score[occupied] / counts[occupied]))
    distance = np.sqrt(gain / deviance) if deviance > 0 else 0.0
    accuracy = np.clip(_FORCING * distance, TOLERANCE, _ROUGH)
    of_score = max(accuracy * np.sqrt(gain), TOLERANCE * np.sqrt(abs(deviance)))
    return np.append(accuracy * np.sqrt(gram.diagonal()), of_score)
