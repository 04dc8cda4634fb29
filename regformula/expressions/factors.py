"""Functions that make factors: C, factor, relevel, interaction and cut."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from regformula import limits
from regformula.data.values import (
    Array,
    Factor,
    Value,
    as_factor,
    as_float,
    as_stored,
    from_pandas,
    label_array,
)
from regformula.errors import DataError, FormulaError
from regformula.expressions import contrasts
from regformula.expressions.levels import (
    check_known,
    plain_text,
    positions_in,
    recode,
    stored_label,
)
from regformula.expressions.nodes import Apply, Constant, Function, Node
from regformula.expressions.operations import combine, whole_number
from regformula.expressions.transforms import Sample
from regformula.records import named

# Seventeen digits tell any two float64 apart.
_MOST_DIGITS = 17
# In all the labels of an interaction.
_MOST_CHARACTERS = 100 * limits.LEVELS
# R lets C(g, sum) stand for C(g, contr.sum).
_SHORT_NAMES: dict[str, contrasts.Contrast] = {
    "sum": contrasts.AsInR(contrasts.Sum()),
    "poly": contrasts.R_POLY,
}


def _labelled(value: Value) -> Factor:
    """Return a value as a factor that the user has declared to be one."""
    factor = as_factor(value)
    return replace(factor, kind="plain") if factor.kind in ("text", "strings") else factor


def _with_levels(factor: Factor, levels: Any) -> Factor:
    declared = label_array(combine(levels))
    if len(set(declared)) < len(declared):
        raise FormulaError("levels= repeats a level")
    codes = recode(factor, label_array([stored_label(v, factor.levels) for v in declared]))
    if (positions_in(declared, factor) < 0).all():
        # R matches levels as text, so c("4", "6") finds the numbers 4 and 6.
        as_text = replace(factor, levels=label_array([plain_text(v) for v in factor.levels]))
        codes = recode(as_text, label_array([plain_text(v) for v in declared]))
    return replace(factor, codes=codes, levels=declared, kind="category")


def categorical(data: Value, contrast: Any = None, levels: Any = None, base: Any = None) -> Factor:
    """Return patsy's ``C()``."""
    result = _labelled(data)
    if isinstance(levels, int):
        raise FormulaError("C() cannot keep only some of a contrast's columns. Give it a matrix")
    if levels is not None:
        declared = _with_levels(result, levels)
        check_known(result, declared.codes, declared.levels)
        result = declared
    if base is not None:
        contrast = contrasts.contr_treatment(base=base)
    elif isinstance(contrast, Function):
        contrast = _SHORT_NAMES.get(contrast.name) or contrast.call()
    if contrast is None:
        return result
    if not isinstance(contrast, contrasts.Contrast):
        if np.isscalar(contrast) or isinstance(contrast, Factor):
            raise FormulaError('C() takes a contrast, as in C(g, Treatment("b")) or C(g, Sum)')
        contrast = contrasts.Custom(contrast)
    return replace(result, contrast=contrast)


def factor(x: Sample, levels: Any = None, labels: Any = None, ordered: bool = False) -> Node:
    """Return R's ``factor()``: a value outside ``levels`` is missing."""
    if levels is None and (ordered or labels is not None):
        levels = x.levels()
    return x.apply(_factor, levels, labels, ordered)


@named("transform.factor")
def _factor(value: Value, levels: Any, labels: Any, ordered: bool) -> Factor:
    result = _labelled(value)
    if levels is not None:
        result = _with_levels(result, levels)
    elif result.levels.dtype.kind == "f" and (abs(result.levels) < 2**53).all():
        whole = [int(v) if v.is_integer() else v for v in result.levels.tolist()]
        result = replace(result, levels=label_array(whole))
    if labels is not None:
        result = _renamed(result, combine(labels))
    return replace(result, ordered=True, contrast=contrasts.R_POLY) if ordered else result


def _renamed(source: Factor, labels: list[Any]) -> Factor:
    if len(labels) != len(source.levels):
        raise FormulaError(f"there are {len(source.levels)} levels but {len(labels)} labels")
    return source.renamed(labels)


