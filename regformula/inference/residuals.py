"""Each row's residuals and leverage, on which covariances and diagnostics are built.

The residuals are those that an estimate gives, and those that any model with a mean has. The
leverages are the diagonal of the hat matrix: h_i = w_i x_i' B x_i, where B is the inverse of
Σ w_i x_i x_i'.
"""

from __future__ import annotations

import numpy as np

from regformula.core.capabilities import Leverage, Residuals, Scores
from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.design.basis import Basis
from regformula.design.block import Block, times
from regformula.errors import Error, listing

# A leverage this close to 1 is 1: the row alone determines its own fitted value.
_NEARLY_ONE = 1e-10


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


def whitened_over_sigma(fit: Fit) -> Array:
    """Return Pearson's residuals of a fit by least squares."""
    return np.asarray(residuals(fit, "whitened") / (np.sqrt(fit.scale) or np.nan))


def whiten(block: Block, errors: Array) -> Array:
    """Multiply errors by the roots of their weights; those of one repeat of each row."""
    return errors if block.rows.weights is None else errors * np.sqrt(block.rows.unit_weights)


def check_has_leverage(fit: Fit, need: str, instead: str = "") -> Leverage:
    """Return the capability, or raise. ``need`` is what was asked for, as in "HC3"."""
    if fit.absorbs:
        way_out = instead or "Use C() for them."
        raise Error(
            f"{need[0].upper()}{need[1:]} is not available with absorbed factors. {way_out}"
        )
    return fit.require(Leverage, need, instead)


def instruments(fit: Fit) -> Basis | None:
    """Return the columns of the scores, if they are not the design's own."""
    scores = fit.find(Scores)
    basis = scores.columns(fit)[1][0] if scores else fit.working.main.basis
    return None if basis is fit.working.main.basis else basis


def leverage(fit: Fit, block: Block) -> Array:
    """Return a block's leverages; with frequency weights, of one repeat of each row."""
    information = fit.require(Leverage, "leverages").information(fit, block)
    whitened = block.dot(fit.working.triangle)
    basis = instruments(fit)
    partners = whitened if basis is None else Block(block.rows, basis).dot(fit.working.triangle)
    hat = times(information, np.einsum("ij,ij->j", whitened, partners))
    repeats = block.rows.frequencies
    return np.asarray(np.minimum(hat if repeats is None else hat / repeats, 1))


def room_left(hat: Array) -> Array:
    """Return 1 - h, or NaN where the leverage is 1."""
    return np.where(hat < 1 - _NEARLY_ONE, 1 - hat, np.nan)
