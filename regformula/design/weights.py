"""Settle what ``weights=`` means for a response, so that an estimator sees one weight a row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from regformula.data.source import Chunk
from regformula.data.values import Array, as_float
from regformula.design.binding import Binding
from regformula.design.inputs import Input, Tally
from regformula.design.request import Request
from regformula.design.survey import count_units
from regformula.errors import DataError, Error

# A number within this share of a whole number is one, but for rounding.
_WHOLE = 1e-9


def settle_weights(request: Request, binding: Binding) -> tuple[Request, Binding]:
    """Give ``weights=`` its meaning, and find the mean of the sampling weights.

    For a measured response, weights are inverse variances, and their scale cancels. Any other model
    has no free variance, so a weight of 1,000 claims the information of 1,000 rows. That is true of
    the trials of a proportion and the exposure of a rate. For 0s and 1s, labels, counts and
    censored values it is true only of repeats, and so fractions must be sampling weights. Whole
    numbers may be either, and the standard errors differ by the root of their size, so the user has
    to say which.

    The request that is returned names that meaning, so a part of the rows cannot get another.
    """
    inputs, kind = binding.inputs, binding.response.kind
    if inputs.weights and kind != "numbers" and request.weights_are != "counts":
        is_unsettled = request.weights_are == "unsettled"
        # statsmodels takes the trials of a proportion as var_weights.
        if (is_unsettled or kind == "trials") and _is_proportion_or_rate(binding):
            request = replace(request, weights_are="counts")
        elif is_unsettled:
            _check_are_sampling_weights(binding, inputs.weights)
            request = replace(request, weights=None, sampling_weights=request.weights)
            inputs = replace(inputs, weights=None, sampling_weights=inputs.weights)
    if request.weights_are == "counts":
        inputs = replace(inputs, weights_are_counts=True)
    else:
        request = replace(request, weights_are="variances")
    if inputs.sampling_weights:
        inputs = replace(inputs, mean_sampling_weight=_mean(binding, inputs.sampling_weights))
        if not inputs.replicates:
            units = count_units(request.survey, inputs, binding.nodes, binding.whole)
            inputs = replace(inputs, units=units)
    return request, replace(binding, inputs=inputs)


def _is_proportion_or_rate(binding: Binding) -> bool:
    response = binding.response
    values = response.values
    if response.kind not in ("trials", "counts") or response.trials or values is None:
        return False
    return not values.is_factor and _has_fractions(binding, values)


def _check_are_sampling_weights(binding: Binding, weights: Input) -> None:
    if binding.inputs.sampling_weights:
        raise Error(
            "For this response, weights= would be sampling weights too. If they are repeats, "
            "give them as freq_weights=."
        )
    if not _has_fractions(binding, weights):
        raise DataError(
            f"The weights ({weights.label}) are whole numbers, which for this response may mean "
            "two things, with very different standard errors. If each row stands for that many "
            "observed cases, give them as freq_weights=. If they are a survey's weights or "
            "inverse probabilities, give them as sampling_weights=. var_weights= takes them as "
            "inverse variances, as statsmodels does."
        )


def _has_fractions(binding: Binding, item: Input) -> bool:
    def look(values: Array, repeats: Array) -> float:
        return float(np.count_nonzero(~np.isclose(values, np.round(values), _WHOLE, 0)))

    return _summed(binding, item, look)[0] > 0


def _mean(binding: Binding, item: Input) -> float:
    total, tally = _summed(binding, item, np.dot)
    return total / tally.observations


def _summed(
    binding: Binding, item: Input, function: Callable[[Array, Array], float]
) -> tuple[float, Tally]:
    """Add up a function of an input and the frequencies in the fitted rows. This is a pass."""
    inputs = binding.inputs

    def look(chunk: Chunk) -> tuple[float, Tally]:
        positions, tally = inputs.screen(chunk)
        fitted = slice(None) if positions is None else positions
        values = as_float(item.read(chunk))[fitted]
        if inputs.frequencies is None:
            return float(function(values, np.ones(len(values)))), tally
        return float(function(values, as_float(inputs.frequencies.read(chunk))[fitted])), tally

    total, tally = binding.reduce(look) or (0.0, Tally())
    tally.check_not_empty()
    return total, tally
