"""A log-likelihood that is a weighted sum over rows.

With linear predictors η_k = W_k θ_k + offset_k, and each row's log-likelihood ℓ_i(η_1, …, η_K),

    ℓ(θ) = Σ w_i ℓ_i,    g_k = W_k' (w ∂ℓ_i/∂η_k),    I_jk = -W_j' diag(w ∂²ℓ_i/∂η_j∂η_k) W_k

are the log-likelihood, the score and the observed information. One pass over the rows gives all
three. `ascent.py` climbs ℓ in coordinates that are free of units: the columns W_k are made
orthonormal, and η_k is measured against the average of |∂²ℓ_i/∂η_k²| at the start.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from regformula.data.values import Array
from regformula.design.basis import Basis
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.design.layout import Layout
from regformula.design.rows import Rows
from regformula.design.stack import Stack
from regformula.errors import Error
from regformula.numerics.ascent import Peak
from regformula.numerics.row_likelihood import Derivatives, RowLikelihood

# Where each linear predictor starts, by its name: a number, or a function of some rows' response.
Start: TypeAlias = Mapping[str, float | Callable[[Array], Array]]

# Log-likelihoods that differ by less than this share are those of one peak.
_SAME_HEIGHT = 1e-11
# How many second derivatives a block of rows may hold at once.
_BLOCK = 2**18


@dataclass(frozen=True)
class Equation:
    """A linear predictor to be estimated.

    Parameters
    ----------
    name : str
        What tells its coefficients from those of the others.
    part : str, optional
        The further part of the formula that gives its terms and offset, if not the main one.
    has_offset : bool
        Whether that offset is added to it.
    where : callable, optional
        Given the response, which rows depend on it, if not all. Aliasing is judged on those.
    """

    name: str = ""
    part: str | None = None
    has_offset: bool = True
    where: Callable[[Array], Array] | None = None
    is_constant: bool = False
    is_logarithm: bool = False

    @classmethod
    def constant(cls, name: str) -> Equation:
        """Return a further parameter, the same in every row, such as a threshold."""
        return cls(name, has_offset=False, is_constant=True)

    @classmethod
    def positive(cls, name: str) -> Equation:
        """Return a further parameter above zero. The likelihood is handed its logarithm."""
        return cls(name, has_offset=False, is_constant=True, is_logarithm=True)

    def layout(self, design: Design) -> Layout:
        """Return the raw columns of its part of the formula."""
        return design.layout if self.part is None else design.parts[self.part]

    def offset(self, rows: Rows) -> Array | None:
        """Return its offset in some rows."""
        if not self.has_offset:
            return None
        return rows.offset if self.part is None else rows.offset_of(self.part)


class Sums(NamedTuple):
    """ℓ, g and I, and for each linear predictor Σ w |∂²ℓ_i/∂η_k²|."""

    loglik: float
    score: Array
    information: Array
    curvatures: Array


@dataclass(frozen=True, eq=False)
class Likelihood:
    """The log-likelihood as a function of the working coefficients θ. It holds no rows.

    Attributes
    ----------
    bases : sequence of Basis
        The working columns of each equation.
    """

    of_rows: RowLikelihood
    equations: Sequence[Equation]
    bases: Sequence[Basis]

    def derivatives(self, stack: Stack, coef: Array) -> Derivatives:
        """Return the unweighted terms of some rows."""
        rows, eta = stack.blocks[0].rows, stack.dot(coef)
        for line, equation in zip(eta, self.equations, strict=True):
            if (offset := equation.offset(rows)) is not None:
                line += offset
        with np.errstate(all="ignore"):
            terms = self.of_rows.derivatives(self.of_rows.response(rows), eta)
        if np.shape(terms.loglik) != (rows.size,) or len(terms.score) != len(eta):
            raise Error(
                f"{type(self.of_rows).__name__} must give a log-likelihood for each row, and a "
                f"score for each of the {len(eta)} linear predictors."
            )
        return terms

    def sums(self, design: Design, coef: Array) -> Sums | None:
        """Make one pass. Return None where the coefficients are not valid."""

        def of_block(block: Block) -> Sums:
            stack, weights = Stack(block, self.bases), block.rows.weights
            loglik, score, hessian = self.derivatives(stack, coef)
            with np.errstate(all="ignore"):
                second = {pair: times(weights, values) for pair, values in hessian.items()}
                curvatures = [np.abs(second.get((k, k), 0.0)).sum() for k in range(len(score))]
                first = stack.tdot(times(weights, np.asarray(score)))
                return Sums(block.total(loglik), first, -stack.cross(second), np.array(curvatures))

        pairs = len(self.equations) * (1 + sum(not e.is_constant for e in self.equations) // 2)
        is_wide = len({basis for basis in self.bases if len(basis.kept) > 1}) > 1
        sums = Sums(*design.reduce(of_block, wide=is_wide, most=_BLOCK // pairs))
        is_valid = np.isfinite(sums.loglik + sums.score.sum() + sums.information.sum())
        return sums if is_valid else None


@dataclass(frozen=True, eq=False)
class Coordinates:
    """The likelihood of some rows in standard coordinates u, where θ = origin + axes @ u.

    Attributes
    ----------
    first : Sums
        The pass at the origin.
    weight : float
        The average weight of a row.
    units : ndarray
        By how much a move of length 1 can change each linear predictor, as a root mean square.
    """

    likelihood: Likelihood
    design: Design
    origin: Array
    axes: Array
    first: Sums
    weight: float
    units: Array

    def coef(self, position: Array) -> Array:
        """Return θ."""
        return np.asarray(self.origin + self.axes @ position)

    def __call__(self, position: Array) -> tuple[float, Array, Array] | None:
        """Return the deviance, the score and the information, as if the weights averaged 1."""
        sums: Sums | None = self.first
        if position.any():
            sums = self.likelihood.sums(self.design, self.coef(position))
        if sums is None:
            return None
        axes, weight = self.axes, self.weight
        information = axes.T @ sums.information @ axes
        return -2 * sums.loglik / weight, sums.score @ axes / weight, information / weight


class Summit(NamedTuple):
    """The end of a climb, with its coordinates."""

    coordinates: Coordinates
    peak: Peak

    @property
    def loglik(self) -> float:
        """The log-likelihood there."""
        return -self.peak.point.deviance * self.coordinates.weight / 2

    def is_above(self, other: Summit) -> bool:
        """Return whether it is higher than another by more than rounding error."""
        return self.loglik > other.loglik + _SAME_HEIGHT * abs(other.loglik)

    @property
    def coef(self) -> Array:
        """The working coefficients, after the last step."""
        return self.coordinates.coef(self.peak.point.coef + self.peak.point.step)

    @property
    def root(self) -> Array:
        """U, with U U' the inverse information in the directions that are not flat."""
        coordinates = self.coordinates
        return np.asarray(coordinates.axes @ self.peak.point.root / np.sqrt(coordinates.weight))
