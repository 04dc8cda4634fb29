"""fixest's ``sunab(cohort, period)``: an indicator for each cohort in each period since adoption.

A unit's *cohort* is the period in which it is first treated, and the *relative period* is the
period less the cohort. The control cohorts and the reference periods get no column. Beside effects
for units and periods, each coefficient is then one difference in differences (Sun and Abraham 2021,
"Estimating dynamic treatment effects in event studies with heterogeneous treatment effects").
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from regformula.data.values import Array, Factor, Value, as_factor, label_array
from regformula.errors import DataError, FormulaError, listing
from regformula.expressions.contrasts import Coding
from regformula.expressions.factors import cross
from regformula.expressions.indicators import INDICATORS, Indicators, Selection, split_indicators
from regformula.expressions.nodes import Apply, Constant, Node, spell_node
from regformula.expressions.operations import combine
from regformula.expressions.transforms import Sample
from regformula.records import named, record

# Relative periods are rounded to so many decimals, so that 2000.3 - 2000.1 is 2000.5 - 2000.3.
_DECIMALS = 9
# The one level of all rows that have no column. The others are (relative period, cohort).
_REFERENCE = ()


@record("contrast.cohort-periods")
@dataclass(frozen=True)
class CohortPeriods(Indicators):
    """The contrast of ``sunab()``.

    Attributes
    ----------
    references : tuple
        The relative periods whose effect is 0 by definition.
    controls, always_treated : tuple
        The cohorts that the others are compared with, and those whose rows are dropped.
    without_reference : tuple
        The treated cohorts that are seen in none of the references.
    """

    references: tuple[float, ...] = ()
    controls: tuple[float, ...] = ()
    always_treated: tuple[float, ...] = ()
    without_reference: tuple[float, ...] = ()

    @property
    def is_explicit(self) -> bool:
        """Its columns are fixed."""
        return True

    def code(self, levels: list[Any], full: bool) -> Coding:
        """Return the columns."""
        has_column = np.array([cell != _REFERENCE for cell in levels])
        if not has_column.any():
            raise DataError("every fitted row is in a control cohort or a reference period")
        names = [self.name_of(cell) for cell in levels if cell != _REFERENCE]
        return Coding(names, np.where(has_column, has_column.cumsum() - 1, -1), has_own_names=True)


def sunab(cohort: Sample, period: Sample, ref_c: Any = (), ref_p: Any = -1, **others: Any) -> Node:
    """Return ``sunab()``. ``ref_c`` names further control cohorts, and ``ref_p`` the references."""
    if others:
        raise FormulaError(
            f"sunab() has no argument {listing(others)}. It takes ref.c= and ref.p=. For averages "
            "use the fit's att(), and to bin periods use pmin() or pmax() on relative ones"
        )
    for column in (cohort, period):
        if not isinstance(column, Sample) or isinstance(column.first, Factor) or column.is_temporal:
            raise FormulaError(
                "sunab() takes two columns of numbers: when each row's unit is first treated, and "
                "the row's period, as in sunab(first_year, year). Number dates or labels first"
            )
    pairs = replace(cohort, node=cross([cohort, period], tuple))
    seen = pairs.levels().tolist()
    cohorts, periods = np.array(seen, dtype=float).reshape(-1, 2).T
    relative = _relative_periods(cohorts, periods)
    chosen, references = _numbers("ref.c", ref_c), _numbers("ref.p", ref_p)
    if unknown := sorted(set(chosen) - set(cohorts.tolist())):
        raise DataError(f"ref.c names {listing(map(_plain, unknown))}, which is no cohort")
    is_control = ~np.isin(cohorts, cohorts[relative >= 0]) | np.isin(cohorts, chosen)
    is_dropped = ~np.isin(cohorts, cohorts[relative < 0]) & ~is_control
    is_treated = ~is_control & ~is_dropped
    if not is_treated.any():
        raise DataError(
            "no cohort is seen both before and after its first treatment. The first argument "
            "must be the period in which each row's unit is first treated"
        )
    if not references or not np.isin(references, relative[is_treated]).all():
        known = map(_plain, np.unique(relative[is_treated])[::-1])
        raise DataError(
            f"ref.p must be among the periods since adoption, but is {listing(references)}. Choose "
            f"one before adoption: {listing([each for each in known if each < 0])}"
        )
    is_reference = np.isin(relative, references)
    has_column = is_treated & ~is_reference
    cells = [
        (_plain(since), _plain(start)) if is_own else _REFERENCE
        for since, start, is_own in zip(relative, cohorts, has_column, strict=True)
    ]
    levels = sorted(set(cells))
    code_of = {cell: code for code, cell in enumerate(levels)}
    codes = np.where(is_dropped, -1, [code_of[cell] for cell in cells])
    contrast = CohortPeriods(
        (Selection(spell_node(period.node)), Selection("cohort")),
        references=tuple(references),
        controls=tuple(map(_plain, np.unique(cohorts[is_control]))),
        always_treated=tuple(map(_plain, np.unique(cohorts[is_dropped]))),
        without_reference=tuple(
            map(_plain, np.setdiff1d(cohorts[is_treated], cohorts[is_reference]))
        ),
    )
    factor = pairs.apply(_cohort_periods, label_array(seen), codes, label_array(levels))
    return Apply(INDICATORS, (factor, Constant(contrast)))


def cohort_periods_of(node: Node) -> CohortPeriods | None:
    """Return the contrast of a node that is a ``sunab()``, or else None."""
    call = split_indicators(node)
    return call.contrast if call and isinstance(call.contrast, CohortPeriods) else None


def _relative_periods(cohorts: Array, periods: Array) -> Array:
    """Return the periods since adoption, which are all negative for a unit that is never treated.

    As in fixest, periods on both sides of 0 are relative already. But a calendar that crosses 0 is
    told from those by its being the same for every cohort.
    """
    spans = {(periods[cohorts == c].min(), periods[cohorts == c].max()) for c in set(cohorts)}
    if periods.min() < 0 < periods.max() and len(spans) > 1:
        return periods
    # 0 and negative numbers are usual codes for "never", as is any period after the last.
    is_never = (cohorts <= 0) & (cohorts < periods.min())
    return np.where(is_never, -np.inf, np.round(periods - cohorts, _DECIMALS))


def _numbers(name: str, given: Any) -> list[float]:
    values = [] if given is None else combine(given)
    if not all(isinstance(value, Real) for value in values):
        raise FormulaError(f"{name}= takes numbers, not {listing(values)}")
    return [_plain(value) for value in values]


def _plain(number: float) -> float:
    """Return a whole number as an int, so that it prints as one."""
    return int(number) if float(number).is_integer() else float(number)


@named("transform.cohort-periods")
def _cohort_periods(value: Value, seen: Array, codes: Array, levels: Array) -> Factor:
    """Return each row's level, given its (cohort, period). A pair that was not seen is missing."""
    pairs, code_of = as_factor(value), dict(zip(seen.tolist(), codes.tolist(), strict=True))
    by_pair = np.array([code_of.get(pair, -1) for pair in pairs.levels.tolist()])
    return Factor(pairs.spread(by_pair, -1), levels, "category")