def relevel(x: Sample, ref: Any) -> Node:
    """Return R's ``relevel()``: a number counts the levels from 1, and text names one."""
    if not isinstance(ref, (str, bool)):
        levels = x.levels()
        ref = levels[whole_number(ref, "a numeric ref, being a position,", 1, len(levels)) - 1]
    elif ref in ("TRUE", "FALSE") and isinstance(x.levels()[0], (bool, np.bool_)):
        ref = ref == "TRUE"
    return x.apply(_relevel, ref)


@named("transform.relevel")
def _relevel(value: Value, reference: Any) -> Factor:
    return replace(_labelled(value), reference=reference)


def as_numeric(x: Sample) -> Node:
    """Return R's ``as.numeric()``: numbers in text are read, and other labels count from 1."""
    first = x.first
    if not isinstance(first, Factor) or first.kind == "logical":
        return x.apply(as_float)
    levels = first.levels if first.kind == "category" and x.source.in_memory else x.levels()
    read = pd.to_numeric(pd.Series(levels), errors="coerce").to_numpy(float)
    if first.kind in ("text", "strings") and not np.isnan(read).all():
        return x.apply(_read_numbers)
    return x.apply(_level_numbers, levels)


def as_integer(x: Sample) -> Node:
    """Return R's ``as.integer()``."""
    return replace(x, node=as_numeric(x)).apply(_truncated)


@named("transform.truncated")
def _truncated(value: Value) -> Array:
    return np.asarray(np.trunc(as_float(value)))


@named("transform.read-numbers")
def _read_numbers(value: Value) -> Array:
    text = as_factor(value)
    return text.spread(
        pd.to_numeric(pd.Series(text.levels), errors="coerce").to_numpy(float), np.nan
    )


def _known_codes(levels: Array, value: Value) -> Array:
    labels = as_factor(value)
    codes = recode(labels, levels)
    check_known(labels, codes, levels)
    return codes


@named("transform.level-numbers")
def _level_numbers(value: Value, levels: Array) -> Array:
    codes = _known_codes(levels, value)
    return np.where(codes < 0, np.nan, codes + 1.0)


def interaction(*parts: Sample, drop: bool = True, sep: str = ".") -> Node:
    """Return R's ``interaction()``: one factor of the combinations, the first varying fastest."""
    return cross(parts, lambda cell: str(sep).join(map(plain_text, cell)), str(sep))


def cross(parts: Sequence[Sample], label: Callable[[tuple[Any, ...]], Any], sep: str = "") -> Node:
    """Return the factor of the combinations of levels, the first varying fastest."""
    levels = [part.levels() for part in parts]
    size = math.prod(map(len, levels))
    if size > limits.LEVELS:
        raise DataError(f"it has more than the limit of {limits.LEVELS:,} combinations")
    longest = sum(len(max(map(str, part), key=len, default="")) + len(sep) for part in levels)
    if longest > limits.TEXT or longest * size > _MOST_CHARACTERS:
        raise DataError("its labels would pass the limit of their length. Shorten the levels")
    cells = itertools.product(*[part.tolist() for part in reversed(levels)])
    labels = label_array([label(cell[::-1]) for cell in cells])
    if len(set(labels)) < len(labels):
        raise DataError("two combinations get the same label. Choose another sep=")
    arguments = (Constant(levels), Constant(labels), *(part.node for part in parts))
    return Apply(Function("interaction", _interaction), arguments)


@named("transform.interaction")
def _interaction(levels: list[Array], labels: Array, *values: Value) -> Factor:
    codes = np.array([_known_codes(*pair) for pair in zip(levels, values, strict=True)])
    cells = np.ravel_multi_index(tuple(codes), [len(v) for v in levels], mode="clip", order="F")
    return Factor(np.where((codes < 0).any(axis=0), -1, cells), labels, "category")


