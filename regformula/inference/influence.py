"""What each row does to a fit, and how much each term's variance is inflated."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy import special
from scipy.linalg import solve_triangular

from regformula.caching import cached
from regformula.data.values import Array
from regformula.design.block import Block
from regformula.errors import Error
from regformula.estimators.least_squares import solve
from regformula.estimators.solution import Solution
from regformula.inference.fit import Fit
from regformula.inference.prediction import residuals, residuals_of


class Influence:
    """Leave-one-out measures for every fitted row, from the model's own likelihood.

    Attributes
    ----------
    hat_matrix_diag : ndarray
        The leverages. Where one is 1, the other measures are NaN.
    resid_studentized_internal : ndarray
        The residuals over their standard errors. ``resid_studentized`` is the same.
    """

    def __init__(self, fit: Fit) -> None:
        solution = fit.solution
        if solution.family is None or solution.absorbed:
            raise Error("Influence needs a linear model or a GLM, with no absorbed factors.")
        self._fit, self._solution = fit, solution
        self._scale = scale = solution.scale or np.nan

        def rows(block: Block) -> Array:
            hat = np.minimum(solution.leverage(block, solution.at(block)), 1)
            room = np.where(hat < 1 - 1e-10, 1 - hat, np.nan)
            standard = residuals_of(solution, "pearson", block) / np.sqrt(scale * room)
            return np.array([hat, room, standard])

        values = solution.design.collect(rows, wide=True)
        self.hat_matrix_diag, self._room, self.resid_studentized = values
        self.resid_studentized_internal = self.resid_studentized
        self._size = 2 * np.sqrt(solution.rank / solution.design.nobs)

    @cached
    def _odds(self) -> Array:
        return np.asarray(self.hat_matrix_diag / self._room)

    @cached
    def _deviance(self) -> Array:
        """The deviance residuals, each over the root of 1 - leverage."""
        kind = "pearson" if self._solution.style == "linear" else "deviance"
        return np.asarray(residuals(self._solution, kind).to_numpy() / np.sqrt(self._room))

    @cached
    def _without(self) -> Array:
        """The root of the scale with each row left out."""
        solution = self._solution
        with np.errstate(all="ignore"):
            scale = (solution.deviance - self._deviance**2) / (solution.df_resid - 1)
        return np.asarray(np.sqrt(np.where(scale > 0, scale, np.nan)))

    @property
    def resid_studentized_external(self) -> Array:
        """The residuals of each row from the fit without it; for a GLM, Williams' approximation."""
        hat, pearson = self.hat_matrix_diag, self.resid_studentized
        size = np.sqrt(self._room * self._deviance**2 + hat * pearson**2 * self._scale)
        has_scale = self._solution.family is not None and self._solution.family.has_scale
        return np.asarray(np.sign(pearson) * size / (self._without if has_scale else 1))

    @cached
    def _dffits(self) -> Array:
        return np.asarray(self._deviance * np.sqrt(self._odds) / self._without)

    @cached
    def _cooks(self) -> Array:
        return np.asarray(self.resid_studentized**2 * self._odds / (self._solution.rank or np.nan))

    @property
    def cooks_distance(self) -> tuple[Array, Array]:
        """Cook's distances, and their p-values."""
        return self._cooks, special.fdtrc(self._solution.rank, self._solution.df_resid, self._cooks)

    @property
    def dffits(self) -> tuple[Array, float]:
        """The scaled change in each fitted value, and the usual threshold."""
        return self._dffits, self._size

    @property
    def dffits_internal(self) -> tuple[Array, float]:
        """`dffits` with the scale of all rows."""
        return self.resid_studentized * np.sqrt(self._odds), self._size

    @cached
    def dfbeta(self) -> Array:
        """The change in each coefficient that each row makes."""
        solution = self._solution
        response = (solution.mapping @ solution.bread)[self._fit.shown].T

        def changes(block: Block) -> Array:
            repeats = 1 if block.rows.frequencies is None else block.rows.frequencies
            return np.asarray(block.dot(response) * (solution.at(block).score / repeats))

        values = solution.design.collect(changes, wide=True) / self._room
        values[~np.isfinite(self._fit.params)] = np.nan
        return np.asarray(values.T)

    @cached
    def dfbetas(self) -> Array:
        """`dfbeta` in standard errors."""
        solution = self._solution
        unit = np.sqrt(solution.raw_covariance(solution.bread).diagonal()[self._fit.shown])
        scale = self._without[:, None] if solution.style == "linear" else np.sqrt(self._scale)
        with np.errstate(all="ignore"):
            return np.asarray(self.dfbeta / unit / scale)

    def summary_frame(self) -> pd.DataFrame:
        """Return all measures as a table, with statsmodels' columns."""
        columns = dict(zip("dfb_" + self._fit.names, self.dfbetas.T, strict=True)) | {
            "cooks_d": self._cooks,
            "standard_resid": self.resid_studentized,
            "hat_diag": self.hat_matrix_diag,
            "dffits_internal": self.dffits_internal[0],
            "student_resid": self.resid_studentized_external,
            "dffits": self._dffits,
        }
        return pd.DataFrame(columns, self._solution.design.index)


def vif(solution: Solution) -> pd.DataFrame:
    """Return Fox and Monette's generalised variance inflation factor of each term."""
    layout, kept = solution.design.layout, solution.design.basis.kept
    if solution.root is None:
        return vif(solve(solution.design))
    # The covariance is F F' with F triangular, and its inverse is the centred cross-products.
    start = int(layout.has_intercept and not solution.absorbed)
    factor, kept = solution.to_raw(solution.root)[kept][start:, start:], kept[start:]
    inverse = solve_triangular(factor, np.eye(len(factor))) if len(factor) else factor
    is_tied = (
        solution.null.raw().any(axis=1) if solution.null else np.zeros(len(layout.names), bool)
    )
    rows = {}
    for label, span in layout.spans.items():
        if label == "Intercept" or not span:
            continue
        own = (kept >= span.start) & (kept < span.stop)
        volume = sum(
            np.log(np.abs(np.linalg.qr(m).R.diagonal())).sum()
            for m in (factor[own].T, inverse[:, own])
        )
        gvif = np.inf if np.take(is_tied, span).any() else np.exp(2 * volume)
        gvif = np.nan if np.isinf(solution.params[span]).any() else gvif
        rows[label] = (gvif, len(span), gvif ** (0.5 / len(span)))
    return pd.DataFrame(rows.values(), pd.Index(rows, name="term"), ["gvif", "df", "gvif_adjusted"])
