"""R's self-starting curves, such as ``SSlogis(x, Asym, xmid, scal)``, and their starting values.

Each curve is linear in some of its parameters. The others are tried on a grid that suits the
input's range, and at each point the linear ones are found by least squares. The best point is the
start. This is the separable least squares of Golub and Pereyra (1973), on a grid.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from regformula.data.source import Chunk
from regformula.data.values import Array
from regformula.errors import ConvergenceError, FormulaError, listing
from regformula.expressions.scope import Scope
from regformula.formula.expressions import Call, Expression, Name
from regformula.formula.parser import parse_expression
from regformula.models.nonlinear.curve import compile_curve, rewritten

# The grid search uses at most this many rows, which are enough to show the data's shape.
_MOST_ROWS = 200
# A column below this would need a parameter whose variance overflows.
_SMALLEST = 1e-100


@dataclass(frozen=True)
class SelfStarting:
    """A curve that finds its own start.

    Attributes
    ----------
    arguments : str
        R's names: the inputs, and then the parameters.
    equation : str
    grid : callable
        Takes the last input, and returns the values to try for each nonlinear parameter.
    linear : str
        The parameters in which the curve is linear.
    solved_as : str, optional
        Another form of the equation, if ``equation`` is not linear in those parameters.
    finish : callable
        Turns a start for ``solved_as`` into one for ``equation``.
    """

    arguments: str
    equation: str
    grid: Callable[[Array], dict[str, Array]]
    linear: str
    solved_as: str | None = None
    finish: Callable[[dict[str, float]], dict[str, float]] = dict

    @property
    def inputs(self) -> list[str]:
        """The arguments that are data."""
        return [name for name in self.arguments.split() if name in ("Dose", "input", "x")]

    @property
    def parameters(self) -> list[str]:
        """The arguments that are estimated."""
        return self.arguments.split()[len(self.inputs) :]

    def start(self, inputs: Mapping[str, Array], y: Array) -> dict[str, float]:
        """Return starting values for the parameters, by R's names."""
        x = inputs[self.inputs[-1]]
        chosen = np.argsort(x)[:: math.ceil(len(x) / _MOST_ROWS)]
        inputs, y = {name: values[chosen] for name, values in inputs.items()}, y[chosen]
        with np.errstate(all="ignore"):
            grid = self.grid(x)
            columns = self._columns(grid, inputs)
            # Rescale, so that pinv drops no column for being small. One that underflows is NaN.
            sizes = np.abs(columns).max(axis=1)
            columns = columns / np.where(sizes > _SMALLEST, sizes, np.nan)[:, None]
        usable = np.flatnonzero(np.isfinite(columns).all(axis=(1, 2)))
        if not len(usable):
            raise ConvergenceError("The curve finds no start for these data. Give start=.")
        coefficients = np.linalg.pinv(columns[usable]) @ y
        fitted = np.einsum("gnk,gk->gn", columns[usable], coefficients)
        best = np.argmin(((y - fitted) ** 2).sum(axis=1))
        start = {name: float(values[usable[best]]) for name, values in grid.items()}
        linear = coefficients[best] / sizes[usable[best]]
        with np.errstate(all="ignore"):
            return self.finish(start | dict(zip(self.linear.split(), linear, strict=True)))

    def _columns(self, grid: dict[str, Array], inputs: Mapping[str, Array]) -> Array:
        """Return what each linear parameter multiplies, by point of the grid and by row."""
        linear, tree = self.linear.split(), parse_expression(self.solved_as or self.equation).tree
        curve, _ = compile_curve(tree, [*linear, *grid], inputs, Scope.of({}))
        points, rows = len(next(iter(grid.values()))), len(next(iter(inputs.values())))
        values = {name: np.repeat(each, rows) for name, each in grid.items()}
        values |= {name: np.tile(each, points) for name, each in inputs.items()}
        columns = [
            curve.height(Chunk(values | {k: float(k == name) for k in linear}, points * rows))
            for name in linear
        ]
        return np.stack(columns, axis=-1).reshape(points, rows, len(linear))


def _crossed(**values: Iterable[float]) -> dict[str, Array]:
    """Return every combination of some values."""
    return dict(zip(values, np.array(list(itertools.product(*values.values()))).T, strict=True))


def _widths(x: Array, count: int = 12) -> Array:
    """Return distances along x, from the finest that the data show to beyond their range."""
    finest = max(np.diff(np.unique(x)).min(initial=np.ptp(x)), np.ptp(x) / 300)
    return np.geomspace(finest / 2 or 1.0, 4 * np.ptp(x) or 1.0, count)


def _midpoints(x: Array) -> Array:
    return np.linspace(x.min() - np.ptp(x) / 4, x.max() + np.ptp(x) / 4, 13)


def _log_rates(x: Array) -> dict[str, Array]:
    return {"lrc": -np.log(_widths(x, 30))}


def _two_log_rates(faster: str, slower: str, x: Array) -> dict[str, Array]:
    """Return pairs of log rates. Swapping them gives the same curve, so order them as R does."""
    pairs = np.array(list(itertools.combinations(-np.log(_widths(x, 16)), 2)))
    return {faster: pairs[:, 0], slower: pairs[:, 1]}


