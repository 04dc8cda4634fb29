"""Bind a request's variables to the data: resolve, check, learn, and sort them into inputs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from regformula import limits
from regformula.data.frame import Frame
from regformula.data.source import Chunk, Source
from regformula.data.values import Array, Factor, Value, as_float, is_temporal
from regformula.design.inputs import Crossing, Input, Inputs, as_column, columns_of
from regformula.design.layout import Layout, Monomial, multiply
from regformula.design.panel import Panel, PanelResolver
from regformula.design.request import ONLY_WEIGHTS, Request, SurveyRequest, unsupported
from regformula.design.response import Response, bind_response, response_variables
from regformula.design.rows import offset_name
from regformula.design.survey import equal_weights, survey_nodes
from regformula.errors import DataError, FormulaError
from regformula.expressions.derivatives import restores_sign
from regformula.expressions.indicators import Indicators, split_indicators
from regformula.expressions.learning import Learner
from regformula.expressions.nodes import Apply, Column, Constant, Function, Node, blaming, evaluate
from regformula.expressions.scope import Resolver, Scope
from regformula.expressions.transforms import POWER, PRODUCT
from regformula.formula.expressions import Call
from regformula.formula.terms import Formula, Term, Variable, in_order, term_label
from regformula.records import named

T = TypeVar("T")

# The functions that only tell the rows of their arguments apart.
_MAKE_FACTORS = frozenset(
    ["C", "factor", "as.factor", "ordered", "as.ordered", "relevel", "interaction", "as.character"]
)


@dataclass(frozen=True)
class Numeric:
    """A numeric variable: one monomial for each of its columns.

    In ``i(t, x, ref=0)`` the one monomial is multiplied by ``indicators`` of the factor that has
    the number ``factor``. These are fixed, whatever other terms there are.
    """

    suffixes: Sequence[str]
    monomials: Sequence[Monomial]
    factor: int | None = None
    indicators: Indicators | None = None

    def inputs(self, atoms: Sequence[Input], factors: Sequence[Input]) -> list[Input]:
        """Return those of a model's atoms and factors that the columns are built from."""
        found = [atoms[atom] for monomial in self.monomials for atom, _ in monomial]
        return found if self.factor is None else [factors[self.factor], *found]


def inputs_of(
    variables: Sequence[Variable],
    bound: Mapping[str, Numeric | int],
    atoms: Sequence[Input],
    factors: Sequence[Input],
) -> list[Input]:
    """Return those of a model's atoms and factors that some of its variables are built from."""
    found = []
    for variable in variables:
        own = bound[variable.label]
        found += [factors[own]] if isinstance(own, int) else own.inputs(atoms, factors)
    return found


@dataclass(frozen=True, eq=False)
class Binding:
    """A formula whose variables are tied to a source.

    `regformula.design.plans` keeps those that have learned nothing from the data's values, and must
    know of each way in which one can.

    Attributes
    ----------
    variables : dict
        By label, a `Numeric`, or the position of a factor in ``inputs.factors``.
    source, whole : Source
        The rows of the subset, and all rows. A file or a query has been read by now.
    head : Chunk
        The rows that were looked at: all of the subset, if it is in memory.
    chosen : ndarray, optional
        In memory, the positions of the subset's rows.
    parts : dict
        The further parts, by name.
    crossings : dict
        For each input that crosses several variables, how to read its levels.
    nodes : dict
        What each variable of the request has resolved to, before anything was learned.
    layouts : dict
        The columns that have been laid out for some levels. The fits of one plan share these.
    """

    formula: Formula
    variables: dict[str, Numeric | int]
    inputs: Inputs
    source: Source
    whole: Source
    head: Chunk
    chosen: Array | None
    notes: list[str]
    response: Response
    parts: dict[str, Formula]
    crossings: dict[Input, Crossing]
    nodes: dict[Variable, Node]
    layouts: dict[str, Layout] = field(default_factory=dict)

    def reduce(self, function: Callable[[Chunk], T]) -> T | None:
        """Merge a function over the subset's chunks. In memory, no input is computed again."""
        if self.source.in_memory:
            return function(self.head)
        return self.source.reduce(self.inputs.columns, function)


