"""The operators between terms, as data for formulaic's parser, and what each one does."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from formulaic.parser import types as formulaic
from formulaic.parser.algos import tokens_to_ast

from regformula import limits
from regformula.errors import FormulaError
from regformula.formula.expressions import Expression, Name, literal, read
from regformula.formula.terms import (
    Term,
    Variable,
    column,
    is_call,
    is_enclosed,
    power,
    term_key,
)
from regformula.formula.tokens import (
    Token,
    bracket_end,
    outermost,
    spell,
    split,
    tokenize,
)

INFIX = {"+": 100, "-": 100, "*": 200, "/": 200, "%in%": 250, ":": 300, "**": 400}


class _Operators(formulaic.OperatorResolver):
    @property
    def operators(self) -> list[formulaic.Operator]:
        infix = [
            formulaic.Operator(symbol, arity=2, precedence=precedence, associativity="left")
            for symbol, precedence in INFIX.items()
        ]
        return [*infix, formulaic.Operator("negate", arity=1, precedence=150, fixity="prefix")]


_OPERATORS = _Operators()


@dataclass
class Sum:
    """An ordered set of terms.

    Attributes
    ----------
    intercept : bool or None
        None until the formula says 0 or 1.
    single : Variable or None
        Set while the sum is a lone operand, whose power is then arithmetic.
    has_dot : bool
        Whether ``.`` is among the terms, so that the writer cannot know all of them.
    idle : Variable or None
        Something that was subtracted although it was not there, as in ``x - mean(x)``.
    """

    terms: dict[frozenset[str], Term] = field(default_factory=dict)
    intercept: bool | None = None
    single: Variable | None = None
    has_dot: bool = False
    idle: Variable | None = None

    @classmethod
    def of(cls, variable: Variable) -> Sum:
        """Return a lone operand."""
        return cls({term_key((variable,)): (variable,)}, single=variable)

    def add(self, terms: Iterable[Term]) -> Sum:
        """Append the terms that are new."""
        most = limits.WIDE if self.has_dot else limits.TERMS
        for term in terms:
            self.terms.setdefault(term_key(term), term)
            if len(self.terms) > most:
                raise _too_many(most)
        self.single = None
        return self


class Operand(formulaic.Token):
    """A leaf for formulaic's parser that carries our reading of it."""

    def __init__(self, value: Sum | float, origin: Token) -> None:
        super().__init__(origin.text, kind="name")
        self.value, self.origin = value, origin


def symbol(text: str) -> formulaic.Token:
    """Return an operator or a bracket for formulaic's parser."""
    return formulaic.Token(text, kind="context" if text in "()" else "operator")


def _too_many(most: int = limits.TERMS) -> FormulaError:
    return FormulaError(
        f"The formula expands to more than the limit of {most:,} terms. "
        "Lower the power, or list the interactions that you need."
    )


