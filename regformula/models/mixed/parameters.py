"""The parameters that a mixed model's criterion is minimised over.

The effects of each level of a term have the relative covariance Σ = ΛΛ'. It is held by its
principal axes: Λ = U diag(s), with U orthogonal and the scales s in descending order. A step θ
fills a lower triangle Δ, and leads to Λ = U (diag(s) + Δ), whose axes are then found anew.

Every θ gives a valid Σ, so there are no bounds. A variance of zero, or a correlation of ±1, is an
ordinary minimum at which the last scale is zero. And since the small scales always come last, this
never meets the false minima of a fixed Cholesky factor whose first entry is near zero.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from regformula.caching import cached
from regformula.data.values import Array

# A scale of zero is computed with as this. Its square vanishes beside any other number, yet Λ can
# be inverted, so that one formula gives the derivatives inside the boundary and on it.
_NEARLY_ZERO = 1e-20


@cache
def triangle(width: int) -> tuple[Array, Array]:
    """Return the rows and the columns of the entries of a lower triangle."""
    rows, columns = np.tril_indices(width)
    return rows, columns


@dataclass(frozen=True, eq=False)
class RelativeCovariance:
    """One term's Σ, relative to σ², by its ``axes`` U and ``scales`` s."""

    axes: Array
    scales: Array

    @classmethod
    def of(cls, root: Array) -> RelativeCovariance:
        """Return the Σ that a matrix times its transpose gives."""
        if len(root) == 1:
            return cls(np.ones((1, 1)), np.abs(root[0]))
        axes, scales, _ = np.linalg.svd(root)
        return cls(axes, scales)

    @cached
    def root(self) -> Array:
        """Λ."""
        return np.asarray(self.axes * np.maximum(self.scales, _NEARLY_ZERO))

    @cached
    def inverse_root(self) -> Array:
        """The transpose of Λ⁻¹."""
        return np.asarray(self.axes / np.maximum(self.scales, _NEARLY_ZERO))

    @property
    def matrix(self) -> Array:
        """Σ."""
        return np.asarray((self.axes * self.scales**2) @ self.axes.T)

    @cached
    def directions(self) -> Array:
        """The derivative of Σ in each entry of θ, along the first axis."""
        rows, columns = triangle(len(self.scales))
        half = self.axes.T[rows, :, None] * self.root.T[columns, None, :]
        return np.asarray(half + half.swapaxes(1, 2))

    def root_after(self, step: Array) -> Array:
        """Return Λ after a step."""
        lower = np.diag(self.scales)
        lower[triangle(len(lower))] += step
        return np.asarray(self.axes @ lower)

    def step_to(self, other: RelativeCovariance) -> Array:
        """Return the θ that would lead to another Σ, if Σ were linear in θ."""
        rows, columns = triangle(len(self.scales))
        change = (self.axes.T @ (other.matrix - self.matrix) @ self.axes)[rows, columns]
        scales = np.maximum(self.scales, _NEARLY_ZERO)[columns]
        return np.asarray(change / np.where(rows == columns, 2 * scales, scales))

    def gradient(self, slope: Array, root: Array) -> Array:
        """Return the derivatives in θ at a given Λ, of a function whose ``slope`` in Σ is given."""
        return np.asarray(2 * (self.axes.T @ slope @ root)[triangle(len(root))])

    def bend(self, slope: Array) -> Array:
        """Return the part of the second derivatives in θ that is due to Σ being quadratic in θ."""
        rows, columns = triangle(len(self.scales))
        rotated = self.axes.T @ slope @ self.axes
        return np.where(columns[:, None] == columns, 2 * rotated[rows[:, None], rows], 0.0)


@dataclass(frozen=True, eq=False)
class Parameters:
    """The Σ of each term, and any ``free`` parameters, which a step has last.

    In a mixed GLM those are β. A linear model has log σ when that is profiled, and then the
    parameters of its residuals' covariance.
    """

    covariances: list[RelativeCovariance]
    free: Array

    @classmethod
    def start(cls, widths: list[int], free: Array, scale: float = 1.0) -> Parameters:
        """Return uncorrelated effects of one size."""
        return cls(
            [RelativeCovariance(np.eye(width), np.full(width, scale)) for width in widths], free
        )

    @cached
    def spans(self) -> list[slice]:
        """Where each term has its entries in a step."""
        spans, start = [], 0
        for cov in self.covariances:
            spans.append(slice(start, start + len(triangle(len(cov.scales))[0])))
            start = spans[-1].stop
        return spans

    @property
    def free_span(self) -> slice:
        """Where the free parameters are in a step."""
        return slice(self.size - len(self.free), None)

    @property
    def size(self) -> int:
        """The length of a step."""
        return sum(span.stop - span.start for span in self.spans) + len(self.free)

    @cached
    def sizes(self) -> Array:
        """For each entry of a step, the scale of the axis that it moves along; 0 if it is free."""
        scales = [cov.scales[triangle(len(cov.scales))[0]] for cov in self.covariances]
        return np.concatenate([*scales, np.zeros(len(self.free))])

    @cached
    def units(self) -> Array:
        """The size of a large step in each entry, given that all columns are standardised."""
        return np.asarray(np.maximum(self.sizes, 1.0))

    def moved(self, step: Array) -> Parameters:
        """Return the parameters after a step."""
        covariances = [
            RelativeCovariance.of(cov.root_after(step[span]))
            for cov, span in zip(self.covariances, self.spans, strict=True)
        ]
        return Parameters(covariances, self.free + step[self.free_span])

    def with_covariance(self, term: int, cov: RelativeCovariance) -> Parameters:
        """Return the parameters with another Σ for one term."""
        return Parameters([*self.covariances[:term], cov, *self.covariances[term + 1 :]], self.free)