def _logistic_grid(x: Array) -> dict[str, Array]:
    return _crossed(xmid=_midpoints(x), scal=[*_widths(x, 8), *-_widths(x, 8)])


def _gompertz_grid(x: Array) -> dict[str, Array]:
    """Return b2 and b3 such that b2 · b3^x = exp((xmid - x) / scal)."""
    grid = _logistic_grid(x)
    return {"b2": np.exp(grid["xmid"] / grid["scal"]), "b3": np.exp(-1 / grid["scal"])}


def _weibull_grid(x: Array) -> dict[str, Array]:
    """Return lrc and pwr such that exp(lrc) · x^pwr = (x / scale)^pwr."""
    grid = _crossed(scale=np.abs(x).max() * np.geomspace(0.03, 3, 14), pwr=np.geomspace(0.4, 10, 9))
    return {"lrc": -grid["pwr"] * np.log(grid["scale"]), "pwr": grid["pwr"]}


def _offset_start(start: dict[str, float]) -> dict[str, float]:
    """Add c0, where the curve crosses zero, to a start that has its value R0 at the origin."""
    shift = np.log(1 - start["R0"] / start["Asym"]) / np.exp(start["lrc"])
    return start | {"c0": start["origin"] + (float(shift) if np.isfinite(shift) else 0.0)}


_COMPARTMENT = "(exp(-exp(lKe) * input) - exp(-exp(lKa) * input)) / (exp(lKa) - exp(lKe))"
CURVES = {
    "SSlogis": SelfStarting(
        "input Asym xmid scal", "Asym / (1 + exp((xmid - input) / scal))", _logistic_grid, "Asym"
    ),
    "SSfpl": SelfStarting(
        "input A B xmid scal",
        "A + (B - A) / (1 + exp((xmid - input) / scal))",
        lambda x: _crossed(xmid=_midpoints(x), scal=_widths(x)),
        "A B",
    ),
    "SSmicmen": SelfStarting(
        "input Vm K",
        "Vm * input / (K + input)",
        lambda x: {"K": np.abs(x).max() * np.geomspace(1e-4, 10, 30)},
        "Vm",
    ),
    "SSasymp": SelfStarting(
        "input Asym R0 lrc", "Asym + (R0 - Asym) * exp(-exp(lrc) * input)", _log_rates, "Asym R0"
    ),
    "SSasympOff": SelfStarting(
        "input Asym lrc c0",
        "Asym * (1 - exp(-exp(lrc) * (input - c0)))",
        # Measured from zero, an input such as a year would leave nothing of the exponential.
        lambda x: _crossed(**_log_rates(x), origin=[x.min()]),
        "Asym R0",
        solved_as="Asym + (R0 - Asym) * exp(-exp(lrc) * (input - origin))",
        finish=_offset_start,
    ),
    "SSasympOrig": SelfStarting(
        "input Asym lrc", "Asym * (1 - exp(-exp(lrc) * input))", _log_rates, "Asym"
    ),
    "SSbiexp": SelfStarting(
        "input A1 lrc1 A2 lrc2",
        "A1 * exp(-exp(lrc1) * input) + A2 * exp(-exp(lrc2) * input)",
        lambda x: _two_log_rates("lrc1", "lrc2", x),
        "A1 A2",
    ),
    "SSgompertz": SelfStarting("x Asym b2 b3", "Asym * exp(-b2 * b3^x)", _gompertz_grid, "Asym"),
    "SSweibull": SelfStarting(
        "x Asym Drop lrc pwr", "Asym - Drop * exp(-exp(lrc) * x^pwr)", _weibull_grid, "Asym Drop"
    ),
    "SSfol": SelfStarting(
        "Dose input lKe lKa lCl",
        f"Dose * exp(lKe + lKa - lCl) * {_COMPARTMENT}",
        lambda x: _two_log_rates("lKa", "lKe", x),
        "reciprocal",
        solved_as=f"Dose * exp(lKe + lKa) * reciprocal * {_COMPARTMENT}",
        finish=lambda start: start | {"lCl": -float(np.log(abs(start["reciprocal"])))},
    ),
}


def as_self_starting(tree: Expression) -> tuple[SelfStarting, dict[str, Expression]] | None:
    """Return the curve that an expression calls, and its arguments by R's names."""
    match tree:
        case Call(Name(name), args, keywords) if name in CURVES:
            expected, given = CURVES[name].arguments.split(), dict(keywords)
            unnamed = [argument for argument in expected if argument not in given]
            if len(args) != len(unnamed) or len(args) + len(given) != len(expected):
                raise FormulaError(f"{name}() takes {listing(expected, quote=False)}.")
            return CURVES[name], given | dict(zip(unnamed, args, strict=True))
    return None


def written_out(tree: Expression) -> Expression:
    """Return an expression with each self-starting curve replaced by its equation."""

    def equation(piece: Expression) -> Expression | None:
        if (call := as_self_starting(piece)) is None:
            return None
        curve, arguments = call[0], {name: written_out(arg) for name, arg in call[1].items()}
        template = parse_expression(curve.equation).tree
        return rewritten(template, lambda p: arguments.get(p.text) if isinstance(p, Name) else None)

    return rewritten(tree, equation)
