"""Read hypotheses, as strings or matrices, into values and gradients."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from regformula.data.values import Array
from regformula.errors import Error, FormulaError, closest, listing
from regformula.formula.expressions import Call, Expression, Literal, Name, Operation
from regformula.formula.parser import parse_expression

_FUNCTIONS: dict[str, tuple[Callable[[float], float], Callable[[float], float]]] = {
    "log": (math.log, lambda x: 1 / x),
    "exp": (math.exp, math.exp),
    "sqrt": (math.sqrt, lambda x: 0.5 / math.sqrt(x)),
    "abs": (abs, lambda x: math.copysign(1, x)),
}


@dataclass(frozen=True)
class Restrictions:
    """Hypotheses ``effects = targets``, with the effects' gradients in the coefficients."""

    labels: list[str]
    effects: Array
    targets: Array
    gradients: Array
    is_linear: bool


def read(hypothesis: Any, names: Sequence[str], params: Array) -> Restrictions:
    """Read a string, a list of strings, a matrix R, or a pair (R, q)."""
    if (
        isinstance(hypothesis, (list, tuple))
        and hypothesis
        and all(isinstance(h, str) for h in hypothesis)
    ):
        hypothesis = ", ".join(hypothesis)
    known = np.where(np.isfinite(params), params, 0)
    reader = _from_text if isinstance(hypothesis, str) else _from_matrix
    found = reader(hypothesis, names, known)
    if not found.gradients.any(axis=1).all():
        raise Error("Each restriction must involve a coefficient.")
    return found


def _from_matrix(hypothesis: Any, names: Sequence[str], params: Array) -> Restrictions:
    is_pair = isinstance(hypothesis, tuple) and len(hypothesis) == 2 and np.ndim(hypothesis[0]) > 0
    matrix, targets = hypothesis if is_pair else (hypothesis, 0)
    if isinstance(matrix, (pd.DataFrame, pd.Series)):
        matrix = matrix.to_frame().T if matrix.ndim == 1 else matrix
        if set(matrix.columns) <= set(names):
            matrix = matrix.reindex(columns=names, fill_value=0)
    try:
        matrix, targets = np.atleast_2d(np.asarray(matrix, float)), np.ravel(targets).astype(float)
    except (TypeError, ValueError):
        raise Error(
            "Give restrictions as strings, a matrix of numbers, or a pair (R, q)."
        ) from None
    if matrix.shape[1:] != (len(names),) or len(targets) not in (1, len(matrix)):
        raise Error(
            f"A restriction matrix needs one column for each of {listing(names)}, and one target "
            f"for each row; this has shape {matrix.shape} and {len(targets)} target(s)."
        )
    labels = [
        f"{_written_out(row, names)} = {target:g}"
        for row, target in zip(matrix, targets + np.zeros(len(matrix)), strict=True)
    ]
    return Restrictions(labels, matrix @ params, targets + np.zeros(len(matrix)), matrix, True)


def _written_out(weights: Array, names: Sequence[str]) -> str:
    """Return a row of a matrix by name, so that a reader sees which coefficients it tests."""
    text = ""
    for i in np.flatnonzero(weights).tolist():
        size = "" if abs(weights[i]) == 1 else f"{abs(weights[i]):g}*"
        text += f" {'-' if weights[i] < 0 else '+'} {size}{names[i]}"
    return f"-{text[3:]}" if text.startswith(" -") else text[3:] or "0"


def _from_text(text: str, names: Sequence[str], params: Array) -> Restrictions:
    # Names hold brackets, commas and operators, so they are swapped for plain ones first.
    squeezed = "".join(text.split()).replace("^", "**")
    present = [
        i for i, name in enumerate(names) if "".join(name.split()).replace("^", "**") in squeezed
    ]
    present.sort(key=lambda i: (-len(names[i]), names[i] not in text))
    patterns = "|".join(f"(?P<n{i}>{_pattern(names[i])})" for i in present) or "(?!)"
    masked = re.sub(rf"(?<![\w.])`?(?:{patterns})`?(?![\w\[])", lambda m: f"_{m.lastgroup}_", text)

    def unmask(part: str) -> str:
        return re.sub(r"_n(\d+)_", lambda m: names[int(m[1])], part).strip()

    labels, rows = [], []
    for clause in masked.split(","):
        clause = re.sub(r"^\s*\((.*=.*)\)\s*$", _unbracketed, clause)
        sides = re.split("==?", clause)
        for left, right in itertools.pairwise(sides if len(sides) > 1 else [*sides, "0"]):
            labels.append(f"{unmask(left)} = {unmask(right)}")
            try:
                rows.append(
                    [_Reader(names, params).value(parse_expression(s).tree) for s in (left, right)]
                )
            except (FormulaError, ArithmeticError, ValueError) as error:
                reason = unmask(str(error).split("\n")[0])
                raise Error(f"Cannot test {labels[-1]!r}. {reason}") from None
    gaps = [left - right for left, right in rows]
    effects = [
        gap.gradient @ params if gap.degree == 1 else left.value if right.degree == 0 else gap.value
        for gap, (left, right) in zip(gaps, rows, strict=True)
    ]
    targets = [
        -gap.at_zero if gap.degree == 1 else right.value if right.degree == 0 else 0.0
        for gap, (_, right) in zip(gaps, rows, strict=True)
    ]
    gradients = np.array([gap.gradient + np.zeros(len(names)) for gap in gaps])
    is_linear = all(gap.degree <= 1 for gap in gaps)
    return Restrictions(labels, np.array(effects), np.array(targets) + 0.0, gradients, is_linear)


