"""Smooth terms: ``s()``, ``te()`` and ``ti()`` supply columns, and a penalty on their coefficients.

A smooth learns its basis from the fitted rows, which are known only once all else is compiled. So
its variables are first compiled as a further part of the formula, and then `with_smooths` puts its
columns in that part's place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from regformula import limits
from regformula.data.source import Chunk
from regformula.data.threads import in_parallel, serial_blas
from regformula.data.values import Array, as_factor
from regformula.design.binding import Numeric
from regformula.design.coder import too_wide
from regformula.design.inputs import Input, columns_of
from regformula.design.layout import Group, Layout, Monomial, multiply, width_of
from regformula.design.request import Request
from regformula.design.rows import Rows
from regformula.design.schema import Schema
from regformula.errors import DataError, FormulaError, choose
from regformula.expressions import smooth_bases as bases
from regformula.expressions.contrasts import Coding, Treatment
from regformula.expressions.learning import Learner
from regformula.expressions.nodes import Apply, Constant, Node, blaming
from regformula.expressions.operations import whole_number
from regformula.expressions.scope import Resolver
from regformula.expressions.thin_plate import null_dimension
from regformula.expressions.transforms import POWER, PRODUCT
from regformula.formula.expressions import Call, Name
from regformula.formula.parser import read_variable
from regformula.formula.terms import Formula, Variable, is_call, term_label
from regformula.formula.tokens import bracket_end, split, tokenize
from regformula.records import record

SMOOTHS = ("s", "te", "ti")
_KINDS = ("tp", "ts", "cr", "cs", "cc", "re")
# The name of the part that holds the smooths' variables while the rest is compiled.
_PART = "smooth terms"
# The default number of penalised columns in a thin-plate spline of one, two, or more variables.
_DEFAULT_CURVES = 8, 27, 100
# The default k of the cubic splines.
_DEFAULT_K = 10
# The default k of each margin of a tensor product.
_DEFAULT_MARGIN = 5
# The most columns that one smooth function may have.
_MOST_COLUMNS = 2000
# With more rows than this, the smooths' bases are learned in parallel.
_WORTH_THREADS = 20_000


@dataclass(frozen=True, eq=False)
class Penalty:
    """The penalty λ β'Sβ on the coefficients β of some columns. The estimator chooses λ.

    Parameters
    ----------
    label : str
        What it belongs to, such as ``"s(x)"``. A tensor product has several under one label.
    columns : sequence of int
        The positions of the columns in the design.
    matrix : ndarray
        S, which is symmetric and positive semi-definite.
    """

    label: str
    columns: Sequence[int]
    matrix: Array


@record("smooth", left_out=("labels", "penalties", "variables", "by"))
@dataclass(frozen=True)
class Smooth(Numeric):
    """A smooth term: one function, or one for each level of its ``by`` factor.

    Attributes
    ----------
    factors : sequence of int
        The factors that its columns are built from.
    labels : sequence of str
        The name of each function. They share the term's columns equally.
    penalties : sequence of ndarray
        The penalty matrices of one function. All the functions have the same.
    variables, by
        The functions' arguments, and the numeric ``by`` variable that multiplies them. Random
        effects have no variables.
    """

    factors: Sequence[int] = ()
    labels: Sequence[str] = ()
    penalties: Sequence[Array] = field(default=(), compare=False)
    variables: Sequence[Monomial] = ()
    by: Monomial | None = None

    def inputs(self, atoms: Sequence[Input], factors: Sequence[Input]) -> list[Input]:
        """Return those of a model's atoms and factors that the columns are built from."""
        return [*super().inputs(atoms, factors), *(factors[i] for i in self.factors)]


@dataclass(frozen=True, eq=False)
class SmoothFunction:
    """One function of a smooth term. ``level`` is its position among the term's functions."""

    label: str
    columns: range
    term: Smooth
    level: int


