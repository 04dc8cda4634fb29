"""Groups that cross several variables, such as ``state^year``.

Each combination has one integer key, whose digits are the variables' codes. With 50 states and 10
years, state 3 in year 7 has the key 3 * 11 + 7. (Each variable has one digit to spare, for a level
that the fit never saw.) The keys are then an ordinary factor, which merges across chunks, sorts by
the first variable, and costs nothing for the combinations that never occur.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from regformula.data.source import Chunk, Source
from regformula.data.values import Array, Value, as_factor
from regformula.design.inputs import Input
from regformula.errors import DataError
from regformula.expressions.levels import SeenLevels, recode


@dataclass(frozen=True, eq=False)
class Crossing:
    """The names and the levels of the crossed variables."""

    names: list[str]
    levels: list[Array]

    @classmethod
    def of(cls, factors: Sequence[Input], source: Source, head: Chunk) -> Crossing:
        """Learn the levels of each factor. For data in chunks, that takes a pass."""

        def look(chunk: Chunk) -> tuple[SeenLevels, ...]:
            return tuple(SeenLevels.of(item.read(chunk)) for item in factors)

        columns = list(dict.fromkeys(name for item in factors for name in item.node.columns))
        seen = None if source.in_memory else source.reduce(columns, look)
        levels = [found.in_order() for found in seen or look(head)]
        return cls([item.label for item in factors], levels)

    def __post_init__(self) -> None:
        if math.prod(len(known) + 1 for known in self.levels) > np.iinfo(np.int64).max:
            raise DataError(
                f"{':'.join(self.names)} has too many possible combinations to number. "
                "Store the groups as one column of the data."
            )

    def keys(self, *values: Value) -> Array:
        """Return the key of each row, masked where one of the variables is missing."""
        factors = [as_factor(value) for value in values]
        keys = self.keys_of_codes(list(map(recode, factors, self.levels)))
        missing = np.logical_or.reduce([factor.codes < 0 for factor in factors])
        return np.ma.array(keys, mask=missing) if missing.any() else keys

    def keys_of_codes(self, codes: Sequence[Array]) -> Array:
        """Return the key of each row, given its position in each variable's levels or -1."""
        keys = np.zeros(len(codes[0]), dtype=np.int64)
        for digits, known in zip(codes, self.levels, strict=True):
            keys *= len(known) + 1
            keys += np.where(digits < 0, np.int64(len(known)), digits)
        return keys

    def labels(self, keys: Array) -> pd.MultiIndex:
        """Return the combinations that some keys stand for."""
        digits = np.unravel_index(keys, [len(known) + 1 for known in self.levels])
        arrays = [known[codes] for known, codes in zip(self.levels, digits, strict=True)]
        return pd.MultiIndex.from_arrays(arrays, names=self.names)
