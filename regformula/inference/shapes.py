"""The labels of a fit's parameters: a list, or a table with a column for each outcome."""

from __future__ import annotations

from dataclasses import dataclass

import pandas as pd

from regformula.core.capabilities import Capability
from regformula.core.fit import Fit
from regformula.data.values import Array


@dataclass(frozen=True)
class ByOutcome(Capability):
    """The parameters are the design's coefficients once for each of these outcomes.

    They are then shaped as those of statsmodels' MNLogit.
    """

    outcomes: tuple[str, ...]


def labelled(fit: Fit, values: Array) -> pd.Series | pd.DataFrame:
    """Return a copy of one value for each parameter, with its labels."""
    shape = fit.find(ByOutcome)
    if shape is None:
        return pd.Series(values.copy(), fit.names.view(), copy=False)
    table = values.reshape(len(shape.outcomes), -1).T
    return pd.DataFrame(table, fit.working.main.basis.layout.names, copy=True)


def index_of(fit: Fit) -> pd.Index:
    """Return the labels of the parameters, one after another."""
    shape = fit.find(ByOutcome)
    if shape is None:
        return fit.names
    levels = [shape.outcomes, fit.working.main.basis.layout.names]
    return pd.MultiIndex.from_product(levels, names=[fit.schema.response, None])


def labelled_ends(fit: Fit, ends: pd.DataFrame) -> pd.DataFrame:
    """Return confidence intervals under the labels that go with the parameters' shape."""
    if fit.find(ByOutcome) is None:
        return ends
    return pd.DataFrame(ends.to_numpy(), index_of(fit), ["lower", "upper"])
