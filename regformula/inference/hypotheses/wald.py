"""t, F and Wald tests of hypotheses, with statsmodels' attributes.

A hypothesis is a matrix R, a pair (R, q), or text such as ``"x1 = 2 * x2"``. Each is read into the
values of its restrictions and their gradients, which is all that `Fit.infer` and `Fit.wald` need.
So a nonlinear restriction is tested by the delta method.
"""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd

from regformula.core.derived import constant
from regformula.core.fit import Fit
from regformula.core.quantities import Quantities, Wald
from regformula.core.rubin import with_rows
from regformula.data.values import Array
from regformula.errors import Error, FormulaError, closest, listing
from regformula.expressions.chain_rules import partial_derivatives
from regformula.formula.expressions import Call, Expression, Literal, Name, Operation
from regformula.formula.parser import parse_expression
from regformula.inference.effects.staggered import Cohorts
from regformula.inference.estimability import Estimability, check_testable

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


class _Shown:
    """Prints as its ``summary_frame``."""

    def summary_frame(self) -> pd.DataFrame:
        raise NotImplementedError

    def summary(self) -> pd.DataFrame:
        """Return the test as a table."""
        return self.summary_frame()

    def __repr__(self) -> str:
        return str(self.summary_frame().to_string())

    def _repr_html_(self) -> str:
        return str(self.summary_frame().to_html())


