"""Several completions of one table with missing values, as a model's data."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import pandas as pd

from regformula.data.frame import Frame
from regformula.data.values import Value, is_same
from regformula.errors import DataError, listing


class Imputed:
    """Completed data sets. Any model takes them as its data, and gives one pooled `Result`.

    `regformula.impute` makes them, but they may come from anywhere. ``len``, indexing and loops
    give the sets.

    Parameters
    ----------
    sets : iterable of tables
        Two or more pandas, Polars or PyArrow tables, or dicts of arrays. They have the same
        columns, and the same rows in the same order.
    methods : mapping, optional
        By column, words on how it was completed, for printing.

    Examples
    --------
    >>> import regformula as rf
    >>> y = [1.0, 2.5, 2.9, 4.2, 5.1]
    >>> sets = rf.Imputed({"y": y, "x": [1, 2, guess, 4, 5]} for guess in (2.6, 3.0, 3.3))
    >>> rf.ols("y ~ x", sets).fit().params.round(2).to_dict()
    {'Intercept': 0.19, 'x': 0.98}
    """

    def __init__(self, sets: Iterable[Any], methods: Mapping[str, str] | None = None) -> None:
        if isinstance(sets, (str, Mapping)) or hasattr(sets, "columns"):
            raise TypeError(
                "Imputed takes a list of tables. Split a long one, as in "
                'rf.Imputed(rows for _, rows in data.groupby(".imp")).'
            )
        self._sets = [table.copy() if isinstance(table, pd.DataFrame) else table for table in sets]
        self.methods = dict(methods or {})
        # The columns that are known to be imputed without interactions.
        self._by_main_effects: frozenset[str] = frozenset()
        if len(self._sets) < 2:
            raise DataError(f"Pooling needs two or more completed data sets, not {len(self)}.")
        first, *others = (Frame(table, keep=False) for table in self._sets)
        self._rows = first.head(first.names[:1]).size
        for number, frame in enumerate(others, 1):
            if odd := sorted(set(first.names) ^ set(frame.names)):
                raise DataError(f"Only one of the sets 0 and {number} has {listing(odd)}.")
            if (rows := frame.head(first.names[:1]).size) != self._rows:
                raise DataError(
                    f"Set {number} has {rows:,} rows, and set 0 has {self._rows:,}. Give all the "
                    "rows in each, and choose among them with subset=."
                )

    @classmethod
    def _of_main_effects(
        cls, sets: Iterable[Any], methods: Mapping[str, str], imputed: Iterable[str]
    ) -> Self:
        made = cls(sets, methods)
        made._by_main_effects = frozenset(imputed)
        return made

    def __len__(self) -> int:
        return len(self._sets)

    def __getitem__(self, number: int) -> Any:
        if isinstance(number, str):
            raise TypeError(f"Choose a set first, as in sets[0][{number!r}].")
        table = self._sets[number]
        return table.copy() if isinstance(table, pd.DataFrame) else table

    def __iter__(self) -> Iterator[Any]:
        return (self[number] for number in range(len(self)))

    def __repr__(self) -> str:
        width = max(map(len, self.methods), default=0)
        lines = [f"  {name:{width}}  {method}" for name, method in self.methods.items()]
        return "\n".join([f"{len(self)} completed data sets of {self._rows:,} rows", *lines])

    def opened(self) -> ImputedFrame:
        """Return the source from which a model reads them."""
        return ImputedFrame(self._sets, self._by_main_effects)


class ImputedFrame(Frame):
    """The first set, on which a formula is checked. ``sets`` has all, with the same columns."""

    def __init__(self, tables: Sequence[Any], by_main_effects: frozenset[str]) -> None:
        super().__init__(tables[0])
        self.by_main_effects = by_main_effects
        self.sets = [Frame(table) for table in tables]

    def attach(self, name: str, values: Any) -> Self:
        """Return the sets with one more column, which is the same in each."""
        frame = super().attach(name, values)
        frame.sets = [own.with_columns({name: frame.read(name)}) for own in self.sets]
        return frame

    def is_imputed(self, name: str) -> bool:
        """Return whether a column differs between the sets."""
        return not all(is_same(own.read(name), self.read(name)) for own in self.sets)

    def _read_new(self, names: Sequence[str]) -> dict[str, Value]:
        # A pickle keeps only the columns that have been read.
        for frame in self.sets:
            frame.head(names)
        return super()._read_new(names)
