"""The first stages: each endogenous column of X, regressed on Z in the same rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from regformula.core.fit import Fit
from regformula.data.source import Chunk
from regformula.design.basis import Basis, Shift
from regformula.design.design import Design
from regformula.design.inputs import Tally
from regformula.design.layout import Layout
from regformula.design.rows import InMemory, Rows, Streamed, Table
from regformula.design.schema import Schema
from regformula.formula.terms import column
from regformula.inference.covariance import alike
from regformula.models.iv.spellings import INSTRUMENTS
from regformula.models.least_squares.estimator import LeastSquares


def first_stage(fit: Fit, name: str) -> Fit:
    """Return the first stage of one endogenous column, under the fit's type of covariance."""
    design, schema = fit.design, _schema(fit.schema, fit.design.parts[INSTRUMENTS], name)
    as_response = _AsResponse(Basis.of(Shift(design.layout)), design.layout.names.index(name))
    table: Table = design.table
    if isinstance(table, InMemory):
        table = replace(table, rows=as_response.of(table.rows))
    elif isinstance(table, Streamed):
        table = replace(table, evaluate=partial(as_response.of_chunk, table.evaluate))
    origin = design.origin and replace(design.origin, schema=schema)
    return alike(Fit.of(LeastSquares(), Design(table, Basis.of(Shift(schema.layout)), origin)), fit)


def _schema(schema: Schema, layout: Layout, name: str) -> Schema:
    """Return the schema in which the instruments are the terms, and all that new rows supply."""
    inputs = schema.inputs
    used = {inputs.atoms[atom] for group in layout.groups for atom, _ in group.monomial}
    used |= {inputs.factors[factor] for group in layout.groups for factor, _ in group.codings}
    unused = [item for item in (*inputs.atoms, *inputs.factors) if item not in used]
    response = replace(column(name), label=name)
    terms = schema.parts[INSTRUMENTS].terms
    return replace(
        schema,
        formula=replace(schema.formula, response=response, terms=terms, offsets=(), removed=()),
        inputs=replace(inputs, response=None, offsets=(), on_request={"second stage": unused}),
        layout=replace(layout, centres=[*layout.centres[:-1], 0.0]),
        event=None,
        parts={},
        layouts={},
    )


@dataclass(frozen=True)
class _AsResponse:
    """Makes one raw column the response of some rows."""

    basis: Basis
    position: int

    def of(self, rows: Rows) -> Rows:
        response = np.zeros(len(rows.response))
        if rows.size:
            design = Design(InMemory.of(rows), self.basis)
            values = design.dot(np.eye(1, len(self.basis.kept), self.position)[0])
            response[... if rows.positions is None else rows.positions] = values
        return replace(rows, response=response, offset=None)

    def of_chunk(
        self, evaluate: Callable[[Chunk], tuple[Rows, Tally]], chunk: Chunk
    ) -> tuple[Rows, Tally]:
        rows, tally = evaluate(chunk)
        return self.of(rows), tally
