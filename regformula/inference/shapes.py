"""The labels of a fit's parameters: a list, or a table with a column for each outcome."""

from __future__ import annotations

import pandas as pd

from regformula.core.fit import Fit
from regformula.data.values import Array


def labelled(fit: Fit, values: Array) -> pd.Series | pd.DataFrame:
    """Return a copy of one value for each parameter, with its labels."""
    outcomes = fit.conventions.outcomes
    if not outcomes:
        return pd.Series(values.copy(), fit.names.view(), copy=False)
    table = values.reshape(len(outcomes), -1).T
    return pd.DataFrame(table, fit.working.main.basis.layout.names, copy=True)


def index_of(fit: Fit) -> pd.Index:
    """Return the labels of the parameters, one after another."""
    outcomes = fit.conventions.outcomes
    if not outcomes:
        return fit.names
    levels = [outcomes, fit.working.main.basis.layout.names]
    return pd.MultiIndex.from_product(levels, names=[fit.schema.response, None])


def labelled_ends(fit: Fit, ends: pd.DataFrame) -> pd.DataFrame:
    """Return confidence intervals under the labels that go with the parameters' shape."""
    if not fit.conventions.outcomes:
        return ends
    return pd.DataFrame(ends.to_numpy(), index_of(fit), ["lower", "upper"])