class Expansion:
    """Multiplies out one side of a formula.

    formulaic builds the tree. Its own expansion is not used: it drops ``x**2``, departs from R
    on ``%in%``, and has no bound on its work.
    """

    def __init__(self) -> None:
        self.removed: list[Term] = []
        self._products = 0
        self._by_tree: dict[Expression, Variable] = {}
        self._labels: set[str] = set()

    def of(self, tokens: Sequence[formulaic.Token]) -> Sum:
        """Return the terms of a well-formed run of operands and operators."""
        return self._expand(tokens_to_ast(tokens, _OPERATORS))

    def _expand(self, node: Any) -> Sum:
        # A long formula is a tall left spine, so walk that without recursion.
        spine = []
        while isinstance(node, formulaic.ASTNode):
            spine.append(node)
            node = next(iter(node.args))
        total = self._known(node.value)
        for step in reversed(spine):
            operator, right = step.operator.symbol, list(step.args)[-1]
            if operator == "negate":
                total = self._subtract(Sum(), total)
            elif operator == "**":
                total = self._raise(total, right.value, right.origin)
            else:
                total = self._combine(operator, total, self._expand(right))
        return total

    def _known(self, operand: Sum) -> Sum:
        """Give each expression one label, however it is spelt, and each label one expression."""
        variables = []
        for (variable,) in operand.terms.values():
            if variable.tree not in self._by_tree:
                label = variable.label
                while label in self._labels:
                    label = f"`{label}`" if isinstance(variable.tree, Name) else f"({label})"
                self._labels.add(label)
                self._by_tree[variable.tree] = replace(variable, label=label)
            variables.append(self._by_tree[variable.tree])
        if operand.single:
            return Sum.of(variables[0])
        known = Sum(intercept=operand.intercept, has_dot=operand.has_dot)
        return known.add((variable,) for variable in variables)

    def _combine(self, operator: str, left: Sum, right: Sum) -> Sum:
        if operator == "-":
            return self._subtract(left, right)
        if operator != "+":
            _check_not_arithmetic(left)
            _check_not_arithmetic(right)
        intercept = left.intercept if right.intercept is None else right.intercept
        ours, theirs = left.terms.values(), right.terms.values()
        if operator == "+":
            left.has_dot |= right.has_dot
            total = left.add(theirs)
        elif operator == "*":
            total = Sum().add([*ours, *theirs]).add(self._cross(ours, theirs))
        elif operator == "/":
            total = left.add(self._cross([_merged(ours)], theirs))
        elif operator == "%in%":
            total = Sum().add(self._cross(ours, [_merged(theirs)]))
        else:
            total = Sum().add([*theirs] if left.intercept else [])
            total.add([*ours] if right.intercept else []).add(self._cross(ours, theirs))
        total.intercept = intercept
        total.has_dot = left.has_dot or right.has_dot
        total.idle = left.idle or right.idle
        return total

    def _subtract(self, left: Sum, right: Sum) -> Sum:
        for key, term in right.terms.items():
            if left.terms.pop(key, None) is None:
                _check_harmless(term)
                if len(term) == 1 and not left.has_dot:
                    left.idle = term[0]
            self.removed.append(term)
        if right.intercept is not None:
            left.intercept = not right.intercept
        left.single = None
        return left

    def _raise(self, base: Sum, exponent: float, origin: Token) -> Sum:
        if base.single is not None:
            return self._known(Sum.of(power(base.single, exponent)))
        _check_not_arithmetic(base)
        is_shifted_variable = len(base.terms) < 2 and base.intercept is not None
        if exponent < 1 or exponent % 1 or is_shifted_variable:
            raise origin.error(
                "A power of several terms gives their interactions, and must be a whole number. "
                "For arithmetic use I(), as in I((x - 1)**2)."
            )
        factors = newest = list(base.terms.values())
        while exponent > 1 and newest:
            known = len(base.terms)
            base.add(self._cross(newest, factors))
            newest, exponent = list(base.terms.values())[known:], exponent - 1
        return base

    def _cross(self, left: Iterable[Term], right: Iterable[Term]) -> Iterable[Term]:
        for first in left:
            labels = term_key(first)
            for second in right:
                self._products += 1 + len(first) // 8
                if self._products > limits.PRODUCTS:
                    raise _too_many()
                yield first + tuple([v for v in second if v.label not in labels])


def _check_not_arithmetic(operand: Sum) -> None:
    """Refuse ``(x - mean(x))^2`` and ``(x - m):z``, which R would read as ``x`` and ``x:z``."""
    if operand.idle:
        raise FormulaError(
            f"'- {operand.idle.code}' would remove a term that is not there, and so do nothing. "
            "For arithmetic use I(), as in I((x - mean(x))**2)."
        )


def _check_harmless(absent: Term) -> None:
    """Refuse to subtract an offset or a bracketed term that is not there."""
    for variable in absent:
        if is_call(variable, "offset"):
            raise FormulaError(
                f"'- {variable.code}' would remove an offset that is not there. To subtract one, "
                "put the minus inside, as in + offset(-z)."
            )
        if is_enclosed(variable):
            raise FormulaError(f"{variable.code} cannot be removed: it is not in the formula.")


def _merged(terms: Iterable[Term]) -> Term:
    return tuple({variable.label: variable for term in terms for variable in term}.values())


# Split a formula at its bars, and each section at its ``~``.

# These mean nothing between terms, so what holds one is arithmetic, as in x + (z > 3).
CONDITIONS = frozenset(["<", "<=", ">", ">=", "==", "!=", "&"])
_MISSING = "A term is missing here. For an intercept alone, write 1."


class Section(NamedTuple):
    """The tokens between two bars, on each side of their ``~``. ``left`` may be empty."""

    left: list[Token]
    right: list[Token]


def sections(text: str) -> list[Section]:
    """Return the sections of a formula. A bar in the response, as in ``a | b ~ x``, is "or"."""
    tokens = tokenize(text)
    if not tokens:
        raise FormulaError('The formula is empty. Write one such as "y ~ x".')
    tildes = [i for i, token in outermost(tokens) if token.text == "~"]
    start = tildes[0] + 1 if tildes else 0
    right = tokens[start:]
    first, *others = split(right, "|")
    outer = [token for _, token in outermost(right)]
    bars = [token for token in outer if token.text == "|"]
    for run, beside in zip([first, *others], [*bars, tokens[-1]], strict=True):
        if not run:
            raise beside.error(_MISSING)
    if bars and any(token.text in CONDITIONS for token in outer):
        raise bars[0].error("This '|' would absorb what follows. For 'or', use I(a | b).")
    for _, token in outermost(first):
        if token.text == "~":
            raise token.error(
                "A formula has one '~' before its first '|'. For instruments, write "
                'rf.iv("y ~ x | endogenous ~ z").'
            )
    return [Section(tokens[: max(start - 1, 0)], first), *map(_section, others)]


