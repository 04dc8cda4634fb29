"""The same model on some of its rows: for folds, groups, and choices among terms."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from regformula.data.frame import Frame
from regformula.data.values import Array, as_factor
from regformula.design.design import Design, Origin
from regformula.errors import DataError, closest
from regformula.expressions.levels import SeenLevels, recode
from regformula.formula.expressions import Literal, Operation
from regformula.formula.terms import Variable, column

if TYPE_CHECKING:
    from regformula.interface.model import Model

# No column of the user's can be meant by a name that ends in an equals sign.
_GROUP = "group="
_FREQUENCY = "frequency="
_GROUP_COLUMN = column(_GROUP).tree


def group_codes(source: Frame, role: str, by: Any, rows: Array) -> tuple[Array, pd.Index]:
    """Return the groups of some rows, as codes with -1 for none, and their labels in order.

    ``by`` is a column's name, a list of names, or a label for each row of the data.
    """
    if isinstance(by, str):
        by = [by]
    if isinstance(by, list) and len(by) != source.size and all(isinstance(k, str) for k in by):
        for name in by:
            if name not in source:
                raise DataError(f"The data has no column {name!r}. {closest(name, source.names)}")
        values = {name: source.read(name) for name in by}
    else:
        values = {getattr(by, "name", None) or role: source.attach(f"{role}=", by).read(f"{role}=")}
    factors = [as_factor(value)[rows] for value in values.values()]
    levels = [SeenLevels.of(factor).in_order() for factor in factors]
    codes = np.array([recode(*pair) for pair in zip(factors, levels, strict=True)], dtype=np.intp)
    is_known, shape = (codes >= 0).all(axis=0), [max(len(known), 1) for known in levels]
    found = np.full(len(rows), -1)
    found[is_known], cells = pd.factorize(
        np.ravel_multi_index(codes[:, is_known], shape), sort=True
    )
    parts = [known[at] for known, at in zip(levels, np.unravel_index(cells, shape), strict=True)]
    labels = pd.MultiIndex.from_arrays(parts, names=list(values))
    return found, labels if len(parts) > 1 else labels.get_level_values(0)


@dataclass(frozen=True, eq=False)
class Splitting:
    """A model whose data has a code for each row, by which it can be restricted.

    Attributes
    ----------
    codes : ndarray
        For each row of the data, its group; -1 for none.
    """

    model: Model
    origin: Origin
    codes: Array

    @classmethod
    def of(cls, model: Model, design: Design, codes: Array) -> Splitting:
        """Attach the codes to the data that a design was compiled from."""
        source, _ = design.in_memory("Splitting the rows")
        origin = design.compiled_from
        return cls(model, replace(origin, source=source.attach(_GROUP, codes)), codes)

    def model_of(self, code: int, design: Design | None = None) -> Model:
        """Return the model of one group, which is compiled unless its design is given."""
        tree = Operation("==", (_GROUP_COLUMN, Literal(code, str(code))))
        subset = Variable("the group", "the group", tree)
        return self.model._restricted(subset, self.origin, design)


def with_frequencies(model: Model, design: Design, frequencies: Array) -> Model:
    """Return the model of a design's rows with other frequencies. Those of 0 are left out."""
    source, table = design.in_memory("Choosing rows")
    everywhere, origin = np.zeros(source.size), design.compiled_from
    everywhere[table.places] = frequencies
    origin = replace(
        origin,
        source=source.attach(_FREQUENCY, everywhere),
        request=replace(origin.request, frequencies=column(_FREQUENCY)),
    )
    return on_rows(model, replace(design, origin=origin), frequencies > 0)


def on_rows(model: Model, design: Design, chosen: Array | None = None) -> Model:
    """Return the model of a design's rows, or of those among them that are marked."""
    source, table = design.in_memory("Choosing rows")
    codes = np.full(source.size, -1, dtype=np.int8)
    codes[table.places if chosen is None else table.places[chosen]] = 0
    return Splitting.of(model, design, codes).model_of(0)
