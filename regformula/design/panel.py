"""Panels: each row's unit and period, and the lags, leads and differences that they give.

``l(x, 2)`` is computed once, on all the data and before any subset, and then is a column named
"l(x, 2)" like any other. So slopes and means can hold it fixed or vary it. New rows get theirs from
each other, as in fixest.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from regformula.caching import cached
from regformula.data.codes import crossed_codes
from regformula.data.frame import Frame
from regformula.data.source import Chunk, Source
from regformula.data.values import Array, Factor, Value, as_factor, as_float, is_temporal, take
from regformula.design.request import Request
from regformula.errors import DataError, FormulaError, count
from regformula.expressions.learning import Learner
from regformula.expressions.levels import recode
from regformula.expressions.nodes import Constant, Node, blaming, evaluate, spell, spell_node
from regformula.expressions.scope import Resolver, Scope
from regformula.formula.expressions import Call, Expression, Name
from regformula.formula.parser import arguments, parse_expression
from regformula.formula.terms import Formula, Term, Variable, term_key

# The most lags that one range may stand for.
_MOST_LAGS = 1000
# Unless this share of a unit's successive rows are one period apart, the period is not theirs.
_LEAST_NEIGHBOURS = 0.1

# How far a time may be from a whole period. Months written as 2000.08 are off by 0.04.
_OFF_BEAT = 0.1
# The same for dates, which weekends and holidays move. It is a week in a month.
_DATE_OFF_BEAT = 0.25
# The mean length of a Gregorian month, in days.
_MONTH = 365.2425 / 12
# With more periods than this, a unit and a period would not fit in one integer.
MOST_PERIODS = 2**31


@dataclass(frozen=True, eq=False)
class Grid:
    """Rows by their unit, from 0, and period. A row that lacks either is in no unit (-1)."""

    units: Array
    periods: Array

    @classmethod
    def of(cls, units: Array, periods: Array) -> Grid:
        """Return the grid of codes that are -1 and periods that are NaN where they are missing."""
        units = np.where(np.isnan(periods), -1, units.astype(np.int64))
        return cls(units, np.nan_to_num(periods).astype(np.int64))

    @cached
    def _sorted(self) -> tuple[Array, Array]:
        """The positions of the rows that have a unit, by unit and period, and a key for each."""
        rows = np.flatnonzero(self.units >= 0)
        keys = self.units[rows] * 2 * MOST_PERIODS + self.periods[rows]
        order = np.argsort(keys)
        return rows[order], keys[order]

    def check_distinct(self) -> None:
        """Raise if a unit has a time twice."""
        rows, keys = self._sorted
        if len(repeats := rows[1:][keys[1:] == keys[:-1]]):
            raise DataError(
                f"a unit has the same time twice, in {count(len(repeats), 'row')}, such as that at "
                f"position {repeats.min():,}. Remove the repeats, or name a finer unit"
            )

    def gaps(self) -> Array:
        """Return the periods between each unit's successive times."""
        gaps = np.diff(self._sorted[1])
        return np.asarray(gaps[(gaps > 0) & (gaps < MOST_PERIODS)])

    def earlier(self, lag: int) -> Array:
        """Return the position of the row that is so many periods before each, or -1."""
        (rows, keys), positions = self._sorted, np.full(len(self.units), -1)
        if abs(lag) < MOST_PERIODS / 2:
            found = np.searchsorted(keys, keys - lag).clip(max=len(keys) - 1)
            positions[rows] = np.where(keys[found] == keys - lag, rows[found], -1)
        return positions


def place_in_time(units: Array, time: Value) -> tuple[Clock, Grid]:
    """Return the clock by which the rows of each unit follow one another, and their grid."""

    def have_neighbours(gaps: Array) -> bool:
        return bool(np.count_nonzero(gaps == 1) >= _LEAST_NEIGHBOURS * len(gaps))

    clock = Clock.of(time)
    grid = Grid.of(units, clock.periods(time))
    if have_neighbours(gaps := grid.gaps()):
        return clock, grid
    # Longer gaps skip periods, and the very shortest may be due to a moved date.
    usual = float(np.median(gaps[gaps < 1.5 * np.quantile(gaps, _LEAST_NEIGHBOURS)]))
    if coarse := clock.coarsened(time, usual):
        grid = Grid.of(units, coarse.periods(time))
        if len(grid.gaps()) == len(gaps) and have_neighbours(grid.gaps()):
            return coarse, grid
    raise DataError(
        f"the only period that fits all the times is {clock}, but a unit's rows are mostly "
        f"{usual:g} or more such periods apart, so hardly any row has a neighbour. Correct any "
        "stray times, or number the periods in a column, as with dt.year or dt.to_period()"
    )