def _unbracketed(match: re.Match[str]) -> str:
    """Open "(x = 0)", but leave "(a + b) = (c + d)"."""
    left = match[1].split("=")[0]
    return match[1] if left.count("(") == left.count(")") else match[0]


def _pattern(name: str) -> str:
    """Match a name whatever its spacing."""
    pieces = re.findall(r"\*\*|\w+|\S", name)
    return r"\s*".join(r"(?:\*\*|\^)" if piece == "**" else re.escape(piece) for piece in pieces)


@dataclass(frozen=True)
class _Dual:
    """A value with its gradient. Degree 0 is constant, 1 linear with value ``at_zero`` at 0."""

    value: float
    gradient: Any
    degree: int
    at_zero: float

    def __add__(self, other: _Dual) -> _Dual:
        degree = max(self.degree, other.degree)
        return _Dual(
            self.value + other.value,
            self.gradient + other.gradient,
            degree,
            self.at_zero + other.at_zero,
        )

    def __neg__(self) -> _Dual:
        return _Dual(-self.value, -self.gradient, self.degree, -self.at_zero)

    def __sub__(self, other: _Dual) -> _Dual:
        return self + -other

    def __mul__(self, other: _Dual) -> _Dual:
        gradient = self.gradient * other.value + other.gradient * self.value
        return _Dual(
            self.value * other.value,
            gradient,
            self.degree + other.degree,
            self.at_zero * other.at_zero,
        )

    def __truediv__(self, other: _Dual) -> _Dual:
        return self * other.through(lambda x: 1 / x, lambda x: -1 / x**2)

    def __pow__(self, other: _Dual) -> _Dual:
        if other.degree:
            return (self.through(*_FUNCTIONS["log"]) * other).through(*_FUNCTIONS["exp"])
        k = other.value
        return self.through(lambda x: math.pow(x, k), lambda x: k * math.pow(x, k - 1))

    def through(self, function: Callable[[float], float], slope: Callable[[float], float]) -> _Dual:
        value = function(self.value)
        if not self.degree:
            return _Dual(value, 0.0, 0, value)
        return _Dual(value, slope(self.value) * self.gradient, 2, 0.0)


_OPERATORS = {
    "+": _Dual.__add__,
    "-": _Dual.__sub__,
    "*": _Dual.__mul__,
    "/": _Dual.__truediv__,
    "**": _Dual.__pow__,
}


@dataclass(frozen=True)
class _Reader:
    names: Sequence[str]
    params: Array

    def value(self, tree: Expression) -> _Dual:
        match tree:
            case Literal(int(number) | float(number), _):
                return _Dual(float(number), 0.0, 0, float(number))
            case Name(text, _) if found := re.fullmatch(r"_n(\d+)_", text):
                i = int(found[1])
                return _Dual(float(self.params[i]), np.eye(1, len(self.names), i)[0], 1, 0.0)
            case Operation("negate", (operand,)):
                return -self.value(operand)
            case Operation(symbol, operands) if symbol in _OPERATORS:
                return reduce(_OPERATORS[symbol], map(self.value, operands))
            case Call(Name(text, _), (operand,), ()) if text.removeprefix("np.") in _FUNCTIONS:
                return self.value(operand).through(*_FUNCTIONS[text.removeprefix("np.")])
            case Name(text, _):
                raise Error(f"There is no coefficient {text!r}. {closest(text, self.names)}")
        raise Error(f"Use arithmetic on the coefficients {listing(self.names, 12)}.")
