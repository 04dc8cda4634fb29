"""Find the terms ``i(time, ...)`` of a formula, with the time that each column stands for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from regformula.design.schema import Schema
from regformula.expressions.indicators import split_indicators


@dataclass(frozen=True)
class EventTerm:
    """A term such as ``i(year, treated, ref=2000)``.

    Attributes
    ----------
    time : str
        The name of its factor.
    columns : dict
        For each time in order, the name of its column. A reference has None, since its
        coefficient is 0 by definition.
    """

    time: str
    columns: dict[Any, str | None]


def event_terms(schema: Schema) -> dict[str, EventTerm]:
    """Return, by label, the terms that are an ``i()`` of one factor."""
    found = {}
    for item in schema.inputs.factors:
        call = split_indicators(item.node)
        if call and len(call.contrast.selections) == 1 and item.label in schema.layout.spans:
            fitted = {schema.layout.names[i] for i in schema.layout.spans[item.label]}
            names = {t: call.contrast.name_of((t,)) for t in schema.levels[item].tolist()}
            columns = {t: name if name in fitted else None for t, name in names.items()}
            found[item.label] = EventTerm(call.contrast.selections[0].name, columns)
    return found
