"""What each row does to a fit (Belsley, Kuh and Welsch 1980; for a GLM, Williams 1987).

Row i has the leverage h and the residual e at unit dispersion. The fit has p coefficients and the
scale s², or s₍ᵢ₎² without that row. In least squares:

    studentised residual   r = e / (s √(1 - h)), or externally t = e / (s₍ᵢ₎ √(1 - h))
    Cook's distance        r² h / (p (1 - h))
    DFFITS                 t √(h / (1 - h))
    DFBETA                 the bread times the row's score, over 1 - h

In other models these are the first step towards the fit without the row.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from regformula.caching import cached
from regformula.core.capabilities import Scores
from regformula.core.fit import Fit
from regformula.data.threads import in_parallel
from regformula.data.values import Array
from regformula.design.block import Block
from regformula.errors import Error
from regformula.inference.residuals import (
    check_has_leverage,
    instruments,
    kinds_of,
    leverage,
    residuals,
    room_left,
)

# The number of p-values that are worth handing to a thread.
_RUN = 2**14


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
        self._is_exact = check_has_leverage(fit, "influence").is_exact
        if instruments(fit) is not None:
            raise Error(
                f"Influence is not defined for {fit.name}, whose scores are not its own columns "
                "times residuals. Refit without a row by subset=."
            )
        self._fit, self._scale = fit, fit.scale or np.nan
        self.hat_matrix_diag = fit.design.collect(partial(leverage, fit), wide=True)
        self._room = room_left(self.hat_matrix_diag)
        self._whitened = residuals(fit, "whitened")
        self.resid_studentized = self._whitened / np.sqrt(self._scale * self._room)
        self.resid_studentized_internal = self.resid_studentized
        self._size = 2 * np.sqrt(fit.working.rank / fit.design.nobs)

    @property
    def resid(self) -> Array:
        """The residuals, over their standard deviations at unit dispersion."""
        return self._whitened.copy()

    @cached
    def _odds(self) -> Array:
        return np.asarray(self.hat_matrix_diag / self._room)

    @cached
    def _deviance(self) -> Array:
        """The deviance residuals, each over the root of 1 - leverage."""
        has_own = not self._is_exact and "deviance" in kinds_of(self._fit)
        values = residuals(self._fit, "deviance") if has_own else self._whitened
        return np.asarray(values / np.sqrt(self._room))

    @cached
    def _without(self) -> Array:
        """The root of the scale with each row left out."""
        fit = self._fit
        deviance = fit.statistic("deviance") or fit.scale * fit.df_resid
        with np.errstate(all="ignore"):
            scale = (deviance - self._deviance**2) / (fit.df_resid - 1)
        return np.asarray(np.sqrt(np.where(scale > 0, scale, np.nan)))

    @property
    def resid_studentized_external(self) -> Array:
        """The residuals of each row from the fit without it; for a GLM, Williams' approximation."""
        hat, pearson = self.hat_matrix_diag, self.resid_studentized
        size = np.sqrt(self._room * self._deviance**2 + hat * pearson**2 * self._scale)
        # A model uses t just where it estimates its dispersion.
        has_scale = self._fit.estimate.use_t
        return np.asarray(np.sign(pearson) * size / (self._without if has_scale else 1))

    @cached
    def _dffits(self) -> Array:
        return np.asarray(self._deviance * np.sqrt(self._odds) / self._without)

    @cached
    def _cooks(self) -> Array:
        return np.asarray(
            self.resid_studentized**2 * self._odds / (self._fit.working.rank or np.nan)
        )

    @property
    def cooks_distance(self) -> tuple[Array, Array]:
        """Cook's distances, and their p-values."""
        # The p-values take longer than all the rest, so long data shares them among the cores.
        tail = partial(special.fdtrc, self._fit.working.rank, self._fit.df_resid)
        runs = [self._cooks[i : i + _RUN] for i in range(0, len(self._cooks), _RUN)]
        return self._cooks, np.concatenate(in_parallel(tail, runs))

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
        fit = self._fit
        scores = fit.require(Scores, "changes in the coefficients")
        per_score = (fit.gradients @ scores.bread(fit)).T

        def changes(block: Block) -> Array:
            repeats = 1 if block.rows.frequencies is None else block.rows.frequencies
            return np.asarray(block.dot(per_score) * (scores.weights(fit, block) / repeats))

        values = fit.design.collect(changes, wide=True) / self._room
        values[~np.isfinite(self._fit.params)] = np.nan
        return np.asarray(values.T)

    @cached
    def dfbetas(self) -> Array:
        """`dfbeta` in standard errors."""
        working = self._fit.working
        unit = np.sqrt(working.covariance_of_params(working.bread).diagonal()[self._fit.shown])
        scale = self._without[:, None] if self._is_exact else np.sqrt(self._scale)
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
        return pd.DataFrame(columns, self._fit.design.index)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_") or hasattr(type(self), name):
                return object.__getattribute__(self, name)
            raise AttributeError(
                f'Influence has no {name}. See summary_frame() and res.plot("diagnostics"), or for '
                "statsmodels' other measures res.to_statsmodels().get_influence()."
            )