def bind(request: Request, source: Source, scope: Scope) -> Binding:
    """Bind every variable of a request. All are checked before any is evaluated."""
    formula = request.formula
    resolver = (
        PanelResolver(source, scope, *request.panel) if request.panel else Resolver(source, scope)
    )
    if formula.has_further_parts:
        is_plain = request.response in ("numbers", "counts", "trials") and not request.parts
        raise unsupported(formula, may_be_mixed=is_plain)
    formulas = [formula, *request.parts.values()]
    in_terms = [variable for part in formulas for variable in part.variables]
    groups = (*_absorbed_factors(formula), *request.clusters, *request.groups.values())
    left = response_variables(formula.response, request.response)
    is_left_labels = request.response in ("labels", "ordered")
    for_labels = [*(left if is_left_labels else ()), *itertools.chain(*groups)]
    survey = request.survey or ONLY_WEIGHTS
    for_labels += [survey.strata] if survey.strata else []
    for_values = [
        *(() if is_left_labels else left),
        *in_terms,
        *(variable for _, variable in formula.absorbed_slopes),
        *(variable.base for variable in in_terms),
        *(offset for part in formulas for offset in part.offsets),
        *(variable for part in formulas for variable in _removed_calls(part)),
        *(request.weights, request.frequencies, request.sampling_weights),
        *(*request.offsets, *request.columns.values(), survey.fpc, *survey.replicates),
    ]
    read = [variable for variable in (*left, *for_values, *for_labels) if variable]
    # What follows a minus is not read, but must not be misspelt.
    removed = [variable for part in formulas for term in part.removed for variable in term]
    nodes = resolve_each(dict.fromkeys(read + removed), resolver)
    columns = list(dict.fromkeys(name for variable in read for name in nodes[variable].columns))
    used = [nodes[variable] for variable in for_values if variable]
    if request.subset:
        with blaming(f"subset={request.subset.label}"):
            condition = resolver.variable(request.subset.tree)
        used.append(condition)
    labels = [nodes[variable] for variable in for_labels if variable]
    whole: Source
    if isinstance(resolver, PanelResolver):
        whole, panel = resolver.attach(*columns_by_use(used, labels))
    else:
        whole, panel = source.load(*columns_by_use(used, labels)), None
    source, chosen = whole, None
    if request.subset:
        source, chosen = _subset_of(request.subset.label, condition, whole, columns)
    return _Binder(request, source, source.head(columns), nodes).binding(chosen, whole, panel)


def resolve_each(variables: Iterable[Variable], resolver: Resolver) -> dict[Variable, Node]:
    """Return the node of each variable, or raise an error that names the one at fault."""
    nodes = {}
    for variable in variables:
        with blaming(variable.label):
            nodes[variable] = resolver.variable(variable.tree)
    return nodes


def _absorbed_factors(formula: Formula) -> list[Term]:
    return [*formula.absorbed, *(factor for factor, _ in formula.absorbed_slopes)]


def _removed_calls(formula: Formula) -> list[Variable]:
    return [v for term in formula.removed for v in term if isinstance(v.tree, Call)]


