"""The ML and REML criteria of the linear mixed model.

    y = Xβ + Zb + e,    b ~ N(0, σ²Σ) for each level,    e ~ N(0, σ²W⁻¹).

For given Σ, generalised least squares gives β and the sum of squares r² = (y − Xβ)'V⁻¹(y − Xβ),
where V = W⁻¹ + ZΣZ'. With ν = n for ML, or n − p for REML, −2 times the log-likelihood is

    log |V| + ν log(2πσ²) + r²/σ²    [+ log |X'V⁻¹X| for REML],

which σ² = r²/ν minimises. Its derivative in a term's Σ is the sum over the levels of

    Z'PZ − aa'/σ²,    where a = Z'V⁻¹(y − Xβ),

and P is V⁻¹ for ML, or V⁻¹ − V⁻¹X(X'V⁻¹X)⁻¹X'V⁻¹ for REML. The rows enter only through their
cross-products, so they are read once.

References
----------
Harville (1977). Maximum likelihood approaches to variance component estimation and to related
problems. Journal of the American Statistical Association 72, 320-338.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from regformula.caching import cached
from regformula.data.values import Array, quotient
from regformula.models.mixed.optimiser import CriterionPoint, Slopes
from regformula.models.mixed.parameters import Parameters, RelativeCovariance
from regformula.models.mixed.structure import Blocks, Effects, Structure, outer
from regformula.models.mixed.system import System, total_inner

# The search starts with at least this share of the variance left to the residuals.
_LEAST_SHARE = 0.01


@dataclass(frozen=True, eq=False)
class LinearCriterion:
    """The criterion as a function of the parameters.

    If there is a free parameter, it is log σ. Otherwise σ takes its best value.

    Attributes
    ----------
    gram, sums, moments
        Z'WZ, Z'W[X y] and [X y]'W[X y].
    constant : float
        What the criterion has besides, such as −log |W|.
    """

    structure: Structure
    gram: Blocks
    sums: Effects
    moments: Array
    nobs: float
    constant: float
    reml: bool

    @property
    def df(self) -> float:
        """ν, the degrees of freedom of σ²."""
        return self.nobs - (len(self.moments) - 1) if self.reml else self.nobs

    def start(self) -> Parameters:
        """Return rough scales, from a one-way analysis of variance of y on each column of Z.

        With m levels, the sum of squares between them is about σ² (m + Σ z'Wz) for a column z.
        """
        terms, total = self.structure.terms, self.moments[-1, -1]
        between, column_squares = [], []
        for f, sums in enumerate(self.sums):
            by_level = self.gram[f, f].diagonal().T
            between.append(quotient(sums[:, -1] ** 2, by_level, 0.0).sum(axis=1))
            column_squares.append(by_level.sum(axis=1))
        residual_variance = min(
            (total - explained.sum()) / (self.nobs - term.size)
            for explained, term in zip(between, terms, strict=True)
        )
        residual_variance = max(residual_variance, _LEAST_SHARE * total / self.nobs)
        covariances = []
        for explained, squares, term in zip(between, column_squares, terms, strict=True):
            levels = term.levels.size
            variances = np.maximum(explained / residual_variance - levels, levels / 2) / squares
            covariances.append(RelativeCovariance.of(np.diag(np.sqrt(variances))))
        return Parameters(covariances, np.empty(0))

    def __call__(
        self, parameters: Parameters, near: CriterionPoint | None = None
    ) -> LinearPoint | None:
        """Return the criterion, or None if the variances are so large that it is lost."""
        try:
            return LinearPoint(self, parameters)
        except np.linalg.LinAlgError:
            return None


class LinearPoint(CriterionPoint):
    """The linear mixed model at given variances.

    Attributes
    ----------
    coef : ndarray
        β.
    root : ndarray
        A matrix R with RR' = (X'V⁻¹X)⁻¹.
    squares, scale : float
        r² and σ².
    combinations : ndarray
        What turns [X y] into XR and, last, the residuals y − Xβ.
    solved : Effects
        The spherical effects u that fit each of those.
    """

    def __init__(self, criterion: LinearCriterion, parameters: Parameters) -> None:
        self.criterion, self.parameters = criterion, parameters
        self.system = System(criterion.structure, criterion.gram, parameters.covariances)
        scaled = self.system.scaled(criterion.sums)
        solved = self.system.factors.solve(scaled)
        # [X y]'V⁻¹[X y]
        generalised_moments = criterion.moments - (total_inner(scaled, solved) if scaled else 0)

        # Generalised least squares. The inverse of the Cholesky factor is [[R, −β/r], [0, 1/r]].
        factor = np.linalg.cholesky(generalised_moments)
        inverse = np.linalg.inv(factor.T)
        inverse[:, -1] *= factor[-1, -1]
        self.root, self.coef = inverse[:-1, :-1], -inverse[:-1, -1]
        self.squares = float(factor[-1, -1] ** 2)
        self.combinations, self.solved = inverse, [inverse.T @ batch for batch in solved]

        self.has_sigma = len(parameters.free) > 0
        best = self.squares / criterion.df
        self.scale = np.exp(2 * parameters.free[0]) if self.has_sigma else best
        self.value = criterion.constant + self.system.factors.log_determinant
        self.value += criterion.df * np.log(2 * np.pi * self.scale) + self.squares / self.scale
        self.noise = 4 * criterion.nobs * self.system.rounding
        if criterion.reml:
            self.value += 2 * np.log(factor.diagonal()[:-1]).sum()

    @property
    def spherical(self) -> Effects:
        """The conditional modes of the spherical effects u."""
        return [batch[:, -1:] for batch in self.solved]

    @cached
    def scores(self) -> tuple[Effects, Effects]:
        """Z'V⁻¹XR, and a."""
        scores = self.system.scores(self.solved)
        return [batch[:, :-1] for batch in scores], [batch[:, -1:] for batch in scores]

    def derivatives(self) -> Slopes:
        """Return the derivatives in each Σ, and in log σ if that is free."""
        slopes = self.system.determinant_slopes()
        for slope, of_fixed, of_residuals in zip(slopes, *self.scores, strict=True):
            slope -= outer(of_residuals, of_residuals) / self.scale
            if self.criterion.reml:
                slope -= outer(of_fixed, of_fixed)
        in_sigma = 2 * (self.criterion.df - self.squares / self.scale)
        return slopes, np.full(int(self.has_sigma), in_sigma)

    def average_information(self) -> Array:
        """Return the average of the observed and the expected information, c'Z'PZc/σ²."""
        of_fixed, of_residuals = self.scores
        shifts = self.system.shifts(of_residuals)
        explained = total_inner(of_fixed, shifts)
        information = (self.system.information(shifts) - explained.T @ explained) / self.scale
        with_sigma = 2 * total_inner(of_residuals, shifts) / self.scale
        of_sigma = np.full((1, 1), 4 * self.squares / self.scale)
        if self.has_sigma:
            return np.block([[information, with_sigma.T], [with_sigma, of_sigma]])
        # σ takes its best value at each Σ, which leaves the Schur complement.
        return np.asarray(information - with_sigma.T @ with_sigma / of_sigma)
