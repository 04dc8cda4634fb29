"""Residuals: those that an estimate gives, and those that any model with a mean has."""

from __future__ import annotations

import numpy as np

from regformula.core.capabilities import Residuals
from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.design.block import Block
from regformula.errors import Error, listing


def kinds_of(fit: Fit) -> list[str]:
    """Return the kinds of residual that a fit has."""
    own = fit.find(Residuals)
    kinds = list(own.kinds) if own else []
    mean = fit.predictor()
    if not mean.outcomes:
        kinds.append("response")
        # With no link and no more said, the weights are all that is known of the variance.
        if own is None and fit.link.name == "identity":
            kinds.append("whitened")
    return list(dict.fromkeys(kinds))


def residuals(fit: Fit, kind: str) -> Array:
    """Return one residual for each fitted row."""
    own = fit.find(Residuals)
    if own and kind in own.kinds:
        return own.kinds[kind](fit)
    if kind not in (kinds := kinds_of(fit)):
        others = f"It has {listing(kinds)}." if kinds else "See predict()."
        raise Error(f"This {fit.name} fit has no {kind} residuals. {others}")

    def in_block(block: Block) -> Array:
        mean, stack = fit.predictor(), fit.stack(block)
        eta = mean.at_limits(fit.working.linear(stack), fit.working, stack)
        errors = block.response - mean.values(eta)[0]
        return whiten(block, errors) if kind == "whitened" else np.asarray(errors)

    return fit.design.collect(in_block)


def whiten(block: Block, errors: Array) -> Array:
    """Multiply errors by the roots of their weights; those of one repeat of each row."""
    weights, repeats = block.rows.weights, block.rows.frequencies
    if weights is None:
        return errors
    return np.asarray(errors * np.sqrt(weights if repeats is None else weights / repeats))