def cut(
    x: Sample,
    breaks: Any,
    labels: Any = None,
    include_lowest: bool = False,
    right: bool = True,
    dig_lab: int = 3,
    ordered_result: bool = False,
) -> Node:
    """Return R's ``cut()``. A number of intervals is laid over the range that was fitted."""
    if np.isscalar(breaks):
        spread = x.spread()
        size = whole_number(breaks, "the number of intervals", 2, limits.SEQUENCE)
        edges = np.linspace(spread.low, spread.high, size + 1)
        # As in R, the ends move out by a thousandth of the range, to take in the extremes.
        edges[[0, -1]] += np.array([-1, 1]) * (spread.high - spread.low) / 1000
    else:
        edges = np.sort(np.asarray(breaks, dtype=float))
    if len(edges) < 2 or not (edges[1:] > edges[:-1]).all():
        raise DataError("the breaks must be two or more distinct numbers")
    if labels is None:
        digits = whole_number(dig_lab, "dig.lab", 1, _MOST_DIGITS)
        labels = _interval_labels(edges, digits, right, include_lowest)
    return x.apply(_cut_into, edges, labels, right, include_lowest, bool(ordered_result))


def _interval_labels(edges: Array, fewest: int, right: bool, include_lowest: bool) -> list[str]:
    """Return labels such as "(0,2.5]", with as many digits as tell the edges apart."""
    for digits in range(fewest, _MOST_DIGITS + 1):
        ends = [f"{edge:.{digits}g}".replace("inf", "Inf") for edge in edges]
        if len(set(ends)) == len(ends):
            break
    pattern = "({},{}]" if right else "[{},{})"
    labels = [pattern.format(*pair) for pair in itertools.pairwise(ends)]
    if include_lowest:
        closed = 0 if right else -1
        labels[closed] = f"[{labels[closed][1:-1]}]"
    return labels


@named("transform.cut-into")
def _cut_into(
    value: Value, edges: Array, labels: Any, right: bool, include_lowest: bool, ordered: bool
) -> Value:
    x, edges = as_float(value), as_stored(edges, value)
    codes = np.searchsorted(edges, x, side="left" if right else "right") - 1
    if include_lowest:
        codes[x == edges[0 if right else -1]] = 0 if right else len(edges) - 2
    codes[(codes >= len(edges) - 1) | np.isnan(x)] = -1
    if labels is False:
        return np.where(codes < 0, np.nan, codes + 1.0)
    contrast = contrasts.R_POLY if ordered else None
    bins = Factor(codes, np.arange(len(edges) - 1), "category", ordered, contrast)
    return _renamed(bins, combine(labels))


def pandas_cut(
    x: Sample, bins: Any, right: bool = True, labels: Any = None, **options: Any
) -> Node:
    """Return ``pd.cut`` with its edges frozen."""
    _check_precision(options)
    if np.isscalar(bins):
        size, spread = whole_number(bins, "bins", 1, limits.SEQUENCE), x.spread()
        bins = pd.cut([spread.low, spread.high], size, right=right, retbins=True)[1]
    return x.apply(_pandas_bins, {"bins": bins, "right": right, "labels": labels, **options})


def pandas_qcut(x: Sample, q: Any, labels: Any = None, **options: Any) -> Node:
    """Return ``pd.qcut`` with its edges frozen."""
    _check_precision(options)
    q = whole_number(q, "q", 1, limits.SEQUENCE) if np.isscalar(q) else q
    bins = pd.qcut(x.whole("A quantile"), q, retbins=True, **options)[1]
    return pandas_cut(x, bins, labels=labels, include_lowest=True, **options)


def _check_precision(options: dict[str, Any]) -> None:
    whole_number(options.get("precision", 0), "precision", -_MOST_DIGITS, _MOST_DIGITS)


@named("transform.pandas-bins")
def _pandas_bins(value: Value, options: dict[str, Any]) -> Value:
    x = as_float(value)
    if not isinstance(options["bins"], pd.IntervalIndex):
        # The edges name the bins, so they stay, and a float32 that stands for one is moved to it.
        for edge in options["bins"]:
            if (stored := as_stored(edge, value)) != edge:
                x = np.where(x == stored, edge, x)
    return from_pandas(pd.cut(pd.Series(x), **options))
