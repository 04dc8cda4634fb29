"""The right side of a nonlinear formula, as a function f(θ, u) of parameters and inputs.

In ``Asym / (1 + exp((xmid - log(conc)) / scal))`` the parameters θ are Asym, xmid and scal. The
one input u is ``log(conc)``: a largest piece that reads the data and has no parameter.

To the layers above, each parameter is a constant linear predictor, and each input is a linear
predictor that has an offset and no coefficients. The curve is a `Predictor` of those, so it gets
predictions, slopes and plots as any other model does.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from regformula.core.predictor import Predictor
from regformula.data.frame import Frame
from regformula.data.source import Chunk
from regformula.data.values import Array
from regformula.errors import FormulaError
from regformula.expressions.derivatives import Differentiator, Variation, verified_slopes
from regformula.expressions.foreign import with_column_keys
from regformula.expressions.nodes import Apply, Column, Kind, Node, blaming, evaluate, spell
from regformula.expressions.scope import Resolver, Scope, column_in
from regformula.formula.expressions import Attribute, Call, Expression, Name, Operation, names
from regformula.formula.terms import Variable
from regformula.formula.tokens import quote
from regformula.records import record

# In a parameter's own unit, the step at which a central difference is most accurate.
_STEP = 2.0**-17


@record("nls.curve")
@dataclass(frozen=True, eq=False)
class Curve(Predictor):
    """The mean of a nonlinear model. Its ``eta`` has the parameters, and then the inputs.

    Attributes
    ----------
    node : Node
        The expression, in which the parameters and the inputs are columns.
    scales : tuple of float
        For each parameter, a change that moves the curve by about its own size.
    """

    node: Node
    parameters: tuple[str, ...]
    inputs: tuple[str, ...]
    scales: tuple[float, ...] = ()
    constants: Mapping[str, float] = field(default_factory=dict)

    def holding(self, constants: Mapping[str, float]) -> Curve:
        """Return the curve in which some parameters have become constants."""
        free = tuple(name for name in self.parameters if name not in constants)
        return replace(self, parameters=free, constants=constants)

    @property
    def arguments(self) -> tuple[str, ...]:
        """The names of the lines of ``eta``."""
        return (*self.parameters, *self.inputs)

    def at(self, values: Sequence[Array | float], size: int) -> Chunk:
        """Return the columns on which ``node`` is evaluated, given parameters and then inputs."""
        columns = {**dict(zip(self.arguments, values, strict=True)), **self.constants}
        if not self.node.rowwise:
            # The caller's own functions expect whole columns.
            columns = {name: np.full(size, value) for name, value in columns.items()}
        return Chunk(columns, size)

    def height(self, rows: Chunk) -> Array:
        """Return f in each row."""
        return np.broadcast_to(np.asarray(evaluate(self.node, rows), dtype=float), rows.size)

    def derivative(self, name: str, rows: Chunk) -> Array:
        """Return ∂f/∂name in each row: by the chain rule, or where that fails by differences."""
        exact, slopes = Differentiator(Column(name), rows), np.nan
        if exact.variation(self.node) is not Variation.UNKNOWN:
            slopes = exact.derivative(self.node, rows)
        if np.isfinite(slopes).all():
            return np.broadcast_to(slopes, rows.size)

        def along(values: Array) -> Array:
            return self.height(Chunk({**rows.columns, name: values}, rows.size))

        values = np.full(rows.size, rows.columns[name], dtype=float)
        approximate = verified_slopes(along, values, float(np.abs(values).mean()))
        return np.where(np.isfinite(slopes), slopes, approximate)

    def index(self, eta: Array) -> Array:
        """Return f."""
        return self.height(self.at(list(eta), eta.shape[1]))[None].copy()

    def index_gradient(self, eta: Array) -> Array:
        """Return the derivatives of f in the parameters and the inputs."""
        rows = self.at(list(eta), eta.shape[1])
        return np.array([[self.derivative(name, rows) for name in self.arguments]])

    def index_curvature(self, eta: Array, direction: Array) -> Array:
        """Return the derivative in each parameter of f's slope along a direction.

        Second derivatives commute, so the differences are taken in the parameters, where no step
        leaves the range of an input. The inputs have no coefficients, and so need none.
        """
        is_moving = direction.any(axis=1)
        curvature = np.zeros((1, *eta.shape))
        for k, unit in enumerate(self.scales):
            step = _STEP * unit * np.eye(len(eta))[:, [k]]
            change = self.index_gradient(eta + step)[0] - self.index_gradient(eta - step)[0]
            curvature[0, k] = (change * direction)[is_moving].sum(axis=0) / (2 * _STEP * unit)
        return curvature


def compile_curve(
    tree: Expression, parameters: Collection[str], columns: Container[str], scope: Scope
) -> tuple[Curve, dict[str, Variable]]:
    """Return the curve of an expression, and its inputs by name."""
    inputs: dict[str, Variable] = {}

    def as_input(piece: Expression) -> Expression | None:
        if any(name.text in parameters for name in names(piece)):
            return None
        if not any(column_in(name, columns) for name in names(piece)):
            return piece
        text = written(piece)
        inputs[text] = Variable(text, text, piece)
        return Name(text, quoted=True)

    in_inputs = rewritten(tree, as_input)
    if not inputs:
        raise FormulaError(f"{written(tree)} uses no column of the data.")
    resolver = Resolver(Frame(pd.DataFrame(columns=[*parameters, *inputs])), scope)
    with blaming(written(tree)):
        node = _ready(resolver.resolve(in_inputs))
    return Curve(node, tuple(parameters), tuple(inputs)), inputs


def _ready(node: Node) -> Node:
    """Return a node that can be evaluated, although nothing has been learned from the data."""
    if not isinstance(node, Apply):
        return node
    function = node.function
    if function.kind is Kind.LEARN:
        raise FormulaError(f"{function.name}() needs all rows, so it can take no parameter")
    keywords = {name: _ready(child) for name, child in node.keywords.items()}
    node = replace(node, args=tuple(map(_ready, node.args)), keywords=keywords)
    return with_column_keys(node) if function.kind is Kind.WHOLE else node


def rewritten(tree: Expression, rule: Callable[[Expression], Expression | None]) -> Expression:
    """Return a tree with pieces replaced, outermost first, wherever ``rule`` is not None."""
    if (other := rule(tree)) is not None:
        return other
    match tree:
        case Attribute(owner, _):
            return replace(tree, owner=rewritten(owner, rule))
        case Call(function, args, keywords):
            return Call(
                function,
                tuple(rewritten(arg, rule) for arg in args),
                tuple((keyword, rewritten(arg, rule)) for keyword, arg in keywords),
            )
        case Operation(symbol, args):
            return Operation(symbol, tuple(rewritten(arg, rule) for arg in args))
    return tree


def written(tree: Expression) -> str:
    """Return an expression as text that parses to it again."""

    def in_backticks(piece: Expression) -> Expression | None:
        return Name(quote(piece.text)) if isinstance(piece, Name) and piece.quoted else None

    return spell(rewritten(tree, in_backticks))
