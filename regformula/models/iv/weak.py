"""Standard errors that allow for weak instruments.

With weak instruments the estimate of the endogenous coefficient β is biased towards least squares,
and its usual standard error is smallest just where the bias is worst. So that error is enlarged,
until the 95% interval holds all of Anderson and Rubin's set, which is valid at any strength.

The other coefficients move with β along d = B a / a'B a, where B is the bread and a picks out β.
So the covariance V becomes

    V + (s² - a'V a) d d',

with s the enlarged error. Every test, slope, mean and prediction then allows for it. If the set is
unbounded or empty, there is no variance along d.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from regformula.core.covariance import Covariance
from regformula.core.fit import Fit
from regformula.models.iv.anderson_rubin import accepted
from regformula.models.iv.two_stage import TwoStages

# The level of the interval that the standard error is made for.
_ALPHA = 0.05


def widened(stages: TwoStages, fit: Fit) -> Covariance:
    """Return the covariance of a fit with one endogenous regressor, widened as far as needed."""
    ((name, coordinates),) = stages.endogenous.items()
    position, covariance = fit.names.get_loc(name), fit.covariance
    estimate, error = fit.params[position], fit.bse[position]
    if not error > 0:
        return covariance
    gradient = fit.gradients[position]
    moves = fit.working.bread @ gradient
    length = np.sqrt(gradient @ moves)
    description = f"{covariance.description}, widened for weak instruments"
    covariance = replace(covariance, is_own=False, description=description)
    ends = np.array(accepted(stages, fit, name, coordinates, _ALPHA))
    if not ends.size or np.isinf(ends).any():
        others = [] if covariance.unknown is None else [covariance.unknown]
        return replace(covariance, unknown=np.column_stack([*others, moves / length]))
    critical = np.broadcast_to(fit.coefficients.critical(_ALPHA), len(fit.params))[position]
    needed = np.abs(ends - estimate).max() / critical
    direction = moves / length**2
    added = max(needed**2 - error**2, 0) * np.outer(direction, direction)
    reserve = None if covariance.reserve is None else covariance.reserve + added
    return replace(covariance, matrix=covariance.matrix + added, reserve=reserve)
