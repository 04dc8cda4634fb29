"""The diagonal of the hat matrix: h_i = w_i x_i' B x_i, with B the inverse of Σ w_i x_i x_i'."""

from __future__ import annotations

import numpy as np

from regformula.core.capabilities import Leverage, Scores
from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.design.basis import Basis
from regformula.design.block import Block, times
from regformula.errors import Error

# A leverage this close to 1 is 1: the row alone determines its own fitted value.
_NEARLY_ONE = 1e-10


def check_has_leverage(fit: Fit, need: str, instead: str = "") -> Leverage:
    """Return the capability, or raise. ``need`` is what was asked for, as in "HC3"."""
    if fit.working.main.absorbed:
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