def unit_codes(nodes: Sequence[Node], chunk: Chunk) -> Array:
    """Return a code for each row's unit, or -1 if it is missing."""
    if not nodes:
        return np.zeros(chunk.size, dtype=np.int64)
    factors = [as_factor(evaluate(node, chunk)) for node in nodes]
    return crossed_codes([f.codes for f in factors], [len(f.levels) for f in factors])[0]


class Lag(NamedTuple):
    """A column that is another's value some periods before, or its change since then."""

    name: str
    node: Node
    periods: int
    is_difference: bool

    def values(self, chunk: Chunk, grid: Grid) -> Value:
        """Return the column."""
        value, rows = evaluate(self.node, chunk), grid.earlier(self.periods)
        if getattr(value, "ndim", 1) != 1 or len(value) != chunk.size:
            raise FormulaError("only a single column can be lagged")
        if isinstance(value, Factor) and not self.is_difference:
            return value.with_codes(np.where(rows < 0, -1, value.codes[rows]))
        if is_temporal(value) and not self.is_difference:
            return take(value, rows).where(rows >= 0)
        # A lag of float32 stays float32, and so compares with 0.1 as its column does.
        numbers = value if getattr(value, "dtype", None) == np.float32 else as_float(value)
        before = np.where(rows < 0, np.nan, numbers[rows])
        return as_float(numbers) - before if self.is_difference else before


@dataclass(frozen=True, eq=False)
class Panel:
    """What was learned of a panel. With no ``unit``, all rows are one series."""

    unit: tuple[Node, ...]
    time: Node
    clock: Clock
    lags: tuple[Lag, ...] = ()

    @property
    def columns(self) -> list[str]:
        """The columns that place a row."""
        return [name for node in (*self.unit, self.time) for name in node.columns]

    @property
    def note(self) -> str:
        """A sentence for the summary."""
        unit = "^".join(map(spell_node, self.unit)) or "one series"
        return f"Panel: {unit} over {spell_node(self.time)}, in steps of {self.clock}."

    def grid(self, chunk: Chunk) -> Grid:
        """Return each row's unit and period."""
        with blaming("panel="):
            grid = Grid.of(
                unit_codes(self.unit, chunk), self.clock.periods(evaluate(self.time, chunk))
            )
            grid.check_distinct()
        return grid

    def completed(self, frame: Frame, names: Sequence[str]) -> Frame:
        """Return new rows with the lags among ``names`` that they do not bring themselves."""
        for lag in self.lags:
            if lag.name not in names or lag.name in frame:
                continue
            frame, needed = (
                self.completed(frame, lag.node.columns),
                [*self.columns, *lag.node.columns],
            )
            if absent := [name for name in needed if name not in frame]:
                raise DataError(
                    f"The new data needs the column {absent[0]!r} to compute {lag.name}, or else "
                    f"a column named {lag.name!r}."
                )
            chunk = frame.head(needed)
            with blaming(lag.name):
                frame = frame.with_columns({lag.name: lag.values(chunk, self.grid(chunk))})
        return frame


def expand_ranges(formula: Formula, request: Request, source: Source, scope: Scope) -> Formula:
    """Return a formula with one term for each lag in a range, if the request has a panel."""
    if request.panel is None:
        return formula
    return PanelResolver(source, scope, *request.panel).without_ranges(formula)