class _Binder:
    """Learns each variable, and numbers the distinct atoms and factors as it meets them."""

    def __init__(
        self, request: Request, source: Source, head: Chunk, nodes: dict[Variable, Node]
    ) -> None:
        self.request, self.source, self.head, self.nodes = request, source, head, nodes
        self.learner = Learner(source, head)
        self.variables: dict[str, Numeric | int] = {}
        self.atoms: dict[Node, tuple[int, Input]] = {}
        self.factors: list[Input] = []
        self.crossings: dict[Input, Crossing] = {}
        self.notes: list[str] = []
        self.of_survey: dict[Variable, Node] = {}

    def binding(self, chosen: Array | None, whole: Source, panel: Panel | None) -> Binding:
        """Bind everything. ``whole`` is the data before any subset."""
        request = self.request
        if request.survey:
            self.of_survey = survey_nodes(request.survey, self.nodes, whole)
        formula = self._bind_terms(request.formula)
        parts = {name: self._bind_terms(part) for name, part in request.parts.items()}
        response = bind_response(formula.response, request.response, self._learned, whole)
        numbers = {name: self._input(variable) for name, variable in request.columns.items()}
        numbers |= response.columns
        groups = {name: self._group(term) for name, term in request.groups.items()}
        read_for = {name: [item] for name, item in (groups | numbers).items()}
        for name, part in parts.items():
            read_for[name] = self._inputs_of(part)
            if part.offsets:
                numbers[offset_name(name)] = self._total(part.offsets)
                read_for[name].append(numbers[offset_name(name)])
        absorbed = dict.fromkeys(itertools.chain(*_absorbed_factors(formula)))
        slopes = [self._slope(variable) for _, variable in formula.absorbed_slopes]
        sampling = request.sampling_weights
        inputs = Inputs(
            atoms=[item for _, item in self.atoms.values()],
            factors=self.factors,
            offsets=[self._input(v) for v in (*formula.offsets, *request.offsets)],
            absorbed=[self._input(variable, is_factor=True) for variable in absorbed],
            response=response.values,
            weights=self._input(request.weights) if request.weights else None,
            trials=response.trials,
            frequencies=self._input(request.frequencies) if request.frequencies else None,
            clusters=[self._group(term) for term in request.clusters],
            may_drop=request.missing == "drop",
            groups=groups,
            numbers=numbers,
            on_request=self._on_request(formula, read_for, slopes) if read_for else {},
            absorbed_slopes=tuple(slopes),
            panel=panel,
            sampling_weights=self._input(sampling) if sampling else None,
        )
        if request.survey:
            inputs = self._with_survey(inputs, request.survey)
        if panel:
            self.notes.append(panel.note)
        return Binding(
            formula,
            self.variables,
            inputs,
            self.source,
            whole,
            self.head,
            chosen,
            [*whole.notes, *self.notes],
            response,
            parts,
            self.crossings,
            self.nodes,
        )

    def _with_survey(self, inputs: Inputs, survey: SurveyRequest) -> Inputs:
        weights = inputs.sampling_weights
        if any_part := survey.strata or survey.clusters or survey.fpc:
            weights = weights or equal_weights(self._input(any_part))
        return replace(
            inputs,
            sampling_weights=weights,
            survey=survey.method,
            strata=self._input(survey.strata, is_factor=True) if survey.strata else None,
            replicates=[self._input(variable) for variable in survey.replicates],
        )

    def _bind_terms(self, formula: Formula) -> Formula:
        """Bind the variables of a formula or of a part, and return it as it will be laid out."""
        response, variables = self.request.formula.response, formula.variables
        if response and response in variables:
            raise FormulaError(
                f"{response.label} is on both sides of the formula. Remove it on the right."
            )
        for variable in _removed_calls(formula):
            self._learned(variable)  # This refuses y ~ x - mean(x), which is not arithmetic.
        if any(variable.base for variable in variables):
            terms = in_order(map(self._without_factor_powers, formula.terms))
            formula = replace(formula, terms=terms)
            variables = formula.variables
        for variable in variables:
            if variable.label not in self.variables:
                with blaming(variable.label):
                    self.variables[variable.label] = self._predictor(variable)
        return formula

    def _inputs_of(self, formula: Formula) -> list[Input]:
        """Return the atoms and factors that a formula's columns are built from."""
        atoms = [item for _, item in self.atoms.values()]
        return inputs_of(formula.variables, self.variables, atoms, self.factors)

    def _on_request(
        self, formula: Formula, read_for: dict[str, list[Input]], slopes: Sequence[int]
    ) -> dict[str, list[Input]]:
        always = set(self._inputs_of(formula))
        always.update(item for atom, item in self.atoms.values() if atom in slopes)
        for name in self.request.predicts_with:
            always.update(read_for[name])
        return {
            name: [item for item in items if item not in always] for name, items in read_for.items()
        }

    def _slope(self, variable: Variable) -> int:
        """Return the atom that an absorbed slope is on."""
        node, value = self._learned(variable)
        if (isinstance(value, Factor) and value.kind != "logical") or getattr(value, "ndim", 1) > 1:
            raise FormulaError(
                f"An absorbed slope needs one column of numbers, which {variable.label} is not. "
                "Cross two factors as id^g, and give several slopes as id[t, I(t**2)]."
            )
        return self._atom(variable.label, node)

    def _group(self, term: Term) -> Input:
        """Return the factor whose levels are the combinations of a term's variables."""
        factors = [self._input(variable, is_factor=True) for variable in term]
        if len(factors) == 1:
            return factors[0]
        crossing = Crossing.of(factors, self.source, self.head)
        node = Apply(Function("cross", crossing.keys), tuple(item.node for item in factors))
        crossed = Input(term_label(term), node, is_factor=True)
        self.crossings[crossed] = crossing
        return crossed

    def _total(self, offsets: Sequence[Variable]) -> Input:
        nodes = tuple(self._learned(offset)[0] for offset in offsets)
        label = " + ".join(offset.label for offset in offsets)
        return Input(label, Apply(Function("total", _add_up), nodes))

    def _learned(self, variable: Variable) -> tuple[Node, Any]:
        with blaming(variable.label):
            node = self.of_survey.get(variable) or self.learner.learn(self.nodes[variable])
            if not node.columns:
                raise FormulaError("it is the same in every row. Use it inside an expression")
            return node, as_column(evaluate(node, self.head), self.head.size)

    def _input(self, variable: Variable, is_factor: bool = False) -> Input:
        node = self._learned(variable)[0]
        if split_indicators(node):
            raise FormulaError(f"{variable.label} must stand as a term, among the predictors.")
        return Input(variable.label, node, is_factor)

    def _without_factor_powers(self, term: Term) -> Term:
        """As in R, a factor or a basis crossed with itself is itself."""
        bases = [
            v.base if v.base and getattr(self._learned(v.base)[1], "ndim", 2) > 1 else v
            for v in term
        ]
        return tuple(dict.fromkeys(bases))

    def _predictor(self, variable: Variable) -> Numeric | int:
        node, value = self._learned(variable)
        if (call := split_indicators(node)) and call.contrast.is_explicit:
            self.factors.append(Input(variable.label, call.factor, is_factor=True))
            monomial = self._monomial(variable.label, call.multiplier) if call.multiplier else ()
            return Numeric([""], [monomial], len(self.factors) - 1, call.contrast)
        if isinstance(value, Factor):
            self.factors.append(Input(variable.label, node, is_factor=True))
            return len(self.factors) - 1
        if is_temporal(value):
            origin = " since 1970-01-01" if value.dtype.kind == "M" else ""
            self.notes.append(f"{variable.label} is in days{origin}, so its slope is per day.")
        if value.ndim == 1:
            return Numeric([""], [self._monomial(variable.label, node)])
        parts = columns_of(node, value)
        suffixes = getattr(node, "suffixes", ()) or [f"[{i}]" for i in range(len(parts))]
        return Numeric(suffixes, [self._monomial(variable.label, part) for part in parts])

    def _monomial(self, label: str, node: Node) -> Monomial:
        if isinstance(node, Apply) and not node.keywords:
            is_product = node.function == PRODUCT and all(arg.columns for arg in node.args)
            if is_product and not restores_sign(node):
                return multiply(*(self._monomial(label, arg) for arg in node.args))
            if node.function == POWER and isinstance(node.args[-1], Constant):
                exponent = node.args[-1].value
                if len(node.args) == 2 and exponent in range(1, limits.DEGREE + 1):
                    inner = self._monomial(label, node.args[0])
                    if all(k * exponent <= limits.DEGREE for _, k in inner):
                        return tuple((atom, k * int(exponent)) for atom, k in inner)
        return ((self._atom(label, node), 1),)

    def _atom(self, label: str, node: Node) -> int:
        if node not in self.atoms:
            self.atoms[node] = (len(self.atoms), Input(label, node))
        return self.atoms[node][0]