def _section(tokens: list[Token]) -> Section:
    is_wrapped = tokens[0].text == "(" and bracket_end(tokens, 0) == len(tokens)
    if is_wrapped and len(split(tokens[1:-1], "~")) > 1:
        tokens = tokens[1:-1]
    sides = split(tokens, "~")
    if len(sides) == 1:
        return Section([], tokens)
    if len(sides) > 2 or not all(sides):
        tildes = [token for _, token in outermost(tokens) if token.text == "~"]
        raise tildes[-1].error("This part needs one '~', with terms on both sides of it.")
    return Section(*sides)


# Where one operand of a formula, such as ``log(x)``, ends, and which variable it is.

_ARITHMETIC = CONDITIONS | {"%%", "%/%", "%", "//"}
DOT = Variable(".", ".", Name("."))


def not_an_operator(token: Token) -> str:
    """Return the advice for a token that stands where an operator between terms should."""
    if token.text in _ARITHMETIC:
        return f"{token.text!r} is arithmetic. Put the expression in I(), as in I(x > 3)."
    return (
        f"Expected an operator such as '+' before {token.text!r}. "
        "If this is part of a column's name, put the name in backticks."
    )


def read_exponent(tokens: Sequence[Token], start: int) -> tuple[float, int]:
    """Return the number that follows a power's operator, and the position after it."""
    is_negative = tokens[start].text == "-" and start + 1 < len(tokens)
    end = operand_end(tokens, start + 1 if is_negative else start)
    inner = [token for token in tokens[start:end] if token.text not in ("(", ")")]
    if inner and inner[-1].kind == "number" and [t.text for t in inner[:-1]] in ([], ["-"]):
        if end < len(tokens) and tokens[end].text == "**":
            raise tokens[end].error("Put a tower of powers in I().")
        return literal(inner[-1]).value * (-1 if len(inner) == 2 else 1), end
    raise tokens[start].error("A power here must be a number. For others use I(), as in I(x**k).")


def is_arithmetic(tokens: Sequence[Token], start: int) -> bool:
    """Return whether a bracket holds one value, as ``(x > 3)`` and ``(x + z).abs()`` do."""
    end = bracket_end(tokens, start)
    if end < len(tokens) and _is_attribute(tokens[end]):
        return True
    return any(token.text in _ARITHMETIC for _, token in outermost(tokens[start + 1 : end - 1]))


def _is_attribute(token: Token) -> bool:
    return token.kind == "name" and token.text.startswith(".")


def operand_end(tokens: Sequence[Token], start: int) -> int:
    """Return the position after an operand, with its calls, subscripts and attributes."""
    while tokens[start].text == "!" and start + 1 < len(tokens):
        start += 1
    first = tokens[start]
    if first.kind == "symbol" and first.text not in ("(", "."):
        raise first.error(f"Expected a term here, but found {first.text!r}.")
    end = bracket_end(tokens, start) if first.text == "(" else start + 1
    while end < len(tokens) and first.kind != "number":
        if tokens[end].text in ("(", "["):
            end = bracket_end(tokens, end)
        elif _is_attribute(tokens[end]):
            end += 1
        elif tokens[end].text in ("%%", "%/%") and end + 1 < len(tokens):
            end += 2 if tokens[end + 1].kind != "symbol" else 1
        else:
            break
    return end


def read_operand(tokens: Sequence[Token], dot: tuple[str, ...] | None) -> Operand:
    """Return what some tokens add to a formula: a variable, the columns of ``.``, or 0 or 1."""
    first = tokens[0]
    if len(tokens) == 1 and first.text == ".":
        variables = [DOT] if dot is None else map(column, dot)
        return Operand(Sum(has_dot=True).add((variable,) for variable in variables), first)
    if len(tokens) == 1 and first.kind == "number":
        if (value := literal(first).value) not in (0, 1):
            raise first.error(
                "Only 0 and 1 are terms. Put arithmetic in I(), as in I(2 * x), "
                "and a name that starts with a digit in backticks."
            )
        return Operand(Sum(intercept=bool(value)), first)
    if len(tokens) == 1 and first.kind == "string":
        raise first.error("A name goes in backticks or in Q(), not in bare quotes.")
    variable = read_variable(tokens)
    if first.text == "(" and bracket_end(tokens, 0) == len(tokens):
        variable = replace(variable, label=variable.label[1:-1])
    elif first.text != "!" and any(t.text in _ARITHMETIC for _, t in outermost(tokens)):
        variable = replace(variable, code=f"({variable.code})")
    return Operand(Sum.of(variable), first)


def read_variable(tokens: Sequence[Token]) -> Variable:
    """Return the column that some tokens name, or the expression that they spell."""
    first = tokens[0]
    if len(tokens) == 1 and first.kind in ("name", "quoted"):
        variable = column(first.text.strip("`"))
        return Variable(
            variable.label, first.text, Name(first.text.strip("`"), first.kind != "name")
        )
    code = spell(tokens)
    return Variable(code, code, read(tokens))
