"""Bind a request's variables to the data: resolve, check, learn, and sort them into inputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from regformula import limits
from regformula.data.frame import Frame
from regformula.data.source import Chunk, Source
from regformula.data.values import Array, Factor, as_float, is_temporal
from regformula.design.inputs import Input, Inputs, as_column
from regformula.design.request import Request
from regformula.errors import DataError, FormulaError, count
from regformula.expressions.learning import Learner
from regformula.expressions.nodes import (
    Apply,
    Constant,
    Function,
    Node,
    blaming,
    evaluate,
)
from regformula.expressions.scope import Resolver, Scope
from regformula.expressions.transforms import POWER, PRODUCT, STACK
from regformula.formula.terms import Formula, Term, Variable, in_order

T = TypeVar("T")
# A product of powers of atoms, as sorted (atom, exponent) pairs. Keeping this structure is what
# lets powers be built on a shifted variable.
Monomial: TypeAlias = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Numeric:
    """A numeric variable: one monomial for each of its columns."""

    suffixes: Sequence[str]
    monomials: Sequence[Monomial]


@dataclass(frozen=True, eq=False)
class Binding:
    """A formula whose variables are tied to a source.

    Attributes
    ----------
    variables : dict
        By label, a `Numeric`, or the position of a factor in ``inputs.factors``.
    head : Chunk
        The rows that were looked at: all of the subset, if it is in memory.
    chosen : ndarray, optional
        In memory, the positions of the subset's rows.
    """

    formula: Formula
    variables: dict[str, Numeric | int]
    inputs: Inputs
    source: Source
    head: Chunk
    chosen: Array | None
    notes: list[str]


def multiply(*monomials: Monomial) -> Monomial:
    """Return the product of monomials."""
    if len(monomials) < 2:
        return monomials[0] if monomials else ()
    exponents: Counter[int] = Counter()
    for monomial in monomials:
        exponents.update(dict(monomial))
    return tuple(sorted(exponents.items()))


def bind(request: Request, source: Source, scope: Scope) -> Binding:
    """Bind every variable of a request. All are checked before any is evaluated."""
    formula = request.formula
    resolver = Resolver(source, scope)
    options = [request.weights, request.frequencies, *request.offsets, *request.clusters]
    in_terms = [variable for term in (*formula.terms, *formula.absorbed) for variable in term]
    bases = [variable.base for variable in in_terms if variable.base]
    nodes: dict[Variable, Node] = {}
    for variable in (formula.response, *in_terms, *bases, *formula.offsets, *options):
        if variable and variable not in nodes:
            with blaming(variable.label):
                nodes[variable] = resolver.variable(variable.tree)
    for variable in formula.removed:
        with blaming(variable.label):
            resolver.variable(variable.tree)
    columns = list(dict.fromkeys(name for node in nodes.values() for name in node.columns))
    chosen = None
    if request.subset:
        source, chosen = _subset(request.subset, resolver, columns)
    return _Binder(request, source, source.head(columns), nodes).binding(chosen)


def _subset(
    subset: Variable, resolver: Resolver, columns: list[str]
) -> tuple[Source, Array | None]:
    source = resolver.source
    with blaming(f"subset={subset.label}"):
        node = resolver.variable(subset.tree)
        head = source.head(node.columns)
        filtered = _Filtered(source, Learner(source, head).learn(node))
        chosen = filtered.positions(head)
    if isinstance(source, Frame):
        return Frame.of(source.head(columns).take(chosen)), chosen
    return filtered, None


@dataclass(frozen=True)
class _Filtered:
    """The rows of a source where a condition holds."""

    source: Source
    condition: Node
    in_memory = False

    @property
    def names(self) -> Sequence[str]:
        return self.source.names

    def __contains__(self, name: object) -> bool:
        return name in self.source

    def positions(self, chunk: Chunk) -> Array:
        value = evaluate(self.condition, chunk)
        if not isinstance(value, Factor) or value.kind != "logical":
            if not np.isnan(as_float(value)).all():
                raise DataError("it must be true or false in each row, as in subset='age > 30'")
            return np.empty(0, dtype=int)
        return np.flatnonzero(value.codes == 1)

    def head(self, columns: Sequence[str]) -> Chunk:
        head = self.source.head(self._with_condition(columns))
        positions = self.positions(head)
        return head.take(positions) if len(positions) else head

    def reduce(self, columns: Sequence[str], function: Callable[[Chunk], T]) -> T | None:
        condition = replace(self, source=None)  # type: ignore[arg-type]
        return self.source.reduce(
            self._with_condition(columns),
            lambda chunk: function(chunk.take(condition.positions(chunk))),
        )

    def _with_condition(self, columns: Sequence[str]) -> list[str]:
        return list(dict.fromkeys([*columns, *self.condition.columns]))


class _Binder:
    def __init__(
        self, request: Request, source: Source, head: Chunk, nodes: dict[Variable, Node]
    ) -> None:
        self.request, self.source, self.head, self.nodes = request, source, head, nodes
        self.learner = Learner(source, head)
        self.variables: dict[str, Numeric | int] = {}
        self.atoms: dict[Node, tuple[int, Input]] = {}
        self.factors: list[Input] = []
        self.notes: list[str] = []

    def binding(self, chosen: Array | None) -> Binding:
        request, formula = self.request, self.request.formula
        if formula.response and any(formula.response in term for term in formula.terms):
            raise FormulaError(
                f"{formula.response.label} is on both sides of the formula. Remove it on the right."
            )
        if any(variable.base for term in formula.terms for variable in term):
            formula = replace(
                formula, terms=in_order(map(self._without_factor_powers, formula.terms))
            )
        for term in formula.terms:
            for variable in term:
                if variable.label not in self.variables:
                    with blaming(variable.label):
                        self.variables[variable.label] = self._predictor(variable)
        response, trials = self._response(formula.response) if formula.response else (None, None)
        absorbed = dict.fromkeys(variable for term in formula.absorbed for variable in term)
        inputs = Inputs(
            atoms=[item for _, item in self.atoms.values()],
            factors=self.factors,
            offsets=[self._input(v) for v in (*formula.offsets, *request.offsets)],
            absorbed=[self._input(variable, is_factor=True) for variable in absorbed],
            response=response,
            weights=self._input(request.weights) if request.weights else None,
            trials=trials,
            frequencies=self._input(request.frequencies) if request.frequencies else None,
            clusters=[self._input(variable, is_factor=True) for variable in request.clusters],
            may_drop=request.missing == "drop",
        )
        return Binding(formula, self.variables, inputs, self.source, self.head, chosen, self.notes)

    def _learned(self, variable: Variable) -> tuple[Node, Any]:
        with blaming(variable.label):
            node = self.learner.learn(self.nodes[variable])
            if not node.columns:
                raise FormulaError("it is the same in every row. Use it inside an expression")
            return node, as_column(evaluate(node, self.head), self.head.size)

    def _input(self, variable: Variable, is_factor: bool = False) -> Input:
        return Input(variable.label, self._learned(variable)[0], is_factor)

    def _without_factor_powers(self, term: Term) -> Term:
        """As in R, a factor or a basis crossed with itself is itself."""
        bases = [
            v.base if v.base and getattr(self._learned(v.base)[1], "ndim", 2) > 1 else v
            for v in term
        ]
        return tuple(dict.fromkeys(bases))

    def _predictor(self, variable: Variable) -> Numeric | int:
        node, value = self._learned(variable)
        if isinstance(value, Factor):
            self.factors.append(Input(variable.label, node, is_factor=True))
            return len(self.factors) - 1
        if is_temporal(value):
            origin = " since 1970-01-01" if value.dtype.kind == "M" else ""
            self.notes.append(f"{variable.label} is in days{origin}, so its slope is per day.")
        if value.ndim == 1:
            return Numeric([""], [self._monomial(variable.label, node)])
        parts = _columns_of(node, value)
        suffixes = getattr(node, "suffixes", ()) or [f"[{i}]" for i in range(len(parts))]
        return Numeric(suffixes, [self._monomial(variable.label, part) for part in parts])

    def _monomial(self, label: str, node: Node) -> Monomial:
        if isinstance(node, Apply) and not node.keywords:
            if node.function == PRODUCT and all(arg.columns for arg in node.args):
                return multiply(*(self._monomial(label, arg) for arg in node.args))
            if node.function == POWER and isinstance(node.args[-1], Constant):
                exponent = node.args[-1].value
                if len(node.args) == 2 and exponent in range(1, limits.DEGREE + 1):
                    inner = self._monomial(label, node.args[0])
                    if all(k * exponent <= limits.DEGREE for _, k in inner):
                        return tuple((atom, k * int(exponent)) for atom, k in inner)
        if node not in self.atoms:
            self.atoms[node] = (len(self.atoms), Input(label, node))
        return ((self.atoms[node][0], 1),)

    def _response(self, variable: Variable) -> tuple[Input, Input | None]:
        node, value = self._learned(variable)
        label, parts = variable.label, []
        if isinstance(value, Factor):
            return Input(label, node, is_factor=value.kind != "logical"), None
        if value.ndim == 2:
            parts = _columns_of(node, value)
        elif self.request.counts and isinstance(node, Apply) and node.function.name == "+":
            parts = list(node.args) if all(arg.columns for arg in node.args) else []
        if not parts:
            return Input(label, node), None
        if not self.request.counts or len(parts) != 2:
            raise FormulaError(
                f"The response {label} has {count(len(parts), 'column')}. Fit one response at a "
                "time; only a binomial model takes two, as cbind(successes, failures)."
            )
        share, trials = (Apply(Function(f.__name__, f), tuple(parts)) for f in (_share, _trials))
        return Input(label, share), Input(label, trials)


def _columns_of(node: Node, value: Array) -> list[Node]:
    if isinstance(node, Apply) and node.function == STACK and len(node.args) == value.shape[1]:
        return list(node.args)
    if value.shape[1] > limits.COLUMNS:
        raise FormulaError(f"it has more than the limit of {limits.COLUMNS:,} columns")
    return [Apply(_COLUMN, (node, Constant(i))) for i in range(value.shape[1])]


def _column(matrix: Array, i: int) -> Array:
    return matrix[:, i]


_COLUMN = Function("column", _column)


def _trials(successes: Any, failures: Any) -> Array:
    successes, failures = as_float(successes), as_float(failures)
    if negative := np.count_nonzero((successes < 0) | (failures < 0)):
        raise DataError(f"the response has a negative count in {count(negative, 'row')}")
    return np.asarray(successes + failures)


def _share(successes: Any, failures: Any) -> Array:
    trials = _trials(successes, failures)
    return np.asarray(as_float(successes) / np.where(trials == 0, 1, trials))
