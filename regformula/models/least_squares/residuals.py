"""A linear model's residuals, and the statistics of their shape that its summary ends with."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from regformula.core.fit import Fit
from regformula.core.statistics import Label
from regformula.data.values import Array
from regformula.design.block import Block
from regformula.inference.autocorrelation import panel_grid
from regformula.inference.residual_shape import Shape
from regformula.inference.residuals import whiten


def in_block(fit: Fit, block: Block) -> Array:
    """Return y - Xβ, from the shifted response so that a large mean costs no digits."""
    return np.asarray(block.target - block.dot(fit.working.coef))


def _whitened_in_block(fit: Fit, block: Block) -> Array:
    return whiten(block, in_block(fit, block))


def _response(fit: Fit) -> Array:
    return fit.design.collect(partial(in_block, fit))


def _whitened(fit: Fit) -> Array:
    return fit.design.collect(partial(_whitened_in_block, fit))


def _pearson(fit: Fit) -> Array:
    return _whitened(fit) / (math.sqrt(fit.scale) or np.nan)


KINDS = {"response": _response, "whitened": _whitened, "deviance": _whitened, "pearson": _pearson}


def _shape(fit: Fit) -> Shape:
    if fit.is_perfect:
        return Shape(fit.design.nobs, math.nan, math.nan, math.nan)
    unit = math.sqrt(fit.scale)
    shape = Shape.of(fit.design, lambda block: _whitened_in_block(fit, block) / unit)
    grid = panel_grid(fit)
    return shape if grid is None else shape.in_time(_whitened(fit) / unit, grid)


def _of_shape(name: str, fit: Fit) -> float:
    return float(getattr(fit.once(_shape), name))


SHAPE_LABELS = {
    "omnibus": Label("Omnibus", "%.3f", in_glance=False),
    "omnibus_pvalue": Label("Prob(Omnibus)", "%.3f", in_glance=False),
    "skew": Label("Skew", "%.3f", in_glance=False),
    "kurtosis": Label("Kurtosis", "%.3f", in_glance=False),
    "durbin_watson": Label("Durbin-Watson", "%.3f", in_glance=False),
    "jarque_bera": Label("Jarque-Bera (JB)", "%.3f", in_glance=False),
    "jarque_bera_pvalue": Label("Prob(JB)", "%.3f", classic_digits="%#.3g", in_glance=False),
}
SHAPE_STATISTICS = {name: partial(_of_shape, name) for name in SHAPE_LABELS}
