"""The equations of the random effects at given covariances, which every criterion builds on.

With b = Λu and spherical effects u, the rows have the relative covariance V = W⁻¹ + ZΛΛ'Z'. It is
never formed. All that is needed of it comes from the much smaller matrix H = Λ'Z'WZΛ + I:

    log |V| = log |H| − log |W|,
    u = H⁻¹Λ'Z'Wv,    v'V⁻¹v = v'Wv − u'Λ'Z'Wv,    Z'V⁻¹v = Λ⁻ᵀu.

References
----------
Bates, Mächler, Bolker and Walker (2015). Fitting linear mixed-effects models using lme4. Journal of
Statistical Software 67(1).
"""

from __future__ import annotations

import numpy as np

from regformula.caching import cached
from regformula.data.values import Array
from regformula.models.mixed.batches import inner, premultiplied, sandwiched, transposed
from regformula.models.mixed.elimination import Elimination
from regformula.models.mixed.parameters import Spread
from regformula.models.mixed.structure import Blocks, Effects, Structure
from regformula.numerics.algebra import EPSILON

# A difference from 1 that is below this has lost too many digits.
_CANCELS = 1e-2


def total_inner(left: Effects, right: Effects) -> Array:
    """Return the inner products of two sets of vectors of effects."""
    total = inner(left[0], right[0])
    for one, other in zip(left[1:], right[1:], strict=True):
        total += inner(one, other)
    return total


class System:
    """H, factorised, for the cross-products ``gram`` = Z'WZ and each term's Σ."""

    def __init__(self, structure: Structure, gram: Blocks, spreads: list[Spread]) -> None:
        self.structure, self.gram, self.spreads = structure, gram, spreads
        self._scaled = {
            (f, g): sandwiched(spreads[f].root, block, spreads[g].root)
            for (f, g), block in gram.items()
        }
        self.factors = Elimination(structure, self._scaled)

    @cached
    def rounding(self) -> float:
        """The relative error of what H is used for. Large variances make its terms cancel."""
        largest = max(float(self._scaled[f, f].max()) for f in range(len(self.spreads)))
        return EPSILON * (1 + largest)

    @property
    def effective_df(self) -> float:
        """tr(I − H⁻¹): how many parameters the effects amount to, once they are shrunk."""
        terms, inverse = self.structure.terms, self.factors.inverse
        return float(sum(term.size - inverse[f, f].trace().sum() for f, term in enumerate(terms)))

    def scaled(self, sums: Effects) -> Effects:
        """Return Λ'v."""
        return [premultiplied(s.root.T, v) for s, v in zip(self.spreads, sums, strict=True)]

    def effects(self, spherical: Effects) -> Effects:
        """Return b = Λu."""
        return [premultiplied(s.root, u) for s, u in zip(self.spreads, spherical, strict=True)]

    def scores(self, spherical: Effects) -> Effects:
        """Return Λ⁻ᵀu, which is Z'V⁻¹v for the v that gave u."""
        pairs = zip(self.spreads, spherical, strict=True)
        return [premultiplied(spread.inverse_root, u) for spread, u in pairs]

    def solve(self, sums: Effects) -> Effects:
        """Return u for the sums Z'Wv."""
        return self.factors.solve(self.scaled(sums))

    def covariance(self) -> Blocks:
        """Return the cells of ΛH⁻¹Λ', the relative covariance of the effects given the data."""
        return {
            (f, g): sandwiched(self.spreads[f].root.T, block, self.spreads[g].root.T)
            for (f, g), block in self.factors.inverse.items()
        }

    def determinant_slopes(self) -> list[Array]:
        """Return the derivative of log |H| in each Σ: the sum of Z'V⁻¹Z over a term's levels.

        Z'V⁻¹Z = Λ⁻ᵀ(I − H⁻¹)Λ⁻¹. Along an axis whose scale is near zero that difference cancels,
        and the same entry of the product H⁻¹(H − I) is taken instead.
        """
        slopes = []
        for f, spread in enumerate(self.spreads):
            inverse = self.factors.inverse[f, f]
            total = (np.eye(len(inverse))[:, :, None] - inverse).sum(axis=2)
            for axis in np.flatnonzero(total.diagonal() < _CANCELS * inverse.shape[2]):
                total[axis, axis] = self._trace_of_product(f, int(axis))
            slopes.append(spread.inverse_root @ total @ spread.inverse_root.T)
        return slopes

    def _trace_of_product(self, term: int, axis: int) -> float:
        total = 0.0
        for (f, g), inverse in self.factors.inverse.items():
            if f == term:
                total += float(np.vdot(inverse[axis], self._scaled[f, g][axis]))
            elif g == term:
                total += float(np.vdot(inverse[:, axis], self._scaled[f, g][:, axis]))
        return total

    def shifts(self, scores: Effects) -> Effects:
        """Return c = (∂Σ/∂θ) a for each entry of θ, given one vector a of scores.

        If a = Z'V⁻¹r for the residuals r, then Zc = (∂V/∂θ) V⁻¹r.
        """
        count = sum(len(spread.directions) for spread in self.spreads)
        shifts, start = [], 0
        for spread, batch in zip(self.spreads, scores, strict=True):
            shift = np.zeros((len(batch), count, batch.shape[2]))
            stop = start + len(spread.directions)
            shift[:, start:stop] = transposed(spread.directions @ batch[:, 0])
            shifts.append(shift)
            start = stop
        return shifts

    def information(self, shifts: Effects) -> Array:
        """Return c'Z'V⁻¹Zc."""
        sums = self.structure.times(self.gram, shifts)
        return total_inner(shifts, self.scores(self.solve(sums)))
