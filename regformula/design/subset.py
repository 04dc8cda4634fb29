"""The rows of a source that ``subset=`` chooses."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from regformula.data.frame import Frame
from regformula.data.source import Chunk, Source
from regformula.data.values import Array, Factor, as_float
from regformula.errors import DataError
from regformula.expressions.learning import Learner
from regformula.expressions.nodes import (
    Node,
    blaming,
    evaluate,
)

T = TypeVar("T")


def subset_of(
    label: str, node: Node, source: Source, columns: list[str]
) -> tuple[Source, Array | None]:
    """Return the rows where a condition holds and, if they are in memory, their positions."""
    with blaming(f"subset={label}"):
        head = source.head(node.columns)
        filtered = _Filtered(source, Learner(source, head).learn(node))
        chosen = filtered.positions(head)
    if isinstance(source, Frame):
        return Frame.of(source.head(columns).take(chosen)), chosen
    return filtered, None


@dataclass(frozen=True)
class _Filtered:
    """The rows of a source where a condition holds."""

    source: Source
    condition: Node
    in_memory = False

    @property
    def names(self) -> Sequence[str]:
        return self.source.names

    @property
    def formats(self) -> Mapping[str, str]:
        return self.source.formats

    @property
    def notes(self) -> Sequence[str]:
        return self.source.notes

    def __contains__(self, name: object) -> bool:
        return name in self.source

    def load(self, columns: Sequence[str], labels: Sequence[str] = ()) -> Source:
        return self

    def positions(self, chunk: Chunk) -> Array:
        value = evaluate(self.condition, chunk)
        if not isinstance(value, Factor) or value.kind != "logical":
            if not np.isnan(as_float(value)).all():
                raise DataError("it must be true or false in each row, as in subset='age > 30'")
            return np.empty(0, dtype=int)
        return np.flatnonzero(value.codes == 1)

    def head(self, columns: Sequence[str]) -> Chunk:
        head = self.source.head(self._with_condition(columns))
        positions = self.positions(head)
        return head.take(positions) if len(positions) else head

    def reduce(self, columns: Sequence[str], function: Callable[[Chunk], T]) -> T | None:
        condition = replace(self, source=None)  # type: ignore[arg-type]
        return self.source.reduce(
            self._with_condition(columns),
            lambda chunk: function(chunk.take(condition.positions(chunk))),
        )

    def _with_condition(self, columns: Sequence[str]) -> list[str]:
        return list(dict.fromkeys([*columns, *self.condition.columns]))
