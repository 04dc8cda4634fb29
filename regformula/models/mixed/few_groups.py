"""The degrees of freedom of a mixed GLM's tests, where few groups determine a variance.

Wald's z takes the variances as known, and their ML estimates are too small. With G equal groups and
k columns that are constant within them, the exact interval for normal rows is t with G − k degrees
of freedom, on a variance that is G/(G − k) times the ML one.

For any design, take the linear mixed model that approximates the fit, with C = (X'V⁻¹X)⁻¹,
B = Z'V⁻¹X and M = Z'V⁻¹Z − BCB'. For the entries θ of a term's Σ, with E = ∂Σ/∂θ,

    D = CB'EBC            is the derivative of C,
    I = tr(E M E M)/2     the REML information, and
    s = tr(CB'EB)/2       the REML score at the ML estimate.

D and I give Satterthwaite's degrees of freedom, and the step I⁻¹s gives what C falls short by.
Estimates and standard errors stay those of ML: a test has the degrees of freedom for which t gives
the 95% interval that allows for both. Each term is taken by itself, with only the diagonal blocks
of Z'V⁻¹Z.

References
----------
Harville (1977). Maximum likelihood approaches to variance component estimation and to related
problems. Journal of the American Statistical Association 72, 320-338.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import special

from regformula.core.fit import Fit
from regformula.core.working import Working
from regformula.data.values import Array, quotient
from regformula.models.mixed.batches import sandwiched
from regformula.models.mixed.laplace import LaplacePoint
from regformula.models.mixed.parameters import Spread
from regformula.models.mixed.satterthwaite import Satterthwaite
from regformula.models.mixed.system import System, total_inner
from regformula.numerics.algebra import quadratic_forms
from regformula.records import record

# A term with this many more levels than there are fixed effects has its variance known well enough.
_MANY_LEVELS = 50
# If no coefficient has fewer degrees of freedom, z's 95% intervals cover about 92% or more.
_FEW_DF = 10
# The degrees of freedom of a quantity that the groups hardly bear on, for which t is z.
_MOST_DF = 1e4
# The least share of a level's information that its variance is given, so that I − H⁻¹ has digits.
_LEAST_SHARE = 1e-6
# Eigenvalues of the information below this share of the largest are those of flat directions.
_FLAT = 1e-10
# The quantile of t that is matched.
_UPPER = 0.975


@record(
    "degrees.few-groups",
    slopes="float[variances, working, working]",
    shortfall="float[working, working]",
)
@dataclass(frozen=True, eq=False)
class FewGroups(Satterthwaite):
    """The degrees of freedom of a mixed GLM with few groups.

    Attributes
    ----------
    slopes : ndarray
        The derivatives of C in parameters that are uncorrelated and have unit variance.
    shortfall : ndarray
        What C would gain if the variances were estimated by REML.
    """

    slopes: Array
    shortfall: Array

    name = "few-group"

    def each(self, fit: Fit, gradients: Array) -> Array:
        """Return those of t, for the combinations in the rows of ``gradients``."""
        return self.under(fit.working.bread, gradients)

    def under(self, covariance: Array, gradients: Array) -> Array:
        """Return `each`, given the covariance of the working coefficients."""
        variances = quadratic_forms(covariance, gradients)
        squares = sum(quadratic_forms(slope, gradients) ** 2 for slope in self.slopes)
        df = 2 / np.maximum(quotient(squares, variances**2, np.nan), 2 / _MOST_DF)
        missed = np.maximum(quotient(quadratic_forms(self.shortfall, gradients), variances, 0.0), 0)
        critical = special.stdtrit(df, _UPPER) * np.sqrt(1 + missed)
        return np.asarray(special.stdtridf(_UPPER, critical))


def few_groups(point: LaplacePoint, root: Array, working: Working) -> FewGroups | None:
    """Return the degrees of freedom, or None if z will do. ``root`` takes X to working columns."""
    structure, columns = point.structure, point.rows.columns
    most = _MANY_LEVELS + len(columns)
    small = [f for f, term in enumerate(structure.terms) if term.levels.size < most]
    if not small or not len(columns):
        return None
    system, weighted = _off_the_boundary(point), columns * point.at.information()
    scaled = system.scaled(structure.tdot(weighted))
    solved = system.factors.solve(scaled)
    covariance = np.linalg.inv(weighted @ columns.T - total_inner(scaled, solved))
    sums = system.scores(solved)
    parts = [_of_term(system, f, sums[f], covariance) for f in small]
    slopes, shortfall = np.concatenate([part[0] for part in parts]), sum(part[1] for part in parts)
    degrees = FewGroups(root @ slopes @ root.T, root @ shortfall @ root.T)

    # The first working column is the mean row, on which the groups bear most.
    gradients = np.vstack([working.gradients[np.isfinite(working.params)], np.eye(1, len(root))])
    return degrees if (degrees.under(working.bread, gradients) < _FEW_DF).any() else None


def _off_the_boundary(point: LaplacePoint) -> System:
    """Return H with each scale of zero a little above it."""
    gram, spreads = point.system.gram, []
    for f, spread in enumerate(point.spreads):
        least = np.sqrt(_LEAST_SHARE / gram[f, f].diagonal().mean())
        spreads.append(Spread(spread.axes, np.maximum(spread.scales, least)))
    return System(point.structure, gram, spreads)


def _of_term(system: System, f: int, sums: Array, covariance: Array) -> tuple[Array, Array]:
    """Return a term's slopes and shortfall. ``sums`` is B, by effect, column of X and level."""
    width, _, levels = sums.shape
    whiten = system.spreads[f].inverse_root.T
    blocks = sandwiched(whiten, np.eye(width)[:, :, None] - system.factors.inverse[f, f], whiten)
    pulled = covariance @ sums  # CB'
    m = blocks[..., None] * np.eye(levels) - sums.mT[:, None] @ pulled
    directions = Spread.of(np.eye(width)).directions

    products = np.tensordot(m, m, ([2, 3], [2, 3]))
    information = np.einsum("sac,abcd,tbd->st", directions, products, directions, optimize=True) / 2
    scores = np.tensordot(directions, np.tensordot(sums, pulled, ([1, 2], [1, 2])), 2) / 2
    derivatives = np.tensordot(directions, pulled[:, None] @ pulled.mT, 2)

    values, vectors = np.linalg.eigh(information)
    is_curved = values > _FLAT * values[-1]
    inverse_root = vectors[:, is_curved] / np.sqrt(values[is_curved])
    slopes = np.tensordot(inverse_root.T, derivatives, 1)
    return slopes, np.tensordot(scores @ inverse_root, slopes, 1)