def smooth_functions(schema: Schema, layout: Layout) -> list[SmoothFunction]:
    """Return the smooth functions among some columns."""
    found = []
    for name, span in layout.spans.items():
        if isinstance(term := schema.variables.get(name), Smooth):
            for level, label in enumerate(term.labels):
                width = len(span) // len(term.labels)
                columns = span[level * width : (level + 1) * width]
                found.append(SmoothFunction(label, columns, term, level))
    return found


def penalties_of(schema: Schema, layout: Layout) -> list[Penalty]:
    """Return the penalties that the terms supply."""
    functions = smooth_functions(schema, layout)
    return [Penalty(f.label, f.columns, matrix) for f in functions for matrix in f.term.penalties]


def is_smooth(variable: Variable) -> bool:
    """Return whether a variable is a call of ``s()``, ``te()`` or ``ti()``."""
    function = variable.tree.function if isinstance(variable.tree, Call) else None
    return isinstance(function, Name) and function.text in SMOOTHS


def smooth_variables(formula: Formula) -> list[Variable]:
    """Return the formula's smooth terms."""
    return list(filter(is_smooth, formula.variables))


@lru_cache(maxsize=256)
def _arguments(variable: Variable) -> tuple[list[Variable], Variable | None]:
    """Return what a smooth is a function of, and its ``by`` variable."""
    tokens = tokenize(variable.code)
    pieces = list(filter(None, split(tokens[2 : bracket_end(tokens, 1) - 1], ",")))
    named = {piece[0].text: piece[2:] for piece in pieces if piece[1:] and piece[1].text == "="}
    arguments = [read_variable(piece) for piece in pieces if not piece[1:] or piece[1].text != "="]
    return arguments, read_variable(named["by"]) if "by" in named else None


def without_smooths(request: Request) -> Request:
    """Return the request whose smooths have given way to a part with their variables."""
    formula, smooths = request.formula, smooth_variables(request.formula)
    for term in formula.terms:
        if len(term) > 1 and set(term) & set(smooths):
            raise FormulaError(
                f"{term_label(term)} crosses a smooth. For a curve in each group write "
                "g + s(x, by=g), and for a surface te(x, z)."
            )
    read = [v for arguments, by in map(_arguments, smooths) for v in (*arguments, by) if v]
    removed = tuple(term for term in formula.removed if not any(map(is_smooth, term)))
    terms = tuple(term for term in formula.terms if not set(term) & set(smooths))
    part = Formula(None, tuple((variable,) for variable in dict.fromkeys(read)))
    return replace(
        request,
        formula=replace(formula, terms=terms, removed=removed),
        parts={**request.parts, _PART: part},
        predicts_with=(*request.predicts_with, _PART),
    )


def restored(request: Request, formula: Formula) -> Request:
    """Return a request of `without_smooths` with its whole formula again."""
    parts = {name: part for name, part in request.parts.items() if name != _PART}
    return replace(request, formula=formula, parts=parts, predicts_with=request.predicts_with[:-1])


def with_smooths(
    formula: Formula, schema: Schema, rows: Rows, head: Chunk, resolver: Resolver
) -> tuple[Schema, Rows]:
    """Return the schema and rows of `without_smooths`, with the smooths' columns after the rest."""
    frequencies = rows.frequencies
    if frequencies is not None and rows.positions is not None:
        frequencies = frequencies[rows.positions]
    fitted, smooths = bases.FittedRows(head, rows.positions, frequencies), smooth_variables(formula)
    learner, calls = Learner(resolver.source, head), []
    for variable in smooths:
        with blaming(variable.label):
            calls.append(_SmoothCall.of(variable, schema, resolver, learner))

    def learn(call: _SmoothCall) -> _Learned:
        with blaming(call.variable.label):
            return call.learn(fitted)

    with serial_blas():
        learned = in_parallel(learn, calls) if rows.size > _WORTH_THREADS else map(learn, calls)
        columns = _Columns(schema, rows, head)
        for call, functions in zip(calls, learned, strict=True):
            is_unique = [other.name for other in calls].count(call.name) == 1
            columns.add(call, functions, call.title if is_unique else call.variable.label)
    terms = (*schema.formula.terms, *((variable,) for variable in smooths))
    return columns.finished(replace(schema.formula, terms=terms))