@dataclass(frozen=True, repr=False, eq=False)
class TTest(_Shown):
    """Separate tests of several restrictions.

    Attributes
    ----------
    effect, sd, tvalue, statistic, pvalue : ndarray
        For each restriction: its left side, standard error, t or z value (twice) and p-value.
    df_denom : float
        The degrees of freedom.
    """

    effect: Array
    sd: Array
    tvalue: Array
    pvalue: Array
    df_denom: float | Array
    distribution: str
    c_names: list[str]
    _effects: Quantities

    @property
    def statistic(self) -> Array:
        """The same as ``tvalue``."""
        return self.tvalue

    def conf_int(self, alpha: float = 0.05) -> Array:
        """Return the interval of each effect."""
        return self._effects.intervals(alpha)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the tests as a table."""
        letter = "t" if self.distribution == "t" else "z"
        columns = ["coef", "std err", letter, f"P>|{letter}|", "Conf. Int. Low", "Conf. Int. Upp."]
        values = np.column_stack(
            [self.effect, self.sd, self.tvalue, self.pvalue, self.conf_int(alpha)]
        )
        return pd.DataFrame(values, self.c_names, columns)


@dataclass(frozen=True, repr=False, eq=False)
class JointTest(_Shown):
    """One test of several restrictions together.

    Attributes
    ----------
    statistic, pvalue : float
        F or χ², as ``distribution`` says, and its p-value.
    df_num, df_denom : float
        The number of independent restrictions, and the residual degrees of freedom.
    """

    statistic: float
    pvalue: float
    df_num: int
    df_denom: float
    distribution: str
    c_names: list[str]

    @property
    def fvalue(self) -> float:
        """The statistic on the scale of F."""
        return self.statistic if self.distribution == "F" else self.statistic / self.df_num

    def summary_frame(self) -> pd.DataFrame:
        """Return the test as a table."""
        row = {self.distribution: self.statistic, "df_num": self.df_num}
        row |= {"df_denom": self.df_denom} if self.distribution == "F" else {}
        return pd.DataFrame({**row, "pvalue": self.pvalue}, [", ".join(self.c_names)])


def _read(fit: Fit, hypothesis: Any) -> tuple[Restrictions, Array]:
    """Return the restrictions, and their gradients in the working coefficients."""
    cohorts = fit.find(Cohorts)
    if cohorts and _is_text(hypothesis):
        found, gradients = _read_with_averages(fit, cohorts, hypothesis)
    else:
        found = read(hypothesis, list(fit.names), fit.params)
        gradients = found.gradients @ fit.gradients
    check_testable(fit, found.gradients, found.is_linear)
    return found, gradients


def _read_with_averages(fit: Fit, cohorts: Cohorts, text: Any) -> tuple[Restrictions, Array]:
    """Return `_read` for text that may also name the rows of ``att()``."""
    labels, averages = cohorts.all_averages(fit)
    found = read(text, [*labels, *fit.names], np.append(averages.values, fit.params))
    on_averages, on_params = np.hsplit(found.gradients, [len(labels)])
    if len(used := np.flatnonzero(on_averages.any(axis=0))):
        names = [labels[i] for i in used]
        judged = fit.once(Estimability.of).judged(averages[used], names, is_linear=True)
        if lost := list(itertools.compress(names, ~np.isfinite(judged.values))):
            raise Error(f"{listing(lost)} has no finite estimate to test.")
    gradients = on_averages @ averages.gradients + on_params @ fit.gradients
    return replace(found, gradients=on_params), gradients


def t_test(fit: Fit, hypothesis: Any) -> TTest:
    """Test each restriction alone."""
    found, gradients = _read(fit, hypothesis)
    effects = fit.infer(found.effects, gradients)
    departures = replace(effects, values=found.effects - found.targets)
    return TTest(
        effects.values,
        effects.errors,
        departures.statistics,
        departures.p_values,
        effects.df,
        "t" if effects.use_t else "norm",
        found.labels,
        effects,
    )


def restrictions(fit: Fit, hypothesis: Any) -> tuple[Restrictions, Array, Array]:
    """Return the restrictions, and R and q for which they are R θ = q, at least to first order."""
    found, gradients = _read(fit, hypothesis)
    if found.is_linear:
        targets = found.targets - found.gradients @ fit.working.origin[fit.shown]
    else:
        targets = gradients @ fit.working.coef - (found.effects - found.targets)
    return found, gradients, targets


def wald_test(fit: Fit, hypothesis: Any, use_f: bool) -> JointTest:
    """Test the restrictions together."""
    found, gradients, targets = restrictions(fit, hypothesis)
    test = fit.wald(gradients, targets)
    fit.explain([test])
    use_f = use_f or test.needs_f
    statistic, name = (test.chi2 / test.rank, "F") if use_f else (test.chi2, "chi2")
    return JointTest(statistic, test.p_value(use_f), test.rank, test.df, name, found.labels)


def slopes_are_zero(fit: Fit) -> Wald:
    """Test that the one linear predictor is constant, or zero if it spans no constant."""
    rows, level = np.eye(len(fit.working.coef)), with_rows(fit).once(constant)
    if level is not None:
        # The coefficients are then a multiple of the constant's, which the surest one fixes.
        pivot = np.abs(level / np.sqrt(fit.working.bread.diagonal())).argmax()
        rows = np.delete(rows - np.outer(level / level[pivot], rows[pivot]), pivot, axis=0)
    return fit.wald(rows)


def overall_pvalue(fit: Fit) -> float:
    """Return the p-value of Wald's test that all coefficients but the constants are zero."""
    working = fit.working
    if working.is_separated:
        return np.nan
    if len(working.predictors) == 1 and not working.main.basis.layout.has_intercept:
        return slopes_are_zero(fit).p_value(fit.covariance.use_t)
    is_slope = [(basis.kept > 0) | (not basis.layout.has_intercept) for basis in working.bases]
    return fit.wald(np.eye(len(working.coef))[np.concatenate(is_slope)]).p_value(
        fit.covariance.use_t
    )


# Reading a hypothesis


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
    if _is_text(hypothesis) and not isinstance(hypothesis, str):
        hypothesis = ", ".join(hypothesis)
    known = np.where(np.isfinite(params), params, 0)
    reader = _from_text if isinstance(hypothesis, str) else _from_matrix
    found = reader(hypothesis, names, known)
    if not found.gradients.any(axis=1).all():
        raise Error("Each restriction must involve a coefficient.")
    return found


def _is_text(hypothesis: Any) -> bool:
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
                    [
                        _HypothesisParser(names, params).value(parse_expression(s).tree)
                        for s in (left, right)
                    ]
                )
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
