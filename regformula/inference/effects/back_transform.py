"""From the scale of averaging back to the response, by undoing a link, logarithm or square root."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from regformula.core.fit import Fit
from regformula.errors import DataError
from regformula.expressions.nodes import Apply, Constant, Node, spell_node
from regformula.inference.annotated import scale_of
from regformula.inference.effects.averaging import is_linear
from regformula.inference.estimability import Linearised
from regformula.numerics.links import Curve

# For each kind of logarithm: the natural log of its base, and what it adds to its argument first.
_LOGARITHMS = {
    "log": (1.0, 0),
    "log1p": (1.0, 1),
    "log2": (math.log(2), 0),
    "log10": (math.log(10), 0),
}
# The functions that leave a response on a scale where a ratio means what it says.
_ARITHMETIC = frozenset("+ - * / negate as_float astype abs round pmin pmax ifelse".split())
# The functions that make a response of 0s and 1s, whatever they are given.
_CONDITIONS = frozenset("< <= > >= == != & | ! in isin".split())


class BackTransform(NamedTuple):
    """A function from the scale of the averages to that of the table, and its derivative."""

    inverse: Curve
    slope: Curve
    scale: str


def back_transform(fit: Fit, averaged: str, wanted: str) -> BackTransform | None:
    """Return how to get from what was averaged to what is wanted, if they differ."""
    predictor = fit.predictor(wanted)
    if averaged != wanted:
        return BackTransform(predictor.link.inverse, predictor.link.slope, scale_of(fit, wanted))
    response = fit.schema.inputs.response
    if wanted == "mean" and is_linear(predictor) and response is not None:
        return _inverse_of(response.node)
    return None


def for_ratios(fit: Fit, which: str) -> BackTransform | None:
    """Return how to undo the response's transformation, or raise if it cannot be undone.

    A ratio of means of log(y) would depend on the units of y.
    """
    response, predictor = fit.schema.inputs.response, fit.predictor(which)
    if fit.conventions.is_relative:
        what = str(fit.conventions.mean).replace("relative ", "")
        of_logarithm = BackTransform(np.exp, np.exp, f"the geometric mean of {what}")
        return of_logarithm if which == "linear" else None
    if which == "linear" or response is None or response.is_factor or fit.conventions.event:
        return None
    back = _inverse_of(response.node)
    if back is None and is_linear(predictor) and _is_transformed(response.node):
        raise DataError(
            f"A ratio of means of {response.label} is no ratio of the response itself, and only "
            "logarithms and square roots can be undone. Use differences, a GLM with "
            f'link="log", or which="linear" for the ratio of means of {response.label}.'
        )
    return back


def on_log_scale(mean: Linearised, back: BackTransform | None, comparison: str) -> Linearised:
    """Return the logarithms of averages, or of their odds, after transforming them back."""
    if back:
        mean = mean.mapped(back.inverse(mean.values), back.slope(mean.values))
    p = mean.values
    if (p < 0).any() or (comparison == "odds_ratio" and (p > 1).any()):
        needed = "positive means" if comparison == "ratio" else "probabilities"
        raise DataError(
            f"Each {comparison.replace('_', ' ')} needs {needed}, but the averages run from "
            f"{np.nanmin(p):g} to {np.nanmax(p):g}. Compare them by their difference."
        )
    with np.errstate(all="ignore"):
        if comparison == "ratio":
            return mean.mapped(np.log(p), 1 / p)
        return mean.mapped(np.log(p) - np.log1p(-p), 1 / (p * (1 - p)))


def _is_transformed(node: Node) -> bool:
    """Return whether a response is more than plain arithmetic or a condition."""
    if not isinstance(node, Apply) or node.function.name in _CONDITIONS:
        return False
    is_reciprocal = node.function.name == "/" and not node.args[0].columns
    is_arithmetic = node.function.name in _ARITHMETIC and not is_reciprocal
    return not is_arithmetic or any(map(_is_transformed, node.args))


def _inverse_of(response: Node) -> BackTransform | None:
    """Return the inverse of a response such as ``log(y)``, ``log10(y + 1)`` or ``sqrt(y)``."""
    if not isinstance(response, Apply) or not response.rowwise:
        return None
    name, (inner, *options) = response.function.name, response.children
    inner, added = _split_constant(inner)
    if name == "sqrt":
        scale = f"the mean of {spell_node(inner)} by square roots"
        return BackTransform(lambda u: np.maximum(u, 0) ** 2 - added, lambda u: 2 * u, scale)
    if name not in _LOGARITHMS:
        return None
    log_base, one = _LOGARITHMS[name]
    match options:
        case [Constant(base)]:
            log_base = math.log(base)
        case [_, *_]:
            return None
    return BackTransform(
        lambda u: np.exp(log_base * u) - one - added,
        lambda u: log_base * np.exp(log_base * u),
        f"the geometric mean of {spell_node(inner)}",
    )


def _split_constant(node: Node) -> tuple[Node, float]:
    """Split ``y + 1`` into ``y`` and 1."""
    if isinstance(node, Apply) and node.function.name == "+" and len(node.args) == 2:
        for variable, other in (node.args, node.args[::-1]):
            if isinstance(other, Constant):
                return variable, float(other.value)
    return node, 0.0


def transformed(table: pd.DataFrame, back: BackTransform) -> pd.DataFrame:
    """Return a table with its estimates, standard errors and intervals transformed back."""
    estimates = table["estimate"].to_numpy()
    with np.errstate(all="ignore"):
        ends = np.sort(back.inverse(table[["conf_low", "conf_high"]].to_numpy()), axis=1)
        return table.assign(
            estimate=back.inverse(estimates),
            std_error=table["std_error"] * np.abs(back.slope(estimates)),
            conf_low=ends[:, 0],
            conf_high=ends[:, 1],
        )
