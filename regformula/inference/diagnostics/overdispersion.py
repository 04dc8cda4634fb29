"""Counts that vary more than their model allows make its standard errors too small.

With e each count's residual and v its variance under the model, the dispersion is Σ e² / Σ v.
A Poisson count has Var(e²) = 2v² + v, so Σ e² is about a multiple of a χ² with

    ν = 2 (Σ v)² / Σ (2v² + v)

degrees of freedom (Satterthwaite's approximation). Pearson's Σ e² / v would not do for a warning:
one count whose mean is tiny makes it huge.
"""

from __future__ import annotations

import numpy as np
from scipy import special

from regformula.data.values import Array
from regformula.design.block import times

# From this dispersion on, a 95% interval covers less than 92%.
_HARMFUL = 1.25
# The p-value below which the excess is not put down to chance.
_CLEAR = 1e-3


def dispersion_sums(residuals: Array, variances: Array, repeats: Array | None = None) -> Array:
    """Return Σ e², Σ v and Σ v² of some counts. Those of blocks of rows add up."""
    repeated = times(repeats, variances)
    return np.array([times(repeats, residuals) @ residuals, repeated.sum(), repeated @ variances])


def overdispersion_warnings(sums: Array, residual_share: float, remedy: str) -> list[str]:
    """Return a warning if the counts are clearly overdispersed. It is for model-based errors.

    ``sums`` are from `dispersion_sums`. ``residual_share`` is the residual degrees of freedom over
    the number of counts, and ``remedy`` a sentence that names the right tools.
    """
    squares, variances, squared_variances = sums.tolist()
    if not variances * residual_share > 0:
        return []
    dispersion = squares / (variances * residual_share)
    df = residual_share * 2 * variances**2 / (2 * squared_variances + variances)
    if not (dispersion > _HARMFUL and special.chdtrc(df, df * dispersion) < _CLEAR):
        return []
    return [
        f"The counts are overdispersed: their variance is {dispersion:.3g} times the model's, so "
        f"these standard errors and p-values are too small. {remedy}"
    ]
