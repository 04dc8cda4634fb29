"""The Design: a design matrix that is never built, only multiplied."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from regformula import limits
from regformula.caching import cached
from regformula.data.frame import Frame
from regformula.data.sharing import check_unchanged
from regformula.data.source import Chunk, Source
from regformula.data.threads import map_reduce, own_threads
from regformula.data.values import Array
from regformula.design.basis import Basis, Shift
from regformula.design.block import Block
from regformula.design.inputs import Input
from regformula.design.layout import Group, Layout, typical
from regformula.design.plans import bind_by_plan
from regformula.design.request import Request
from regformula.design.rows import InMemory, NoRows, Rows, RowTable, Streamed
from regformula.design.schema import Schema, learn_schema
from regformula.design.smooths import (
    Penalty,
    is_smooth,
    penalties_of,
    restored,
    smooth_variables,
    with_smooths,
    without_smooths,
)
from regformula.design.weights import settle_weights
from regformula.errors import DataError, FormulaError, choose
from regformula.expressions.scope import Resolver, Scope
from regformula.formula.terms import Formula, Variable

# A block's buffer holds about this many numbers, which keeps it in the processor's cache.
_BLOCK = 2**19


@dataclass(frozen=True, eq=False)
class Origin:
    """What a design was compiled from.

    Attributes
    ----------
    head : Chunk, optional
        The subset's columns, if they are in memory.
    foreign : dict
        The fitted values of the inputs that may look at other rows.
    chosen : ndarray, optional
        Where in the data the subset's rows are, if they are in memory.
    """

    request: Request
    source: Source
    scope: Scope
    schema: Schema
    head: Chunk | None
    foreign: dict[Input, Any]
    chosen: Array | None = None


@dataclass(frozen=True, eq=False)
class Design:
    """The rows of a model, as float columns and integer codes.

    An estimator asks it for products (`gram`, `dot`, `tdot`), for the whole matrix (`dense`),
    or maps a function over its blocks (`reduce`). It reads ``response``, ``weights``,
    ``offset``, ``names`` and ``nobs``. If its `Needs` name them, it also reads `part`, `group`
    and `column`.

    Attributes
    ----------
    parts : mapping
        The layout of each further part, by name.
    """

    table: RowTable
    basis: Basis
    origin: Origin | None = None
    where: Callable[[Block], Array] | None = None
    parts: Mapping[str, Layout] = field(default_factory=dict)

    @classmethod
    def compile(cls, request: Request, source: Source, scope: Scope) -> Design:
        """Learn a schema from the data, and return the design that it gives."""
        if isinstance(source, Frame):
            check_unchanged(source.shared)
        formula, has_smooths = request.formula, bool(smooth_variables(request.formula))
        if has_smooths:
            request = without_smooths(request)
        if len(request.formula.terms) > limits.TERMS + 1 and not request.may_be_wide:
            raise FormulaError(
                f"The formula expands to more than the limit of {limits.TERMS:,} terms. Use "
                "fewer, or rf.lasso or rf.ridge, which take more."
            )
        binding = bind_by_plan(request, source, scope)
        if request.weights or binding.inputs.sampling_weights:
            request, binding = settle_weights(request, binding)
        source, schema = binding.whole, learn_schema(binding, request.may_be_wide)
        table: RowTable
        head = None
        if has_smooths and not isinstance(source, Frame):
            raise DataError(
                "A smooth term needs all rows at once, but the data is read in chunks. Load it "
                "into memory, or use ns() with knots= in rf.glm."
            )
        if isinstance(source, Frame):
            rows, tally = schema.evaluate(binding.head)
            if has_smooths:
                resolver, request = Resolver(source, scope), restored(request, formula)
                schema, rows = with_smooths(formula, schema, rows, binding.head, resolver)
            table = InMemory(rows, tally, source.index, binding.chosen)
            head = Chunk(binding.head.columns, binding.head.size, binding.head.labels)
            source.seal()
        else:
            table = Streamed(binding.source, schema.inputs.columns, schema.evaluate)
        foreign = {i: i.read(binding.head) for i in schema.inputs.all if not i.node.rowwise}
        origin = Origin(request, source, scope.frozen(), schema, head, foreign, binding.chosen)
        return cls(table, Basis.of(Shift(schema.layout)), origin, parts=schema.layouts)

    @classmethod
    def of_arrays(cls, columns: Mapping[str, Array], like: Rows, intercept: bool) -> Design:
        """Return a design of plain columns, with the response and weights of ``like``."""
        names = ["Intercept"] * intercept + list(columns)
        groups = [Group((), (), [0])] * intercept
        groups += [Group(((i, 1),), (), [i + intercept]) for i in range(len(columns))]
        centres = [typical(values) for values in (*columns.values(), like.response)]
        spans = {name: range(i, i + 1) for i, name in enumerate(names)}
        rows = replace(like, atoms=list(columns.values()), codes=())
        return cls(InMemory.of(rows), Basis.of(Shift(Layout(names, groups, spans, centres))))

    @property
    def compiled_from(self) -> Origin:
        """The `origin`, which only a design `of_arrays` lacks."""
        if self.origin is None:
            raise DataError("This design was made from arrays, so it has no formula and no data.")
        return self.origin

    @property
    def schema(self) -> Schema:
        """What was learned from the data."""
        return self.compiled_from.schema

    @property
    def layout(self) -> Layout:
        """The structure of the columns."""
        return self.basis.layout

    @property
    def names(self) -> list[str]:
        """The names of the columns."""
        return [self.layout.names[i] for i in self.basis.kept.tolist()]

    @property
    def penalties(self) -> list[Penalty]:
        """The penalties that the smooth terms supply with their columns."""
        return penalties_of(self.schema, self.layout)

    @property
    def nobs(self) -> float:
        """The number of rows, each counted as often as its frequency weight says."""
        return self.table.tally.observations

    @property
    def index(self) -> pd.Index:
        """The labels of the rows."""
        return self.table.index

    @property
    def response(self) -> Array:
        """The response, as floats."""
        return self.collect(lambda block: block.response)

    @property
    def weights(self) -> Array:
        """The weight of each row; all 1 if there are none."""
        return self.collect(lambda block: block.weights.astype(float))

    @property
    def offset(self) -> Array:
        """The offset of each row; all 0 if there is none."""
        return self.collect(lambda b: np.zeros(b.size) if b.rows.offset is None else b.rows.offset)

    @property
    def entries(self) -> float:
        """The size of the dense matrix; infinite for data that is read in chunks."""
        rows = self.table.rows.size if isinstance(self.table, InMemory) else np.inf
        return rows * len(self.layout.names)

    def part(self, name: str) -> Design:
        """Return the columns of a further part, on the same rows.

        The response and ``offset`` stay those of the main formula. The part's own offset is
        ``block.rows.offset_of(name)``.
        """
        choose("part", name, self.parts)
        return self.with_layout(self.parts[name])

    def group(self, name: str) -> Array:
        """Return each row's code in a named group. ``schema.groups[name]`` has their labels."""
        return self.collect(lambda block: block.rows.groups[name])

    def column(self, name: str) -> Array:
        """Return a named row column."""
        return self.collect(lambda block: block.rows.columns[name])

    def dense(self) -> Array:
        """Return the matrix X, with a column for each dummy."""
        return self.collect(Block.dense).T

    def gram(self) -> Array:
        """Return X'WX, where W has the weights."""
        return self.moments()[:-1, :-1]

    def dot(self, coefficients: Array) -> Array:
        """Return Xb."""
        return self.collect(lambda block: block.dot(np.asarray(coefficients, dtype=float))).T

    def tdot(self, values: Array) -> Array:
        """Return X'v, for data in memory."""
        carrying = self.with_rows(replace(self.held("X'v"), response=np.asarray(values, float)))
        return np.asarray(carrying.reduce(lambda block: block.tdot(block.response)))

    def moments(self) -> Array:
        """Return the weighted cross-products of the columns and, last, the response."""
        total = self.reduce(lambda block: block.moments(block.rows.weights))
        return np.asarray(total.matrix(self.basis.slots))

    def reduce(
        self,
        function: Callable[[Block], Any],
        wide: bool = False,
        least: int = 0,
        most: int = 2**15,
    ) -> Any:
        """Apply a function to each block, and add up the results in row order.

        Tuples add item by item and lists join. Set ``wide`` if the function writes out dummies,
        ``least`` if it needs blocks of so many rows to be efficient, and ``most`` if it holds so
        much for each row that blocks must be smaller.
        """
        self.check_unchanged()
        step, table = max(self._block_rows(wide, most), least), self.table
        if isinstance(table, InMemory) and table.rows.size <= step and self.where is None:
            with own_threads(self.entries):
                return function(self._only_block)
        return table.reduce(self._in_blocks(function, step))

    def _block_rows(self, wide: bool, most: int = 2**15) -> int:
        slots = self.basis.slots
        height = slots.size if wide or self.basis.precise else slots.height
        # Results as large as the cross-products must not outweigh the rows that they sum.
        fitting = min(_BLOCK // height, most, 2**15)
        return max(fitting, min(4 * height, _BLOCK * 8 // height), 256)

    def _in_blocks(self, function: Callable[[Block], Any], step: int) -> Callable[[Rows], Any]:
        """Return the function of rows that adds up a function of their blocks."""
        basis, where = self.basis, self.where

        def on_block(rows: Rows) -> Any:
            block = Block(rows, basis)
            if where is not None:
                chosen = rows.select(np.flatnonzero(where(block)))
                block = Block(chosen.gathered(), basis)
            return function(block) if block.size else None

        def on_rows(rows: Rows) -> Any:
            blocks = -(-rows.size // step)
            size = -(-rows.size // (blocks + (blocks % 2 if blocks > 1 else 0)))
            starts = range(0, rows.size, size)
            return map_reduce(lambda start: on_block(rows.part(start, start + size)), starts)

        return on_rows

    @cached
    def _only_block(self) -> Block:
        return Block(self.held(""), self.basis)

    def collect(self, function: Callable[[Block], Array], wide: bool = False) -> Array:
        """Join a function of each block whose last axis runs over its rows."""

        def listed(block: Block) -> list[Array]:
            return [function(block)]

        if isinstance(self.table, Streamed) and self.where is None:
            return self.table.collect(self._in_blocks(listed, self._block_rows(wide)))
        return np.concatenate(self.reduce(listed, wide), axis=-1)

    def held(self, need: str) -> Rows:
        """Return all rows at once, or raise if they come in chunks."""
        if isinstance(self.table, NoRows):
            raise self.table.refusal(need)
        if not isinstance(self.table, InMemory):
            raise DataError(
                f"{need} needs all rows at once, but the data is read in chunks. "
                "Load it into memory, for example with pd.read_parquet."
            )
        self.check_unchanged()
        return self.table.rows.gathered()

    def in_memory(self, need: str) -> tuple[Frame, InMemory]:
        """Return the data and the table of its fitted rows, or raise if either is not at hand."""
        self.held(need)
        source = self.compiled_from.source
        if not (isinstance(source, Frame) and isinstance(self.table, InMemory)):
            raise DataError(f"{need} needs the data that the model was fitted on.")
        return source, self.table

    def check_unchanged(self) -> None:
        """Raise if the fitted rows lie in the user's memory, and that has been edited."""
        # Rows with no labels are new ones, or were taken from the fitted ones after this check.
        is_fitted = isinstance(self.table, InMemory) and self.table.labels is not None
        if is_fitted and self.origin and isinstance(self.origin.source, Frame):
            check_unchanged(self.origin.source.shared)

    def shifted(self, response: bool = False) -> Design:
        """Return the design on shifted atoms, and with a shifted response if asked."""
        if response:
            return self.with_basis(self.basis.all_shifted)
        return self.with_basis(Basis.of(Shift.of(self.layout, response=False)))

    def in_raw_columns(self) -> Design:
        """Return the same rows in the columns as the formula names them."""
        return self.with_layout(self.layout)

    def with_layout(self, layout: Layout) -> Design:
        """Return the same rows with other raw columns."""
        return self.with_basis(Basis.of(Shift(layout)))

    def constant(self) -> Design:
        """Return the same rows with an intercept as their only column."""
        layout = Layout(["Intercept"], [Group((), (), [0])], {"Intercept": range(1)}, [0.0])
        return self.with_layout(layout)

    def with_basis(self, basis: Basis) -> Design:
        """Return the same rows in other working columns."""
        return Design(self.table, basis, self.origin, self.where, self.parts)

    def with_part(self, name: str, layout: Layout) -> Design:
        """Return the same rows with other raw columns in a further part."""
        return replace(self, parts={**self.parts, name: layout})

    def restricted(self, where: Callable[[Block], Array] | None) -> Design:
        """Return the design whose passes see only the rows that ``where`` marks in each block."""
        return Design(self.table, self.basis, self.origin, where, self.parts)

    def with_rows(self, rows: Rows) -> Design:
        """Return the same columns on other rows."""
        return Design(InMemory.of(rows), self.basis, self.origin, None, self.parts)

    def with_formula(self, formula: Formula) -> Design:
        """Compile another formula on the same data and options."""
        origin = self.compiled_from
        return Design.compile(replace(origin.request, formula=formula), origin.source, origin.scope)

    def __deepcopy__(self, memo: object) -> Design:
        # It never changes, and a copy would lose the data's other columns, as a pickle does.
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_only_block"}


def learned_variables(origin: Origin) -> list[Variable]:
    """Return those that take a mean, knots or the like from the data, or look at other rows."""
    request, resolver = origin.request, Resolver(origin.source, origin.scope)
    formulas = [request.formula, *request.parts.values()]
    terms = [*request.formula.absorbed, *request.clusters, *request.groups.values()]
    terms += [(*factor, variable) for factor, variable in request.formula.absorbed_slopes]
    variables = [
        *(request.formula.response, request.weights, request.frequencies, request.sampling_weights),
        *(*request.offsets, *request.columns.values()),
        *(variable for formula in formulas for variable in (*formula.variables, *formula.offsets)),
        *(variable for term in terms for variable in term),
    ]

    def learns(variable: Variable) -> bool:
        return is_smooth(variable) or not resolver.variable(variable.tree).rowwise

    return [variable for variable in dict.fromkeys(variables) if variable and learns(variable)]
