"""The names that a formula may use without the caller's help. All of them are pure."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from regformula.expressions import cohorts, contrasts, factors, indicators, splines, transforms
from regformula.expressions import operations as ops
from regformula.expressions.nodes import Function, Kind


def _table(kind: Kind, calls: Mapping[str, Callable[..., Any]]) -> dict[str, Function]:
    return {name: Function(name, call, kind) for name, call in calls.items()}


def ufunc(function: np.ufunc) -> Function:
    """Return a NumPy or SciPy ufunc as a function of formulas."""
    if function in (np.power, np.float_power):
        return transforms.POWER
    return Function(function.__name__, partial(ops.elementwise, function), native=function)


def _identity(x: Any) -> Any:
    return x


IDENTITY = Function("I", _identity)
SQUARE = ufunc(np.square)
OPERATORS = {
    **_table(Kind.ROW, ops.OPERATORS),
    "**": transforms.POWER,
    "*": transforms.PRODUCT,
}

_MATHS = (
    "log2 log10 log1p sqrt exp expm1 exp2 cbrt abs sign floor ceil trunc sin cos tan sinh cosh "
    "tanh arcsin arccos arctan arctan2 arcsinh arccosh arctanh"
).split()
_MORE_MATHS = (
    "log power float_power absolute fabs reciprocal maximum minimum fmax fmin hypot logaddexp rint "
    "mod floor_divide add subtract multiply divide negative deg2rad rad2deg radians degrees isnan "
    "isfinite isinf logical_and logical_or logical_not logical_xor greater less equal heaviside"
).split()
_COMMON = {name: ufunc(getattr(np, name)) for name in _MATHS}
_COMMON |= {name.replace("arc", "a"): _COMMON[name] for name in _MATHS if name.startswith("arc")}


def _summaries(ddof: int) -> dict[str, Function]:
    names = {name: name for name in ("mean", "sum", "min", "max", "var")} | {"std": "sd"}
    calls = {key: partial(transforms.summary, name, ddof=ddof) for key, name in names.items()}
    quantiles = dict.fromkeys(["median", "quantile"], transforms.quantile)
    return _table(Kind.LEARN, {**calls, **quantiles})


_NUMPY_SUMMARIES = _summaries(ddof=0) | _table(
    Kind.LEARN, {"percentile": partial(transforms.quantile, of=100)}
)
_NUMPY: dict[str, Any] = {
    **_COMMON,
    **{name: ufunc(getattr(np, name)) for name in _MORE_MATHS},
    **_NUMPY_SUMMARIES,
    **{f"nan{name}": function for name, function in _NUMPY_SUMMARIES.items()},
    **_table(
        Kind.ROW,
        {
            "where": ops.ifelse,
            "clip": ops.clip,
            "round": ops.rounded,
            "isin": ops.member,
            "array": _identity,
            "asarray": _identity,
        },
    ),
    "square": SQUARE,
    "pi": math.pi,
    "e": math.e,
    "inf": math.inf,
    "nan": math.nan,
}
_PANDAS = _table(Kind.LEARN, {"cut": factors.pandas_cut, "qcut": factors.pandas_qcut}) | _table(
    Kind.ROW,
    {
        **dict.fromkeys(["isna", "isnull"], ops.is_na),
        **dict.fromkeys(["notna", "notnull"], ops.not_na),
        **dict.fromkeys(["Timestamp", "to_datetime"], ops.as_date),
        "Timedelta": pd.Timedelta,
    },
)
_CONTRASTS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in (contrasts.Treatment, contrasts.Sum, contrasts.Helmert)},
    **{kind.__name__: kind for kind in (contrasts.Diff, contrasts.Poly)},
    "contr.treatment": contrasts.contr_treatment,
    "treatment": contrasts.contr_treatment,
    "contr.SAS": partial(contrasts.sized, contrasts.Treatment(position=-1)),
    "contr.sum": partial(contrasts.sized, contrasts.AsInR(contrasts.Sum())),
    **dict.fromkeys(
        ["contr.helmert", "helmert"], partial(contrasts.sized, contrasts.AsInR(contrasts.Helmert()))
    ),
    "contr.poly": partial(contrasts.sized, contrasts.R_POLY),
}

NAMES: dict[str, Any] = {
    **_COMMON,
    **_summaries(ddof=1),
    **{f"np.{name}": value for name, value in _NUMPY.items()},
    **{f"pd.{name}": value for name, value in _PANDAS.items()},
    **_table(Kind.ROW, _CONTRASTS),
    **_table(
        Kind.ROW,
        {
            "C": factors.categorical,
            "c": ops.combine,
            "seq": ops.sequence,
            "log": ops.log,
            "round": ops.rounded,
            "ifelse": ops.ifelse,
            "is.na": ops.is_na,
            "pmax": partial(ops.parallel, True),
            "pmin": partial(ops.parallel, False),
            "as.logical": partial(ops.astype, dtype=bool),
            "as.character": partial(ops.astype, dtype=str),
            "as.Date": ops.as_date,
            **{kind.__name__: partial(ops.astype, dtype=kind) for kind in (int, float, bool, str)},
        },
    ),
    **_table(
        Kind.LEARN,
        {
            "sd": partial(transforms.summary, "sd"),
            "center": transforms.center,
            "scale": transforms.scale,
            "standardize": transforms.standardize,
            "poly": transforms.poly,
            "polym": transforms.poly,
            "bs": splines.bs,
            "ns": splines.ns,
            "cr": partial(splines.cubic, False),
            "cc": partial(splines.cubic, True),
            "factor": factors.factor,
            "as.factor": factors.factor,
            "ordered": partial(factors.factor, ordered=True),
            "as.ordered": partial(factors.factor, ordered=True),
            "as.numeric": factors.as_numeric,
            "as.integer": factors.as_integer,
            "range": transforms.extent,
            "quantile": partial(transforms.quantile, q_default=(0, 0.25, 0.5, 0.75, 1)),
            **dict.fromkeys(["len", "length"], partial(transforms.summary, "count")),
            "relevel": factors.relevel,
            "interaction": factors.interaction,
            "cut": factors.cut,
            "i": indicators.indicators,
            "sunab": cohorts.sunab,
        },
    ),
    "I": IDENTITY,
    "offset": IDENTITY,
    "cbind": transforms.STACK,
    "pow": transforms.POWER,
    "ceiling": _COMMON["ceil"],
    "plogis": ufunc(special.expit),
    "qlogis": ufunc(special.logit),
    "pnorm": ufunc(special.ndtr),
    "qnorm": ufunc(special.ndtri),
    **dict.fromkeys(["TRUE", "True", "T"], True),
    **dict.fromkeys(["FALSE", "False", "F"], False),
    **dict.fromkeys(["NULL", "None"], None),
    **dict.fromkeys(["NA", "NaN"], math.nan),
    "Inf": math.inf,
    "pi": math.pi,
}

# Functions of other packages that are refused by name, with the nearest thing that works.
UNSUPPORTED = {
    **dict.fromkeys(["s", "te", "ti"], "It must stand as a term of its own, in rf.gam"),
    **dict.fromkeys(
        ["t2", "lo", "rcs", "pspline"], "For a curve use ns() or bs(), or s() and te() in rf.gam"
    ),
    **dict.fromkeys(
        ["sw", "sw0", "csw", "csw0"],
        "It must stand in a model's formula, outside all brackets, as in y ~ x + sw(a, b)",
    ),
    "mvsw": "List the combinations in sw0(), as in sw0(a, b, a + b)",
    **dict.fromkeys(["l", "f", "d"], 'For lags, give the model panel=("id", "year")'),
    "[,]": "Several subscripts, as in id[a, b], are absorbed slopes, which follow the |",
    "Error": 'For repeated measures use rf.mixedlm, as in "y ~ x + (1 | subject)"',
    "us": "It must stand as a term of its own, in rf.gls",
    **dict.fromkeys(
        ["ar1", "ar1h", "cs", "csh", "sp_exp"],
        'Use rf.gls with correlation="ar1(t | id)", cs() or exp(), and perhaps variance="by(t)"',
    ),
    "tt": "It must stand as a term of its own, in rf.coxph",
    "strata": "It belongs in rf.coxph. Elsewhere, absorb the factor after |",
}

_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "mod": "%"}
_ON_SERIES = [
    *(f"str.{name}" for name in "lower upper title strip len slice startswith endswith".split()),
    *(f"dt.{name}" for name in "year quarter month day hour minute second days".split()),
    *(f"dt.{name}" for name in "dayofweek weekday dayofyear day_of_week day_of_year".split()),
    *(f"dt.{name}" for name in "day_name month_name total_seconds".split()),
]

# Series methods, by their path after the column.
METHODS: dict[str, Function] = {
    **_summaries(ddof=1),
    **{name: OPERATORS[symbol] for name, symbol in (_COMPARISONS | _ARITHMETIC).items()},
    **{name: _PANDAS[name] for name in ("isna", "isnull", "notna", "notnull")},
    **_table(Kind.ROW, {path: partial(ops.on_series, path) for path in _ON_SERIES}),
    **_table(
        Kind.ROW,
        {
            "fillna": ops.fillna,
            "clip": ops.clip,
            "round": ops.rounded,
            "isin": ops.member,
            "between": ops.between,
            "astype": ops.astype,
        },
    ),
    "count": Function("count", partial(transforms.summary, "count"), Kind.LEARN),
    "abs": _COMMON["abs"],
    "values": IDENTITY,
    "to_numpy": IDENTITY,
}
# These work row by row when they are given a dict.
LOOKUPS = _table(Kind.ROW, {name: partial(ops.on_series, name) for name in ("map", "replace")})
# Pure methods that look at other rows. They too are allowed under env=.
WHOLE_METHODS = frozenset("rank shift diff cumsum cummax cummin pct_change ffill bfill".split())
