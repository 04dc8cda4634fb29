"""The operators between terms, as data for formulaic's parser, and what each one does."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from formulaic.parser import types as formulaic
from formulaic.parser.algos import tokens_to_ast

from regformula import limits
from regformula.errors import FormulaError
from regformula.formula.expressions import Expression, Name
from regformula.formula.terms import Term, Variable, is_call, is_enclosed, power, term_key
from regformula.formula.tokens import Token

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
        for term in terms:
            self.terms.setdefault(term_key(term), term)
            if len(self.terms) > limits.TERMS:
                raise _too_many()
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


def _too_many() -> FormulaError:
    return FormulaError(
        f"The formula expands to more than the limit of {limits.TERMS:,} terms. "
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
