"""Sandwich covariances for scores that are correlated over time (Newey and West 1987).

With L lags, the meat is M = Σ (1 - |s - t| / (L + 1)) u_s u_t' over pairs of times at most L apart.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from regformula.core.covariance import Covariance
from regformula.core.fit import Fit
from regformula.design.stack import Stack
from regformula.errors import Error, choose, count
from regformula.inference.sandwich import Scored, default_lags, small_sample


def newey_west(
    fit: Fit, maxlags: int | None = None, use_correction: bool = False, kernel: str = "bartlett"
) -> Covariance:
    """Return the covariance for one series, whose rows are in time order."""
    choose("kernel", kernel, ["bartlett"])
    scored, rows = Scored(fit), fit.design.held("Newey-West's covariance")
    if fit.working.main.absorbed:
        raise Error(
            "With absorbed factors, Newey-West errors need each row's unit and time. Give the "
            'model panel=("id", "year"), or use clusters.'
        )
    if rows.frequencies is not None:
        raise Error(
            "Newey-West errors need rows in time order, which frequency weights do not have."
        )
    lags = default_lags(rows.size) if maxlags is None else maxlags
    if not 0 <= lags < rows.size or lags % 1:
        raise Error(f"maxlags must be a whole number from 0 to {rows.size - 1:,}, not {maxlags}.")
    scores = scored.design.collect(lambda block: Stack.dense(*scored.of(block)), wide=True)
    # Bartlett's weights are the overlaps of moving windows, so one product does for all lags.
    width = int(lags) + 1
    windows = np.pad(scores, ((0, 0), (0, width - 1))).cumsum(axis=1)
    windows[:, width:] -= windows[:, :-width]
    factor = small_sample(fit, fit.design.nobs) if use_correction else 1
    description = f"Newey-West (HAC) with {count(lags, 'lag')}"
    return replace(scored.around(factor * windows @ windows.T / width, description), use_t=False)
