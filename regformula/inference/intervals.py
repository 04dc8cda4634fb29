"""Confidence intervals of the parameters, by any method that a fit has."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import pandas as pd

from regformula.core.capabilities import Capability, Deviance
from regformula.core.fit import Fit
from regformula.errors import choose
from regformula.inference import profile


@dataclass(frozen=True)
class Intervals(Capability):
    """A model's own methods for ``conf_int``, by name: functions of the fit and of alpha."""

    methods: Mapping[str, Callable[[Fit, float], pd.DataFrame]]


def intervals(fit: Fit, alpha: float, method: str) -> pd.DataFrame:
    """Return the lower and upper ends, in the columns 0 and 1."""
    own = fit.find(Intervals) or Intervals({})
    choose("method", method, dict.fromkeys(["auto", "wald", "profile", *own.methods]))
    if method in own.methods:
        return own.methods[method](fit, alpha)
    deviance = fit.find(Deviance)
    # The profile of a quadratic is Wald's interval.
    if method == "auto" or (deviance and deviance.is_quadratic):
        return pd.DataFrame(fit.coefficients.intervals(alpha), fit.names)
    if method == "wald":
        symmetric = replace(fit.coefficients, are_positive=False)
        return pd.DataFrame(symmetric.intervals(alpha), fit.names)
    return pd.DataFrame(profile.intervals(fit, alpha), fit.names)