class PanelResolver(Resolver):
    """Resolves ``l()``, ``f()`` and ``d()`` to the columns that `attach` then computes."""

    def __init__(self, source: Source, scope: Scope, unit: Term, time: Variable) -> None:
        super().__init__(source, scope)
        self._lags: dict[str, Lag] = {}
        self._names: dict[tuple[str, int, bool], str] = {}
        with blaming("panel="):
            self._unit = tuple(self.variable(variable.tree) for variable in unit)
            self._time = self.variable(time.tree)

    def resolve(self, tree: Expression) -> Node:
        """Return the node of any expression."""
        if not (isinstance(tree, Call) and (function := self._function_of(tree))):
            return super().resolve(tree)
        periods = self._periods(tree)
        if len(periods) > 1:
            raise FormulaError("a range of lags must stand as a term, not inside an expression")
        lag = -periods[0] if function == "f" else periods[0]
        node, is_difference = self.variable(tree.args[0]), function == "d"
        if lag == 0 and not is_difference:
            return node
        # l(x), l(x, 1) and f(x, -1) are one column, which has the name of the first.
        name = self._names.setdefault((spell_node(node), lag, is_difference), spell(tree))
        self._lags[name] = Lag(name, node, lag, is_difference)
        return self.column(name)

    def _function_of(self, call: Call) -> str | None:
        """Return "l", "f" or "d" for a call of that, unless the caller has such a function."""
        name = call.function.text if isinstance(call.function, Name) else ""
        return name if name in ("l", "f", "d") and not callable(self.scope.peek(name)) else None

    def _periods(self, call: Call) -> list[int]:
        given = [*call.args[1:], *(value for _, value in call.keywords)]
        if not call.args or len(given) > 1 or any(key != "k" for key, _ in call.keywords):
            raise FormulaError("it takes a column and a number of periods, as in l(x, 2)")
        if not given:
            return [1]
        node = self.resolve(given[0])
        if not node.columns:
            node = Learner(self.source, Chunk({}, 0)).learn(node)
        values = np.ravel(node.value).tolist() if isinstance(node, Constant) else []
        are_whole = all(type(k) in (int, float) and k % 1 == 0 for k in values)
        if not are_whole or not 0 < len(values) <= _MOST_LAGS:
            raise FormulaError(f"the periods must be whole numbers, at most {_MOST_LAGS:,} of them")
        return [int(k) for k in values]

    def without_ranges(self, formula: Formula) -> Formula:
        """Return a formula with ``l(x, 1) + l(x, 2)`` for ``l(x, 1:2)``, in all its parts."""

        def expanded(terms: Sequence[Term]) -> tuple[Term, ...]:
            products = (itertools.product(*map(self._each_lag, term)) for term in terms)
            return tuple({term_key(term): term for term in itertools.chain(*products)}.values())

        removed = expanded(formula.removed)
        gone = {term_key(term) for term in removed} - {term_key(term) for term in formula.terms}
        return replace(
            formula,
            terms=tuple(term for term in expanded(formula.terms) if term_key(term) not in gone),
            removed=removed,
            left=expanded(formula.left),
            bars=tuple(map(self.without_ranges, formula.bars)),
            brackets=tuple(map(self.without_ranges, formula.brackets)),
        )

    def _each_lag(self, variable: Variable) -> list[Variable]:
        if not (isinstance(variable.tree, Call) and (function := self._function_of(variable.tree))):
            return [variable]
        with blaming(variable.label):
            periods = self._periods(variable.tree)
        if len(periods) == 1:
            return [variable]
        column = arguments(variable)[0][0].code
        return [parse_expression(f"{function}({column}, {k})") for k in periods]

    def attach(self, values: Sequence[str], labels: Sequence[str]) -> tuple[Frame, Panel]:
        """Load the columns that a model uses, and add the lags that have been resolved."""
        lagged = [name for lag in self._lags.values() for name in lag.node.columns]
        of_unit = [name for node in self._unit for name in node.columns]
        frame = self.source.load(
            [name for name in (*values, *lagged, *self._time.columns) if name not in self._lags],
            [name for name in (*labels, *of_unit) if name not in self._lags],
        )
        if not isinstance(frame, Frame):
            raise DataError(
                "panel= needs all rows at once, but the data is read in chunks. Store the lags as "
                "columns, or load the data into memory."
            )
        head = frame.head([*of_unit, *self._time.columns])
        with blaming("panel="):
            *unit, time = map(Learner(frame, head).learn, (*self._unit, self._time))
            clock, grid = place_in_time(unit_codes(unit, head), evaluate(time, head))
            grid.check_distinct()
        panel = Panel(tuple(unit), time, clock)
        # A lag of a lag was resolved after it, and so finds its column.
        for lag in self._lags.values():
            with blaming(lag.name):
                head = frame.head(lag.node.columns)
                lag = lag._replace(node=Learner(frame, head).learn(lag.node))
                frame = frame.with_columns({lag.name: lag.values(head, grid)})
            panel = replace(panel, lags=(*panel.lags, lag))
        return frame, panel