@dataclass(frozen=True, eq=False)
class _Learned:
    """The node of each numeric column of a smooth function, its values, and the penalties."""

    nodes: Sequence[Node]
    values: Sequence[Array]
    penalties: Sequence[Array]


@dataclass(frozen=True, eq=False)
class _SmoothCall:
    """A call with its arguments bound. ``kinds``, ``ks`` and ``fixed`` are by margin."""

    variable: Variable
    function: str
    numbers: Sequence[Node]
    factors: Sequence[int]
    by: Node | int | None
    kinds: Sequence[str]
    ks: Sequence[Any]
    fixed: Sequence[bool]

    @classmethod
    def of(
        cls, variable: Variable, schema: Schema, resolver: Resolver, learner: Learner
    ) -> _SmoothCall:
        arguments, by = _arguments(variable)
        function = next(name for name in SMOOTHS if is_call(variable, name))
        if not arguments or len(set(arguments)) < len(arguments):
            raise FormulaError(f"give each variable once, as in {function}(x, z)")
        kinds, ks, fixed = _options(variable, function, resolver, learner)
        bound = [_bound(argument, schema) for argument in arguments]
        numbers = [item for item in bound if not isinstance(item, int)]
        factors = [item for item in bound if isinstance(item, int)]
        multiplier = None if by is None else _bound(by, schema)
        return cls(variable, function, numbers, factors, multiplier, kinds, ks, fixed)

    @property
    def title(self) -> str:
        """The smooth's name in tables, such as ``s(x, z)``."""
        return f"{self.function}({', '.join(v.label for v in _arguments(self.variable)[0])})"

    @property
    def name(self) -> tuple[str, Variable | None]:
        """The title and the ``by`` variable. Smooths that share both are labelled in full."""
        return self.title, _arguments(self.variable)[1]

    @property
    def is_random(self) -> bool:
        return self.kinds[0] == "re"

    def learn(self, rows: bases.FittedRows) -> _Learned:
        """Return the columns and penalties of one function."""
        if self.is_random:
            return self._random_effects(rows)
        if self.factors:
            raise DataError(
                'a smooth needs numbers. For a factor\'s random effects give bs="re", and for a '
                "curve at each of its levels write s(x, by=g)"
            )
        if self.function == "s":
            kind = self.kinds[0]
            if len(self.numbers) > 1 and kind not in ("tp", "ts"):
                raise FormulaError(f'bs="{kind}" takes one variable. For several use te()')
            basis = bases.learn_basis(kind, self.numbers, self._k(0, len(self.numbers)), rows)
            if self.fixed[0]:
                basis = replace(basis, penalties=[], free=basis.width)
        else:
            if (width := math.prod(self._k(i, 1) for i in range(len(self.ks)))) > _MOST_COLUMNS:
                raise FormulaError(f"it has {width:,} columns, and the limit is {_MOST_COLUMNS:,}")
            margins = [self._margin(i, rows) for i in range(len(self.numbers))]
            basis = bases.tensor_product(margins, self.fixed)
        # A function times a number that varies cannot be confused with the intercept.
        is_varying = False
        if self.by is not None and not isinstance(self.by, int):
            is_varying = bool(np.ptp(rows.among(rows.whole(self.by))))
        basis, values = basis.evaluated(rows, is_centred=self.function != "ti" and not is_varying)
        for penalty in basis.penalties:
            # Only rounding error is left on the free functions.
            penalty[basis.width - basis.free :] = penalty[:, basis.width - basis.free :] = 0
        return _Learned(columns_of(basis.node, values), list(values.T), basis.penalties)

    def _k(self, margin: int, dimensions: int) -> int:
        """Return the number of basis functions of a margin: the user's k, or the default."""
        k, free = self.ks[margin], null_dimension(dimensions)
        if k != -1:
            fewest = 4 if self.kinds[margin] == "cc" else free + 1
            return whole_number(k, "k", fewest, _MOST_COLUMNS)
        if self.function != "s":
            return _DEFAULT_MARGIN
        if self.kinds[0] in ("tp", "ts"):
            default = free + _DEFAULT_CURVES[min(dimensions, len(_DEFAULT_CURVES)) - 1]
            return whole_number(default, "k", 1, _MOST_COLUMNS)
        return _DEFAULT_K

    def _margin(self, i: int, rows: bases.FittedRows) -> bases.SmoothBasis:
        kind, variable = self.kinds[i], self.numbers[i]
        basis = bases.learn_basis(kind, [variable], self._k(i, 1), rows)
        if self.function == "ti":
            basis = basis.evaluated(rows, is_centred=True)[0]
        return bases.by_values(basis, variable, rows) if kind in ("tp", "ts") else basis

    def _random_effects(self, rows: bases.FittedRows) -> _Learned:
        if self.ks[0] != -1 or self.fixed[0]:
            raise FormulaError('bs="re" takes neither k= nor fx=')
        values = [rows.whole(node) for node in self.numbers]
        # mgcv would fit one slope on the identifier, which is never what is meant.
        if not self.factors and not any((rows.among(x) % 1).any() for x in values):
            raise DataError(
                'random effects need a factor. For numbered groups write s(C(id), bs="re")'
            )
        return _Learned(self.numbers, values, [])


