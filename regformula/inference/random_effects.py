"""Tables of random effects and their variances, and the parametric bootstrap.

That bootstrap fits the model again to responses that it has itself simulated.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from regformula.core.capabilities import group_effects
from regformula.core.fit import Covariance, Fit
from regformula.core.quantities import Quantities, check_alpha
from regformula.data.values import Array
from regformula.errors import Error, SeparationError, choose, warn
from regformula.inference.covariances.bootstrap import replicate


def variances(fit: Fit, method: str | None, alpha: float) -> pd.DataFrame:
    """Return the variances, and by ``method`` intervals for their roots and the correlations."""
    choose("method", method, [None, "profile"])
    check_alpha(alpha)
    grouped = group_effects(fit)
    table = grouped.variances(fit)
    if method:
        table[["conf_low", "conf_high"]] = grouped.intervals(fit, alpha)
    return table


def effects(fit: Fit, alpha: float) -> pd.DataFrame:
    """Return each level's effects, with normal intervals that take the parameters as known."""
    table = group_effects(fit).effects(fit)
    found = Quantities(table["estimate"].to_numpy(), table["std_error"].to_numpy(), np.inf, False)
    table[["conf_low", "conf_high"]] = found.intervals(alpha)
    return table


def parametric_bootstrap(fit: Fit, reps: int, seed: int, progress: bool) -> pd.DataFrame:
    """Return the coefficients, standard deviations and correlations of each refit."""

    def values(again: Fit) -> Array:
        table = group_effects(again).variances(again)
        return np.concatenate([again.params, table["std_dev"].fillna(table["correlation"])])

    names, table = list(fit.names), group_effects(fit).variances(fit)
    for (group, term), is_single in table["std_dev"].notna().items():
        effect = f"{term} | {group}" if term else group
        names.append(f"sd({effect})" if is_single or ", " not in term else f"cor({effect})")
    draws, warnings = _refits(fit, values, reps, seed, progress)
    for warning in warnings:
        warn(warning)
    return pd.DataFrame(draws, columns=names)


def parametric_covariance(
    fit: Fit, reps: int = 999, seed: int = 0, progress: bool = True
) -> Covariance:
    """Return the covariance of the refits' working coefficients."""
    draws, warnings = _refits(fit, lambda again: again.working.coef, reps, seed, progress)
    return replace(
        fit.covariance,
        matrix=np.atleast_2d(np.cov(draws.T)),
        description=f"from {reps:,} parametric bootstrap samples (seed {seed})",
        warnings=warnings,
    )


def _refits(
    fit: Fit, values: Callable[[Fit], Array], reps: int, seed: int, progress: bool
) -> tuple[Array, tuple[str, ...]]:
    """Return a function of each refit, and a warning if some had no estimate."""
    grouped, rows = group_effects(fit), fit.design.held("The bootstrap")
    if rows.frequencies is not None:
        raise Error("The parametric bootstrap draws each row anew, so repeat the rows themselves.")
    if fit.working.is_separated:
        raise Error("Separated estimates cannot be bootstrapped. Merge the levels that separate.")
    model = replace(fit, options=fit.estimation_options)

    def of_new_response(random: np.random.Generator) -> Array:
        simulated = replace(rows, response=grouped.simulate(fit, random))
        again = model.refit(fit.design.with_rows(simulated))
        if again.working.is_separated:
            raise SeparationError("A coefficient is infinite.")
        return values(again)

    return replicate(of_new_response, reps, seed, progress, "Simplify the model.")
