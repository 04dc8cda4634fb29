"""A GLM's deviance as a function of its coefficients, with the weighted solve for Newton's step.

The family gives each row's deviance, and its score s and information λ about the linear predictor η
(see `families`). Newton's step is the weighted regression of s / λ on the columns. For η = Wβ, with
Λ = diag(λ), that is

    Δβ = (W'ΛW)⁻¹ W's.

For η = Wβ + Dα, where D has the dummies of absorbed factors, first regress W and s / λ on D:

    B = (D'ΛD)⁻ D'ΛW,    γ = (D'ΛD)⁻ D's.

The columns W̃ = W - DB are within the factors under these weights, and

    Δβ = (W̃'ΛW̃)⁻¹ W̃'s,    Δα = γ - B Δβ,    W̃'ΛW̃ = W'ΛW - (D'ΛW)'B,    W̃'s = W's - B'D's.

So one pass over the rows gives the step, with or without factors. See Bergé (2018), "Efficient
estimation of maximum likelihood models with multiple fixed-effects", for the model.

Firth's penalty is Jeffreys' prior: the deviance less log det(W'ΛW), where Λ has the expected
information. With the leverage h of each row, it adds h λ' / 2λ to the row's score (Firth 1993,
"Bias reduction of maximum likelihood estimates").
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from regformula.data.values import Array, quotient
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.errors import ConvergenceError
from regformula.numerics.absorbed.projection import (
    TOLERANCE,
    Dummies,
    NormalEquations,
    block_length,
    level_sums,
)
from regformula.numerics.glm.families import Family, FamilyRows
from regformula.numerics.linear_algebra import inverse_root
from regformula.numerics.links import Link
from regformula.numerics.newton import ROUNDING_OF_DECREMENT, Point

# Far from the optimum, B and γ need only this relative accuracy.
_ROUGH = 1e-3
# Nearer, their error is this share of the distance that is left, which keeps the convergence
# quadratic (Dembo, Eisenstat and Steihaug 1982, "Inexact Newton methods").
_FORCING = 1e-2
# A damped level steps by about this much at most,
_LONGEST_STEP = 4.0
# plus this share of its effect.
_LONGEST_STEP_SHARE = 0.5


@dataclass(frozen=True, eq=False)
class GlmLikelihood:
    """The objective of a GLM.

    Attributes
    ----------
    dummies : Dummies, optional
        Absorbed factors, whose effects follow the other coefficients.
    tally : callable, optional
        Further sums over a block for each pass to take along, which spares a pass at the estimate.
    """

    design: Design
    family: Family
    link: Link
    firth: bool = False
    dummies: Dummies | None = None
    tally: Callable[[Block, FamilyRows], Array] | None = None

    @property
    def columns(self) -> GlmColumns:
        """What the coefficients multiply."""
        if self.dummies is None:
            return GlmColumns(self.design)
        return ColumnsAndFactors(self.design, self.dummies, is_damped=self.link.power is None)

    def fitted(self, coef: Array) -> Callable[[Block], FamilyRows]:
        """Return the function that evaluates the family on a block."""
        family, link, predictor = self.family, self.link, self.columns.predictor(coef)

        def at(block: Block) -> FamilyRows:
            eta, rows = predictor(block), block.rows
            if rows.offset is not None:
                eta += rows.offset
            with np.errstate(all="ignore"):
                return FamilyRows(family, link, block.response, eta, rows.weights)

        return at

    def __call__(self, coef: Array) -> Point | None:
        """Return the objective, or None where the coefficients are not valid."""
        if self.firth:
            return self._penalised(coef)
        point = self.point(coef, observed=True)
        # Far from the optimum only the expected information is sure to be positive.
        if point is None and not self.family.is_natural(self.link):
            return self.point(coef, observed=False)
        return point

    def point(self, coef: Array, observed: bool) -> Point | None:
        """Return the unpenalised objective, with the observed or the expected information."""
        fitted = self.fitted(coef)

        def terms(block: Block) -> RowTerms:
            at = fitted(block)
            with np.errstate(all="ignore"):
                tally = self.tally(block, at) if self.tally else 0.0
                return RowTerms(_deviance(at), at.score, at.information(observed), tally)

        return self.columns.solve(coef, terms)

    def score(self, coef: Array) -> Array | None:
        """Return W's alone, which costs a fraction of a `point`, or None if it is not finite."""
        fitted = self.fitted(coef)

        def of_block(block: Block) -> Array:
            with np.errstate(all="ignore"):
                return block.tdot(fitted(block).score)

        with np.errstate(all="ignore"):
            score = self.design.reduce(of_block)
            return score if np.isfinite(score @ score) else None

    def _penalised(self, coef: Array) -> Point | None:
        plain, fitted = self.point(coef, observed=False), self.fitted(coef)
        if plain is None:
            return None
        root = plain.root
        point = self.columns.solve(coef, lambda b: _firth_terms(b, fitted(b), root), wide=True)
        if point is None:
            return None
        return replace(point, deviance=point.deviance + 2 * np.log(root.diagonal()).sum())


class RowTerms(NamedTuple):
    """A block's deviance and tally, and each of its rows' s and λ. None stands for λ = 1."""

    deviance: float
    score: Array
    information: Array | None
    tally: Array | float = 0.0


def _deviance(at: FamilyRows) -> float:
    if at.link.needs_positive and not at.eta.min() > 0:
        return np.inf
    return float(at.deviance.sum())


