"""A GLM's deviance as a function of its coefficients, perhaps with Firth's penalty.

The family gives each row's deviance, score and information (see `families`), and the design turns
those into Newton's step (see `weighted`).

Firth's penalty is Jeffreys' prior: the deviance less log det(W'ΛW), where Λ has the expected
information λ. With the leverage h of each row, it adds h λ' / 2λ to the row's score (Firth 1993,
"Bias reduction of maximum likelihood estimates").
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from regformula.data.values import Array, quotient
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.numerics.dummies import Dummies
from regformula.numerics.families import Family, FamilyRows
from regformula.numerics.links import Link
from regformula.numerics.newton import Point
from regformula.numerics.weighted import Columns, ColumnsAndFactors, Terms


@dataclass(frozen=True, eq=False)
class GlmLikelihood:
    """The objective of a GLM. With ``dummies``, its coefficients include their effects."""

    design: Design
    family: Family
    link: Link
    firth: bool = False
    dummies: Dummies | None = None

    @property
    def columns(self) -> Columns:
        """What the coefficients multiply."""
        if self.dummies is None:
            return Columns(self.design)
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

        def terms(block: Block) -> Terms:
            at = fitted(block)
            with np.errstate(all="ignore"):
                return Terms(_deviance(at), at.score, at.information(observed))

        return self.columns.solve(coef, terms)

    def _penalised(self, coef: Array) -> Point | None:
        plain, fitted = self.point(coef, observed=False), self.fitted(coef)
        if plain is None:
            return None
        root = plain.root
        point = self.columns.solve(coef, lambda b: _firth_terms(b, fitted(b), root), wide=True)
        if point is None:
            return None
        return replace(point, deviance=point.deviance + 2 * np.log(root.diagonal()).sum())


def _deviance(at: FamilyRows) -> float:
    if at.link.needs_positive and not at.eta.min() > 0:
        return np.inf
    return float(at.deviance.sum())


def _firth_terms(block: Block, at: FamilyRows, root: Array) -> Terms:
    """Return the penalised score, and the information of logistf's augmented data."""
    with np.errstate(all="ignore"):
        whitened, information = block.dot(root), at.information()
        leverage = information * np.einsum("ij,ij->j", whitened, whitened)
        # λ = w μ'² / V, so λ' / 2λ = μ'' / μ' - μ' V' / 2V.
        log_slope = quotient(at.link.curvature(at.eta), at.link.slope(at.eta), 0.0)
        log_slope -= times(at.gain, at.family.variance_slope(at.mean)) / 2
        added = leverage if at.weights is None else leverage / at.weights
        return Terms(_deviance(at), at.score + leverage * log_slope, information * (1 + added))
