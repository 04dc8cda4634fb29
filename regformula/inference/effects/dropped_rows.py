"""The rows that absorbing dropped from a GLM, put back so that averages count them.

A row is dropped if its absorbed effects fit it perfectly: it is alone in a level, or the response
never varies in one. That selects on the response, so an average without those rows is biased: in a
logit of rare events, they are the ones whose slopes are 0. With dummies they would stay in the fit,
with η = g(y), which is often infinite.

To give them that η, each gets a level of its own in one further absorbed factor, its *anchor*.
The other rows share the anchor 0, which has no effect.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from regformula.core.fit import Fit
from regformula.core.predictor import Predictor, ThroughLink
from regformula.data.values import (
    Array,
)
from regformula.design.block import Block
from regformula.design.rows import InMemory, Rows
from regformula.numerics.absorbed.factors import Absorbed


def with_dropped_rows(fit: Fit, predictor: Predictor) -> Fit:
    """Return the fit to average a prediction over. A linear one needs no dropped rows."""
    is_curved = isinstance(predictor, ThroughLink) and predictor.link.name != "identity"
    return fit.once(_restored) if is_curved else fit


def _restored(fit: Fit) -> Fit:
    """Return the fit with the dropped rows back among its rows, each held by its anchor."""
    main = fit.working.main
    if not main.absorbs:
        return fit
    origin = fit.design.compiled_from
    _, table = fit.design.in_memory("An average")
    if origin.head is None:
        return fit
    rows, tally = origin.schema.evaluate(replace(origin.head, memo=dict(origin.foreign)))
    if rows.size == table.rows.size:
        return fit
    places = InMemory(rows, tally, chosen=origin.chosen).places
    rows, lost = main.locate(rows.gathered())

    dropped = np.flatnonzero(~np.isin(places, table.places))
    block = Block(rows.select(dropped).gathered(), main.basis)
    with np.errstate(divide="ignore"):
        wanted = fit.link.forward(block.response)
    # Rows that the terms separate are at their limit already, and leave it if they are moved.
    needs_anchor = lost[dropped] | (fit.linear(block)[0] != wanted)
    # An anchor explains all of its row's columns, and what is left of its η.
    columns = block.shifted_dot(np.eye(len(main.names)))
    left_over = wanted - main.without_limits().values(block, 0 * fit.working.coef)
    effects = np.vstack([columns, left_over]).T[needs_anchor]
    anchors = np.zeros(rows.size, dtype=np.intp)
    anchors[dropped[needs_anchor]] = np.arange(len(effects)) + 1

    basis = replace(main.basis, effects=(*main.basis.effects, np.pad(effects, ((1, 0), (0, 0)))))
    table = InMemory(replace(rows, cells=[*rows.cells, anchors]), tally, table.labels, places)
    working = replace(fit.working, predictors=(replace(main, basis=basis),))
    return replace(fit, working=working, design=replace(fit.design, table=table, basis=basis))


def relocated(absorbed: Absorbed, rows: Rows) -> tuple[Rows, Array]:
    """Return moved rows with their new cells, and which of them the fit cannot place.

    An anchor makes up for the levels that have no effect. So it holds for as long as its row
    neither enters nor leaves such a level.
    """
    moved, lost = absorbed.locate(rows)
    if len(rows.cells) == len(moved.cells):
        return moved, lost
    *before, anchors = rows.cells
    holds = anchors > 0
    for old, new, used in zip(before, moved.cells, absorbed.used, strict=True):
        holds &= (old == new) | ((new >= 0) & used[old] & used[new])
    return replace(moved, cells=[*moved.cells, anchors * holds]), lost & ~holds
