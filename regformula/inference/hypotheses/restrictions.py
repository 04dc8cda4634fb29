"""Read a hypothesis into the values of its restrictions and their gradients.

A hypothesis is a matrix R, a pair (R, q), or text such as ``"x1 = 2 * x2"``.
"""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd

from regformula.data.values import Array
from regformula.errors import Error, FormulaError, closest, listing
from regformula.expressions.chain_rules import partial_derivatives
from regformula.formula.expressions import Call, Expression, Literal, Name, Operation
from regformula.formula.parser import parse_expression

# What a hypothesis may compute, under the names that `partial_derivatives` knows.
_FUNCTIONS: dict[str, Callable[..., float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": math.pow,
    "negate": operator.neg,
    "log": math.log,
    "exp": math.exp,
    "sqrt": math.sqrt,
    "abs": abs,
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
    if is_text(hypothesis) and not isinstance(hypothesis, str):
        hypothesis = ", ".join(hypothesis)
    known = np.where(np.isfinite(params), params, 0)
    reader = _from_text if isinstance(hypothesis, str) else _from_matrix
    found = reader(hypothesis, names, known)
    if not found.gradients.any(axis=1).all():
        raise Error("Each restriction must involve a coefficient.")
    return found


def is_text(hypothesis: Any) -> bool:
    """Return whether a hypothesis is a string or a list of them."""
    parts = hypothesis if isinstance(hypothesis, (list, tuple)) else [hypothesis]
    return bool(parts) and all(isinstance(part, str) for part in parts)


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
    targets = targets + np.zeros(len(matrix))
    pairs = zip(matrix, targets, strict=True)
    labels = [f"{_written_out(row, names)} = {target:g}" for row, target in pairs]
    return Restrictions(labels, matrix @ params, targets, matrix, is_linear=True)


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

    parser = _HypothesisParser(names, params)
    labels, rows = [], []
    for clause in masked.split(","):
        clause = re.sub(r"^\s*\((.*=.*)\)\s*$", _unbracketed, clause)
        sides = re.split("==?", clause)
        for left, right in itertools.pairwise(sides if len(sides) > 1 else [*sides, "0"]):
            labels.append(f"{unmask(left)} = {unmask(right)}")
            try:
                rows.append([parser.value(parse_expression(s).tree) for s in (left, right)])
            except (FormulaError, ArithmeticError, ValueError) as error:
                reason = unmask(str(error).split("\n")[0])
                raise Error(f"Cannot test {labels[-1]!r}. {reason}") from None
    gaps = [_applied("-", left, right) for left, right in rows]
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


def _applied(name: str, *operands: _Dual) -> _Dual:
    """Return a function of some values, with its gradient by the chain rule."""
    function, values = _FUNCTIONS[name], [operand.value for operand in operands]
    value, degrees = function(*values), [operand.degree for operand in operands]
    if not any(degrees):
        return _Dual(value, 0.0, 0, value)
    with np.errstate(all="ignore"):
        slopes = partial_derivatives("fabs" if name == "abs" else name, *np.array(values))
    moving = [(slope, u.gradient) for slope, u in zip(slopes, operands, strict=True) if u.degree]
    if np.isfinite(values).all() and not np.isfinite([slope for slope, _ in moving]).all():
        raise ArithmeticError("It has no derivative at the estimates.")
    with np.errstate(invalid="ignore"):
        gradient = sum(slope * gradient for slope, gradient in moving)
    is_scaling = sum(degrees) == 1 and (name == "*" or (name == "/" and degrees[0]))
    if is_scaling or (name in ("+", "-", "negate") and max(degrees) == 1):
        return _Dual(value, gradient, 1, function(*(operand.at_zero for operand in operands)))
    return _Dual(value, gradient, 2, 0.0)


@dataclass(frozen=True)
class _HypothesisParser:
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
                return _applied("negate", self.value(operand))
            case Operation(symbol, operands) if symbol in ("+", "-", "*", "/", "**"):
                return reduce(partial(_applied, symbol), map(self.value, operands))
            case Call(Name(text, _), (operand,), ()) if text.removeprefix("np.") in _FUNCTIONS:
                return _applied(text.removeprefix("np."), self.value(operand))
            case Name(text, _):
                raise Error(f"There is no coefficient {text!r}. {closest(text, self.names)}")
        raise Error(f"Use arithmetic on the coefficients {listing(self.names, 12)}.")
