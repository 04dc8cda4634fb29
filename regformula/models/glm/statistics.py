"""A GLM's deviances and likelihoods, against the model with a constant and the offset alone.

The log-likelihood is that of a perfect fit less D / 2φ, where D is the deviance.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from regformula.core.fit import Fit
from regformula.core.quantities import ratio
from regformula.design.block import Block, times
from regformula.models.glm.capabilities import Distribution
from regformula.numerics.deviance import GlmLikelihood
from regformula.numerics.families import FamilyRows
from regformula.numerics.newton import minimise


def of(distribution: Distribution) -> dict[str, Any]:
    """Return the statistics of a family and link, each as a function of the fit."""
    functions: dict[str, Callable[[Distribution, Fit], float | None]] = {
        "pearson_chi2": _pearson_chi2,
        "null_deviance": _null_deviance,
        "llf": _llf,
        "llnull": _llnull,
    }
    bound = {name: partial(function, distribution) for name, function in functions.items()}
    return {**bound, "llr": _llr, "scale": _scale}


def _scale(fit: Fit) -> float:
    return fit.scale


def _llr(fit: Fit) -> float:
    return ratio(fit.statistic("null_deviance") - fit.statistic("deviance"), fit.scale)


def _pearson_chi2(distribution: Distribution, fit: Fit) -> float:
    working = fit.working
    return float(fit.design.reduce(lambda b: (distribution.at(working, b).pearson ** 2).sum()))


def _null_deviance(distribution: Distribution, fit: Fit) -> float:
    family, link, design = distribution.family, distribution.link, fit.design
    weight, total = design.reduce(lambda b: (b.total(np.ones(b.size)), b.total(b.response)))
    with np.errstate(all="ignore"):
        level = link.forward(total / weight)

    def at_the_mean(block: Block) -> float:
        eta = np.full(block.size, level)
        with np.errstate(all="ignore"):
            at = FamilyRows(family, link, block.response, eta, block.rows.weights)
            return float(at.deviance.sum())

    if not design.schema.inputs.offsets:
        return float(design.reduce(at_the_mean))
    offset = design.reduce(lambda block: block.total(block.rows.offset)) / weight
    likelihood = GlmLikelihood(design.constant(), family, link)
    start = likelihood(np.array([level - offset])) or likelihood(np.array([level]))
    best = start and minimise(likelihood, start, fit.scale)
    return best.deviance if best else np.nan


def _llf(distribution: Distribution, fit: Fit) -> float | None:
    deviance, scale = fit.statistic("deviance"), fit.scale
    # As in statsmodels, a normal model's likelihood is at its own best scale.
    if (distribution.family.name, distribution.link.name) == ("gaussian", "identity") and scale > 0:
        scale = deviance / fit.design.nobs
    return _log_likelihood(distribution, fit, deviance, scale)


def _llnull(distribution: Distribution, fit: Fit) -> float | None:
    if distribution.family.saturated is None:
        return None
    return _log_likelihood(distribution, fit, fit.statistic("null_deviance"), fit.scale)


def _log_likelihood(
    distribution: Distribution, fit: Fit, deviance: float, scale: float
) -> float | None:
    """Return the log-likelihood at a deviance and dispersion. A quasi-family has none."""
    saturated = distribution.family.saturated
    if saturated is None:
        return None
    if not scale > 0:
        return np.nan

    def perfect(block: Block) -> float:
        rows, repeats = block.rows, block.rows.frequencies
        weights = 1.0 if rows.weights is None else rows.weights
        weights = weights if repeats is None else weights / repeats
        terms = times(repeats, saturated(block.response, weights, rows.trials, scale))
        return float(terms.sum() if np.ndim(terms) else terms * block.size)

    return float(fit.design.reduce(perfect) - deviance / (2 * scale))