@named("transform.add-up")
def _add_up(*values: Value) -> Array:
    return np.asarray(np.sum([as_float(value) for value in values], axis=0))


def _subset_of(
    label: str, node: Node, source: Source, columns: list[str]
) -> tuple[Source, Array | None]:
    """Return the rows where a condition holds and, if they are in memory, their positions."""
    with blaming(f"subset={label}"):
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

    @property
    def formats(self) -> Mapping[str, str]:
        return self.source.formats

    @property
    def notes(self) -> Sequence[str]:
        return self.source.notes

    def __contains__(self, name: object) -> bool:
        return name in self.source

    def load(self, columns: Sequence[str], labels: Sequence[str] = ()) -> Source:
        return self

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


def columns_by_use(values: Iterable[Node], groups: Iterable[Node]) -> tuple[list[str], list[str]]:
    """Return the columns whose values some expressions need, and those they use as labels.

    In a text file the difference matters: as labels, "01" and "1" are two, and as numbers one.
    ``groups`` are the expressions that are labels themselves, such as clusters.
    """
    for_values: dict[str, None] = {}
    for_labels: dict[str, None] = {}

    def visit(node: Node, is_label: bool) -> None:
        if isinstance(node, Column):
            (for_labels if is_label else for_values)[node.name] = None
        elif isinstance(node, Apply):
            for position, child in enumerate(node.children):
                visit(child, _takes_labels(node, position))

    for node in values:
        visit(node, False)
    for node in groups:
        visit(node, True)
    return list(for_values), list(for_labels)


def _takes_labels(call: Apply, position: int) -> bool:
    """Return whether a function uses one of its arguments only as labels."""
    name = call.function.name
    if name == "i":
        # In i(year, treated), the second is a number.
        return position == 0
    if name == "astype":
        kind = call.children[-1]
        return isinstance(kind, Constant) and kind.value in ("category", "str", "string")
    return name in _MAKE_FACTORS