@dataclass(frozen=True, eq=False)
class Clock:
    """Period p is the time ``origin + p * step``.

    The period is the longest that fits all the times: 5 for 1990, 1995 and 2005. Dates that all
    fall on the same day of their month, or on its last, are counted in months. Dates may also keep
    a period only roughly, as the last business days of months do.

    Attributes
    ----------
    unit : str
        What dates are counted in, "month" or "day"; empty for other times.
    levels : ndarray, optional
        The times in order, if they are ordered categories.
    """

    origin: float
    step: float
    unit: str = ""
    levels: Array | None = None

    @classmethod
    def of(cls, time: Value) -> Clock:
        """Return the clock that some times keep."""
        if isinstance(time, Factor) and time.levels.dtype.kind not in "fiu":
            if not time.ordered:
                raise DataError(
                    "labels have no order in time. Use numbers, dates or an ordered category"
                )
            return cls(0.0, 1.0, levels=time.levels)
        unit = "" if not is_temporal(time) else "month" if _is_monthly(time) else "day"
        numbers = cls(0.0, 1.0, unit)._numbers(time)
        distinct = np.sort(pd.unique(numbers[np.isfinite(numbers)]))
        if len(distinct) < 2:
            raise DataError("a panel needs two times or more")
        gaps = np.diff(distinct)
        if (gaps % 1 == 0).all():
            step = float(np.gcd.reduce(gaps.astype(np.int64)))
        else:
            step = float(gaps.sum() / np.round(gaps / gaps.min()).sum())
        return cls(float(distinct[0]), step, unit)

    def coarsened(self, time: Value, gap: float) -> Clock | None:
        """Return a clock that dates roughly keep, if any, whose period is about ``gap`` of ours."""
        if self.unit != "day":
            return None
        days, length = pd.unique(self._numbers(time)), gap * self.step
        days = days[np.isfinite(days)]
        for step in filter(None, (round(length / _MONTH) * _MONTH, length)):
            # Each date's distance from the nearest tick of a clock that starts with the first.
            offsets = ((days - self.origin) / step + 0.5) % 1 - 0.5
            if np.ptp(offsets) < 2 * _DATE_OFF_BEAT and abs(length / step - 1) < _DATE_OFF_BEAT:
                middle = (offsets.min() + offsets.max()) / 2
                return Clock(float(self.origin + middle * step), float(step), "day")
        return None

    def periods(self, time: Value) -> Array:
        """Return each time's period as a whole float, or NaN if it is missing."""
        exact = (self._numbers(time) - self.origin) / self.step
        periods = np.round(exact)
        allowed = _DATE_OFF_BEAT if self.unit == "day" and self.step > 1 else _OFF_BEAT
        if (np.abs(periods) >= MOST_PERIODS / 4).any() or (abs(exact - periods) > allowed).any():
            raise DataError(
                "the times are not whole numbers of periods apart. Number the periods in a column"
            )
        return np.asarray(periods)

    def _numbers(self, time: Value) -> Array:
        if isinstance(time, Factor):
            if self.levels is None:
                return time.spread(as_float(time.levels), np.nan)
            codes = recode(time, self.levels)
            return np.where(codes < 0, np.nan, codes)
        if self.unit == "month":
            return np.asarray((12 * time.dt.year + time.dt.month).to_numpy(float, na_value=np.nan))
        if is_temporal(time) and time.dtype.kind == "M" and time.dropna().dt.time.nunique() == 1:
            # A day is a day, even when the clocks change.
            time = time.dt.tz_localize(None)
        return as_float(time)

    def __str__(self) -> str:
        if self.levels is not None:
            return "one level"
        step, unit = self.step, self.unit
        if unit == "day" and step == round(step / _MONTH) * _MONTH:
            step, unit = round(step / _MONTH), "month"
        return f"{step:.6g} {unit}{'s' if unit and step != 1 else ''}".strip()


def _is_monthly(time: Value) -> bool:
    if time.dtype.kind != "M":
        return False
    dates = time.dropna().drop_duplicates().dt
    return bool(
        dates.time.nunique() == 1 and (dates.day.nunique() == 1 or dates.is_month_end.all())
    )