def firth_factors(block: Block, at: FamilyRows, root: Array) -> tuple[Array, Array]:
    """Return h and λ' / 2λ, whose product is what Firth's penalty adds to each row's score."""
    with np.errstate(all="ignore"):
        whitened = block.dot(root)
        leverage = at.information() * np.einsum("ij,ij->j", whitened, whitened)
        # λ = w μ'² / V, so λ' / 2λ = μ'' / μ' - μ' V' / 2V.
        log_slope = quotient(at.link.curvature(at.eta), at.link.slope(at.eta), 0.0)
        return leverage, log_slope - times(at.gain, at.family.variance_slope(at.mean)) / 2


def _firth_terms(block: Block, at: FamilyRows, root: Array) -> RowTerms:
    """Return the penalised score, and the information of logistf's augmented data."""
    leverage, log_slope = firth_factors(block, at, root)
    with np.errstate(all="ignore"):
        added = leverage if at.weights is None else leverage / at.weights
        information = at.information() * (1 + added)
        return RowTerms(_deviance(at), at.score + leverage * log_slope, information)


@dataclass(frozen=True, eq=False)
class GlmPoint(Point):
    """A point with the total of the likelihood's ``tally``."""

    tally: Array | float


@dataclass(frozen=True, eq=False)
class GlmColumns:
    """η = Wβ, for the working columns W of a design."""

    design: Design

    def predictor(self, coef: Array) -> Callable[[Block], Array]:
        """Return the function that gives η in a block, without the offset."""
        return lambda block: block.dot(coef)

    def solve(
        self, coef: Array, terms: Callable[[Block], RowTerms], wide: bool = False
    ) -> Point | None:
        """Return the point with these terms, or None if they give no step.

        ``wide`` is as for `Design.reduce`.
        """
        deviance, score, moments, tally = self.design.reduce(lambda b: _sums(b, terms(b)), wide)
        information = moments.matrix(self.design.basis.slots)[:-1, :-1]
        root = inverse_root(information) if np.isfinite(deviance + information.trace()) else None
        if root is None:
            return None
        return GlmPoint(coef, float(deviance), score, information, root, tally)


def _sums(block: Block, terms: RowTerms) -> tuple[Any, ...]:
    with np.errstate(all="ignore"):
        score, moments = block.tdot(terms.score), block.moments(terms.information)
    return terms.deviance, score, moments, terms.tally


@dataclass(frozen=True, eq=False)
class AbsorbedPoint(GlmPoint):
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
class ColumnsAndFactors(GlmColumns):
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
            return np.asarray(block.dot(slopes) + block.rows.absorbed_part(effects))

        return eta

    def solve(
        self, coef: Array, terms: Callable[[Block], RowTerms], wide: bool = False
    ) -> AbsorbedPoint | None:
        """Return the point with these terms, or None if they give no step."""
        design, dummies = self.design, self.dummies

        def sums(block: Block) -> tuple[Any, ...]:
            own = terms(block)
            weights = np.ones(block.size) if own.information is None else own.information
            by_level, diagonals = level_sums(block, dummies, own.information), []
            for term, (totals, codes) in enumerate(zip(by_level, block.rows.cells, strict=True)):
                v = block.rows.multipliers.get(term)
                # D's takes the place of the response's sums, after D'ΛW.
                totals[:, -1] = np.bincount(codes, times(own.score, v), len(totals))
                diagonals.append(np.bincount(codes, times(weights, times(v, v)), len(totals)))
            return *_sums(block, own), by_level, np.concatenate(diagonals), [weights]

        reduced = design.reduce(sums, wide, least=block_length(design, dummies))
        deviance, score, moments, tally, by_level, level_information, weights = reduced
        gram, totals = moments.matrix(design.basis.slots)[:-1, :-1], np.vstack(by_level)
        level_columns, level_score = totals[:, :-1], totals[:, -1]  # D'ΛW and D's
        if not np.isfinite(deviance + gram.trace() + by_level[0].sum()):
            return None
        # The observed information may be negative.
        if level_information.min() < 0 or (gram.diagonal() < 0).any():
            return None
        if self.is_damped:
            longest = _LONGEST_STEP + _LONGEST_STEP_SHARE * np.abs(coef[len(score) :])
            level_information = np.maximum(level_information, np.abs(level_score) / longest)

        diagonals = dummies.by_factor(level_information)
        equations = NormalEquations(dummies, np.concatenate(weights), diagonals)
        tolerances = _tolerances(deviance, gram, level_score, level_information)
        try:
            solved = np.vstack(equations.solve(by_level, tolerances))
        except ConvergenceError:
            return None
        regressions, level_step = solved[:, :-1], solved[:, -1]  # B and γ
        information = gram - level_columns.T @ regressions
        root = inverse_root(information)
        if root is None or level_score @ level_step < 0:
            return None
        score = score - level_score @ regressions
        of_levels = regressions, level_step, level_score, level_information
        return AbsorbedPoint(coef, float(deviance), score, information, root, tally, *of_levels)


def _tolerances(deviance: float, gram: Array, level_score: Array, diagonal: Array) -> Array:
    """Return the errors allowed in the regressions of the columns and, last, of the score."""
    occupied = diagonal > 0
    # What the levels would gain if each stepped alone tells how far the optimum is.
    gain = float(level_score[occupied] @ (level_score[occupied] / diagonal[occupied]))
    distance = np.sqrt(gain / deviance) if deviance > 0 else 0.0
    accuracy = np.clip(_FORCING * distance, TOLERANCE, _ROUGH)
    of_score = max(accuracy * np.sqrt(gain), TOLERANCE * np.sqrt(abs(deviance)))
    return np.append(accuracy * np.sqrt(gram.diagonal()), of_score)
