"""The ML and REML criteria with residuals e ~ N(0, σ²R), with or without random effects.

With R = DLL'D, the rows L⁻¹D⁻¹[X y Z] have independent residuals. So the criterion is that of
`regformula.models.mixed.linear` on those rows, plus log |R|. Each group of correlated rows lies
within one level of each random term, so Z keeps its pattern. Without random terms, this is
generalised least squares.

In R's parameters, the derivatives are those of log |R| + tr(R⁻¹E) with E held fixed, where

    E = ee'/σ² + ZΛH⁻¹Λ'Z'    [+ FF' for REML].

Here e = y − Xβ − Zb, and F is what the random effects leave of X(X'V⁻¹X)^(-1/2).

References
----------
Pinheiro and Bates (2000). Mixed-Effects Models in S and S-PLUS, sections 5.1 and 5.4.
Kackar and Harville (1984). Approximations for standard errors of estimators of fixed and random
effects in mixed linear models. Journal of the American Statistical Association 79, 853-862.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from regformula.caching import cached
from regformula.data.values import Array
from regformula.design.block import times
from regformula.errors import ConvergenceError
from regformula.models.mixed.linear import LinearCriterion, LinearPoint
from regformula.models.mixed.optimiser import (
    CriterionPoint,
    Slopes,
    curved_directions,
    lowest_minimum,
)
from regformula.models.mixed.parameters import Parameters
from regformula.models.mixed.residual.correlations import Correlation, derivatives
from regformula.models.mixed.structure import Structure, product, transposed
from regformula.models.mixed.system import total_inner

# With at most this many rows, every start is searched from. With more, the starts are tried from
# the best down, until one converges.
_FEW_ROWS = 700
_FAILURE = (
    "The covariance of the residuals did not converge. It may have more parameters than the groups "
    "can determine, or tend to a correlation of 1 or a variance of 0, as when the terms fit a "
    "level of by() exactly. Use a simpler structure, such as ar1() or cs(), or add a nugget. "
    "If a series wanders like a random walk, model its differences."
)


@dataclass(frozen=True, eq=False)
class ResidualCriterion:
    """The ML or REML criterion, as a function of the covariance parameters.

    The free parameters are log σ (unless it is profiled out), then the φ of C and the γ of D. All
    arrays have their rows in the correlation's order.

    Attributes
    ----------
    plain : LinearCriterion
        The criterion of the same model with independent residuals.
    structure, columns
        Z and [X y], times the square roots of the weights.
    covariates : ndarray
        H, which gives log D = γ'H.
    frequencies : ndarray or None
        How often each row counts. Correlated rows count once.
    """

    plain: LinearCriterion
    structure: Structure
    columns: Array
    correlation: Correlation
    covariates: Array
    frequencies: Array | None

    @property
    def df(self) -> float:
        """ν, the degrees of freedom of σ²."""
        return self.plain.df

    def split(self, free: Array) -> list[Array]:
        """Return log σ, φ and γ."""
        gamma_start = len(free) - len(self.covariates)
        phi_start = gamma_start - len(self.correlation.names)
        return [free[:phi_start], free[phi_start:gamma_start], free[gamma_start:]]

    @cached
    def covariate_totals(self) -> Array:
        """The derivatives of log |D| in γ."""
        return np.asarray(times(self.frequencies, self.covariates).sum(axis=1))

    def __call__(
        self, parameters: Parameters, near: CriterionPoint | None = None
    ) -> ResidualPoint | None:
        """Return the criterion, or None where a covariance is singular."""
        try:
            point = ResidualPoint(self, parameters)
        except np.linalg.LinAlgError:
            return None
        return point if np.isfinite(point.value) else None

    def starts(self) -> list[Parameters]:
        """Return starting values, from the lag-1 autocorrelation of the least-squares residuals."""
        residuals, has_effects = self.columns[-1], bool(self.structure.terms)
        covariances = self.plain.start().covariances if has_effects else []
        lag_one = residuals[1:] @ residuals[:-1] / (residuals @ residuals)
        # Random effects explain an unknown part of that correlation, so try a low and a high value.
        guesses = [lag_one / 2, (1 + lag_one) / 2] if has_effects else [lag_one]
        phis = {phi.tobytes(): phi for r in guesses for phi in self.correlation.starts(r)}
        gamma = np.zeros(len(self.covariates))
        return [Parameters(covariances, np.append(phi, gamma)) for phi in phis.values()]

    def minimum(self, starts: list[Parameters], maxiter: int) -> ResidualPoint:
        """Return the lowest minimum that is found from some starts."""
        rows, found = self.columns.shape[1], []
        if rows > _FEW_ROWS and len(starts) > 1:
            starts = sorted(starts, key=lambda start: getattr(self(start), "value", np.inf))
        for start in starts:
            if not start.size:
                return ResidualPoint(self, start)
            with suppress(ConvergenceError):
                found.append(lowest_minimum(self, start, rows, maxiter))
                if rows > _FEW_ROWS:
                    break
        if not found:
            raise ConvergenceError(_FAILURE)
        return min(found, key=lambda point: point.value)


class ResidualPoint(LinearPoint):
    """The model at given parameters. Its ``criterion`` is that of the whitened rows.

    Attributes
    ----------
    phi, gamma : ndarray
        The parameters of C and of D.
    matrix : CorrelationMatrix
        C.
    """

    def __init__(self, owner: ResidualCriterion, parameters: Parameters) -> None:
        self.owner = owner
        log_sigma, self.phi, self.gamma = owner.split(parameters.free)
        self.matrix = owner.correlation.matrix(self.phi)
        self._inverse_d = np.exp(-self.gamma @ owner.covariates) if len(self.gamma) else None
        self._columns = times(self._inverse_d, owner.columns)
        self._z = [times(self._inverse_d, term.columns) for term in owner.structure.terms]
        self._whitened = self.matrix.whiten(self._columns)
        structure = owner.structure.with_columns([self.matrix.whiten(z) for z in self._z])
        log_determinant = self.matrix.log_determinant + 2 * self.gamma @ owner.covariate_totals
        criterion = replace(
            owner.plain,
            structure=structure,
            gram=structure.gram(None),
            sums=structure.tdot(self._whitened),
            moments=np.dot(self._whitened, self._whitened.T),
            constant=owner.plain.constant + log_determinant,
        )
        super().__init__(criterion, replace(parameters, free=log_sigma))
        self.parameters = parameters

    def _minus_effects(self, columns: Array, z: list[Array]) -> Array:
        """Return the lines of F and then e/σ, given [X y] and Z, whitened or not."""
        left = self.combinations.T @ columns
        effects = self.system.effects(self.solved)
        for term, own, batch in zip(self.owner.structure.terms, z, effects, strict=True):
            for column, by_level in zip(own, batch, strict=True):
                left -= column * term.levels.expand(by_level)
        left[-1] /= np.sqrt(self.scale)
        return np.asarray(left)

    @cached
    def _standardised(self) -> Array:
        """D⁻¹F, and in the last line D⁻¹e/σ."""
        return self._minus_effects(self._columns, self._z)

    def residuals(self) -> Array:
        """Return e, times the roots of the weights."""
        return np.asarray(self._standardised[-1] * np.sqrt(self.scale) / times(self._inverse_d, 1))

    def effect_ratios(self) -> Array:
        """Return each row's variance from the random effects, over that of its residual."""
        pairs = zip(self.system.covariances, self._z, strict=True)
        return np.asarray(sum(np.square(cov.root.T @ z).sum(axis=0) for cov, z in pairs))

    def solve(self, vector: Array) -> Array:
        """Return V⁻¹v for one line v."""
        whitened = self.matrix.whiten(times(self._inverse_d, vector))
        if self._z:
            z = self.criterion.structure
            effects = self.system.effects(self.system.solve(z.tdot(whitened)))
            whitened = whitened - z.dot(effects)
        return np.asarray(times(self._inverse_d, self.matrix.whiten(whitened, transposed=True)))

    @cached
    def _table_derivatives(self) -> Array:
        return derivatives(self.owner.correlation.table, self.phi)

    def _z_times_covariance(self) -> list[Array]:
        """Return each row's z, times the covariance of its levels' effects given the data."""
        result = [np.zeros(z.shape) for z in self._z]
        for (f, g), block in self.system.covariance().items():
            by_row = self.owner.structure.cells[f, g].rows.expand(block)
            result[f] += product(by_row, self._z[g][:, None])[:, 0]
            if f != g:
                result[g] += product(transposed(by_row), self._z[f][:, None])[:, 0]
        return result

    def derivatives(self) -> Slopes:
        """Return the derivatives in each Σ, and in the free parameters."""
        in_covariances, in_sigma = super().derivatives()
        # Within a group, D⁻¹ED⁻¹ is the sum of the products of these lines.
        left = right = self._standardised if self.criterion.reml else self._standardised[-1:]
        if self._z:
            left = np.vstack([left, *self._z])
            right = np.vstack([right, *self._z_times_covariance()])
        in_phi = self._table_derivatives @ self.matrix.slopes(left, right)
        in_gamma = np.empty(0)
        if len(self.gamma):
            by_row = np.einsum("ji,ji->i", left, self.matrix.solve(right))
            in_gamma = 2 * (self.owner.covariate_totals - self.owner.covariates @ by_row)
        return in_covariances, np.concatenate([in_sigma, in_phi, in_gamma])

    def _residual_shifts(self, line: Array) -> Array:
        """Return (∂R)R⁻¹v for each of R's parameters, whitened. ``line`` is D⁻¹v."""
        matrix, covariates, changes = self.matrix, self.owner.covariates, [line[:0]]
        if len(self.phi):
            changes.append(matrix.whiten(matrix.changes(self._table_derivatives, line)))
        if len(self.gamma):
            changes.append(matrix.whiten(covariates * line))
            changes[-1] += matrix.colour(covariates * matrix.solve(line), transposed=True)
        return np.vstack(changes)

    def _shifts(self, line: int) -> Array:
        """Return (∂V)V⁻¹v for each parameter but log σ, whitened.

        The ``line`` v is a column of X(X'V⁻¹X)^(-1/2) or, if it is the last, (y − Xβ)/σ.
        """
        shifts = self._residual_shifts(self._standardised[[line]])
        if not self._z:
            return shifts
        scores = [batch[:, [line]] for batch in self.system.scores(self.solved)]
        by_level = self.system.shifts(scores)
        each = [[batch[:, [i]] for batch in by_level] for i in range(by_level[0].shape[1])]
        of_effects = np.array([self.criterion.structure.dot(effects) for effects in each])
        return np.vstack([of_effects / np.sqrt(self.scale if line == -1 else 1), shifts])

    @cached
    def shifts(self) -> Array:
        """The vectors c = (∂V)V⁻¹(y − Xβ)/σ, one for each parameter but log σ, whitened."""
        return self._shifts(-1)

    @cached
    def _whitened_residuals(self) -> Array:
        """F and e/σ, whitened."""
        z = [term.columns for term in self.criterion.structure.terms]
        return self._minus_effects(self._whitened, z)

    def _products_with_p(self, lines: Array) -> Array:
        """Return u'Pv for all pairs of whitened lines, with P = V⁻¹ − V⁻¹X(X'V⁻¹X)⁻¹X'V⁻¹."""
        explained = self._whitened_residuals[:-1] @ lines.T
        products = lines @ lines.T - explained.T @ explained
        if self._z:
            scaled = self.system.scaled(self.criterion.structure.tdot(lines))
            products -= total_inner(scaled, self.system.factors.solve(scaled))
        return np.asarray(products)

    def excess_covariance(self) -> Array:
        """Return what estimating V adds to Var(β), in coordinates in which Var(β) is I.

        For parameters that are uncorrelated and have unit variance, and K = V⁻¹X(X'V⁻¹X)^(-1/2),
        that is the sum of K'(∂V)P(∂V)K (Kackar and Harville 1984).
        """
        directions = np.sqrt(2) * curved_directions(self.information, self.parameters.units).T
        changes = np.array([directions @ self._shifts(j) for j in range(len(self.coef))])
        by_parameter = changes.swapaxes(0, 1)
        return sum(map(self._products_with_p, by_parameter), np.zeros(self.root.shape))

    def average_information(self) -> Array:
        """Return c'Pc, the average of the observed and the expected information."""
        information = self._products_with_p(self.shifts)
        with_sigma = 2 * self.shifts @ self._whitened_residuals[-1]
        of_sigma = 4 * self.squares / self.scale
        if not self.has_sigma:
            # σ is profiled out, which leaves the Schur complement of its entry.
            return np.asarray(information - np.outer(with_sigma, with_sigma) / of_sigma)
        place = self.parameters.free_span.start
        information = np.insert(information, place, with_sigma, axis=0)
        column = np.insert(with_sigma, place, of_sigma)
        return np.asarray(np.insert(information, place, column, axis=1))
