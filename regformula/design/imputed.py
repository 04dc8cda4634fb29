"""The designs of several completed data sets, under one schema.

A coefficient can be pooled only if it means the same in each set. So knots, means, levels and the
like are learned from one set, and the others are read as new rows would be. What only concerns
the rows, such as a subset, lags, clusters and a survey's units, is found in each set anew.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from regformula.data.source import Chunk
from regformula.design.design import Design
from regformula.design.inputs import Input
from regformula.design.rows import InMemory, NoRows
from regformula.design.schema import Schema
from regformula.errors import DataError, listing


@dataclass(frozen=True, eq=False)
class PooledRows(NoRows):
    """The table of a pooled fit. Each set has its own rows, and none may stand in for all."""

    def refusal(self, need: str = "This") -> DataError:
        """Return the error for what needs one set of rows."""
        return DataError(
            f"{need} needs one set of rows, and this fit pools several. Ask the fit of each set, "
            "as in result.imputations[0]."
        )


def under_one_schema(designs: list[Design]) -> list[Design]:
    """Return designs with the columns of the first one that has the most levels."""
    model = max(designs, key=lambda design: sum(map(len, _coded(design.schema).values())))
    return [design if design is model else _coded_like(design, model) for design in designs]


def _coded(schema: Schema) -> dict[Input, list[object]]:
    """Return the levels of the factors in the terms, and of a response that is labels."""
    items = [*schema.inputs.factors, schema.inputs.response]
    return {item: schema.levels[item].tolist() for item in items if item and item.is_factor}


def _coded_like(design: Design, model: Design) -> Design:
    origin, own, shared = design.compiled_from, design.schema, model.schema
    assert origin.head is not None
    if [item.label for item in _coded(own)] != [item.label for item in _coded(shared)]:
        odd = {item.label for item in _coded(own)} ^ {item.label for item in _coded(shared)}
        raise DataError(f"{listing(odd)} is labels in some sets, and numbers in others.")
    of_parts = {k: items for k, items in shared.inputs.on_request.items() if k not in own.groups}
    inputs = replace(
        own.inputs,
        atoms=shared.inputs.atoms,
        factors=shared.inputs.factors,
        offsets=shared.inputs.offsets,
        response=shared.inputs.response,
        numbers=shared.inputs.numbers,
        on_request={**own.inputs.on_request, **of_parts},
    )
    levels = {**own.levels, **{item: shared.levels[item] for item in _coded(shared)}}
    schema = replace(shared, inputs=inputs, levels=levels, crossings=own.crossings)
    head = Chunk(origin.head.columns, origin.head.size, origin.head.labels)
    rows, tally = schema.evaluate(head)
    fitted = rows.gathered()
    for item, codes in zip(_coded(schema), (*fitted.codes, fitted.response), strict=False):
        if (codes < 0).any():
            raise DataError(
                f"No set has all the levels of {item.label} in its fitted rows. Merge the rare "
                "levels, or for cut() give the breaks."
            )
    foreign = {item: item.read(head) for item in inputs.all if not item.node.rowwise}
    source, _ = design.in_memory("Pooling")
    table = InMemory(rows, tally, source.index, origin.chosen)
    origin = replace(origin, schema=schema, foreign=foreign)
    return Design(table, model.basis, origin, parts=model.parts)