def _options(
    variable: Variable, function: str, resolver: Resolver, learner: Learner
) -> tuple[list[str], list[Any], list[bool]]:
    """Return a smooth's ``bs=``, ``k=`` and ``fx=``, each with a value for every margin."""
    assert isinstance(variable.tree, Call)
    margins = 1 if function == "s" else len(_arguments(variable)[0])
    options: dict[str, Any] = {"bs": "tp" if function == "s" else "cr", "k": -1, "fx": False}
    for name, tree in variable.tree.keywords:
        choose("argument of a smooth", name, [*options, "by"])
        if name != "by":
            if not isinstance(node := learner.learn(resolver.resolve(tree)), Constant):
                raise FormulaError(f"{name}= must be a constant, but here it reads a column")
            options[name] = node.value
    for name, value in options.items():
        values = np.ravel(np.array(value, dtype=object)).tolist()
        if len(values) not in (1, margins):
            raise FormulaError(f"{name}= takes one value, or in te() and ti() one for each")
        options[name] = values * (margins // len(values))
    for kind in options["bs"]:
        choose("basis", kind, _KINDS if function == "s" else _KINDS[:-1])
    if not all(value in (True, False) for value in options["fx"]):
        raise FormulaError("fx= takes TRUE or FALSE")
    return options["bs"], options["k"], options["fx"]


def _bound(variable: Variable, schema: Schema) -> Node | int:
    """Return the node of a smooth's variable, or its number if it is a factor."""
    bound = schema.variables[variable.label]
    if isinstance(bound, int):
        return bound
    if len(bound.monomials) != 1 or bound.factor is not None:
        raise DataError(f"{variable.label} has several columns, and a single one is needed")
    atoms = [(schema.inputs.atoms[atom].node, k) for atom, k in bound.monomials[0]]
    powers = [node if k == 1 else Apply(POWER, (node, Constant(k))) for node, k in atoms]
    return powers[0] if len(powers) == 1 else Apply(PRODUCT, tuple(powers))


class _Columns:
    """A schema and its rows, to which smooths are being added."""

    def __init__(self, schema: Schema, rows: Rows, head: Chunk) -> None:
        layout, self.schema, self.rows, self.head = schema.layout, schema, rows, head
        self.atoms, self.values = list(schema.inputs.atoms), list(rows.atoms)
        self.names, self.groups = list(layout.names), list(layout.groups)
        self.spans, self.variables = dict(layout.spans), dict(schema.variables)

    def add(self, call: _SmoothCall, learned: _Learned, title: str) -> None:
        """Append a smooth's columns: all those of one function, and then those of the next."""
        label, start = call.variable.label, len(self.names)
        monomials = [
            self._atom(label, *pair) for pair in zip(learned.nodes, learned.values, strict=True)
        ]
        codings, penalties = tuple(map(self._indicators, call.factors)), learned.penalties
        if call.is_random:
            monomials = [multiply(*monomials)]
        width = len(monomials) * width_of(codings)
        arguments, by_variable = _arguments(call.variable)
        by = call.by
        labels, multiplier = [title], None
        if by_variable and isinstance(by, int):
            item = self.schema.inputs.factors[by]
            # As in mgcv, the first level of an ordered factor gets no curve of its own.
            codings += (self._indicators(by, has_first=not self._is_ordered(item)),)
            labels = [f"{title}:{by_variable.label}{end}" for end in codings[-1][1].suffixes]
        elif by_variable:
            multiplier = self._monomial(by_variable)
            monomials = [multiply(monomial, multiplier) for monomial in monomials]
            labels = [f"{title}:{by_variable.label}"]
        end = start + width * len(labels)
        if end > limits.COLUMNS:
            raise too_wide(label, end)
        if call.is_random:
            penalties = [np.eye(width)]
        self.names += [f"{name}[{i}]" for name in labels for i in range(width)]
        for i, monomial in enumerate(monomials):
            positions = list(range(start + i, end, len(monomials)))
            self.groups.append(Group(monomial, codings, positions))
        self.spans[label] = range(start, end)
        self.variables[label] = Smooth(
            [f"[{i}]" for i in range(len(monomials))],
            monomials,
            factors=[factor for factor, _ in codings],
            labels=labels,
            penalties=penalties,
            variables=() if call.is_random else list(map(self._monomial, arguments)),
            by=multiplier,
        )

    def _monomial(self, variable: Variable) -> Monomial:
        bound = self.variables[variable.label]
        assert isinstance(bound, Numeric)
        return bound.monomials[0]

    def _atom(self, label: str, node: Node, values: Array) -> Monomial:
        self.atoms.append(Input(label, node))
        self.values.append(values)
        return ((len(self.atoms) - 1, 1),)

    def _indicators(self, factor: int, has_first: bool = True) -> tuple[int, Coding]:
        levels = self.schema.levels[self.schema.inputs.factors[factor]].tolist()
        return factor, Treatment().code(levels, has_first)

    def _is_ordered(self, item: Input) -> bool:
        return as_factor(item.read(self.head)).ordered

    def finished(self, formula: Formula) -> tuple[Schema, Rows]:
        """Return the schema and the rows."""
        schema = self.schema
        *centres, of_response = schema.layout.centres
        centres += [0.0] * (len(self.atoms) - len(centres)) + [of_response]
        layout = replace(schema.layout, names=self.names, groups=self.groups, spans=self.spans)
        layouts = {k: replace(v, centres=centres) for k, v in schema.layouts.items() if k != _PART}
        on_request = {k: v for k, v in schema.inputs.on_request.items() if k != _PART}
        schema = replace(
            schema,
            formula=formula,
            variables=self.variables,
            inputs=replace(schema.inputs, atoms=self.atoms, on_request=on_request),
            layout=replace(layout, centres=centres),
            parts={name: part for name, part in schema.parts.items() if name != _PART},
            layouts=layouts,
        )
        return schema, replace(self.rows, atoms=self.values)
