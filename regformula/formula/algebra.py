"""Multiply out the operators between terms: ``(a + b) * c`` is ``a + b + c + a:c + b:c``.

The operators are R's, with R's precedence. Unlike in R, the power of one variable is arithmetic,
and the work has a limit.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from regformula import limits
from regformula.errors import FormulaError
from regformula.formula.expressions import Expression, Name
from regformula.formula.terms import Term, Variable, is_call, is_enclosed, power, term_key
from regformula.formula.tokens import Token

# Stands for all other columns, until the data says which those are.
DOT = Variable(".", ".", Name("."))
# The operators that stand between two sums.
INFIX = frozenset(["+", "-", "*", "/", "%in%", ":"])
# An operator with a higher number binds more tightly. "negate" is the minus in "-1 + x".
_PRECEDENCE = {"(": 0, ")": 1, "+": 1, "-": 1, "negate": 2, "*": 3, "/": 3, "%in%": 4, ":": 5}


@dataclass
class TermSum:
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
    def of(cls, variable: Variable) -> TermSum:
        """Return a lone operand."""
        return cls({term_key((variable,)): (variable,)}, single=variable)

    def add(self, terms: Iterable[Term]) -> TermSum:
        """Append the terms that are new."""
        most = limits.WIDE if self.has_dot else limits.TERMS
        for term in terms:
            self.terms.setdefault(term_key(term), term)
            if len(self.terms) > most:
                raise _too_many(most)
        self.single = None
        return self


class Power(NamedTuple):
    """The ``^2`` of ``(a + b)^2``, and the token at which an error points."""

    exponent: float
    origin: Token


# What one side of a formula is made of: operands, powers, and operators and brackets as text.
Piece: TypeAlias = TermSum | Power | str


def _too_many(most: int = limits.TERMS) -> FormulaError:
    return FormulaError(
        f"The formula expands to more than the limit of {most:,} terms. "
        "Lower the power, or list the interactions that you need."
    )


class Expansion:
    """Multiplies out the sides of one formula, and notes the terms that are ``removed``."""

    def __init__(self) -> None:
        self.removed: list[Term] = []
        self._products = 0
        self._by_tree: dict[Expression, Variable] = {}
        self._labels: set[str] = set()

    def of(self, pieces: Sequence[Piece]) -> TermSum:
        """Return the terms of a well-formed run of pieces, by the shunting-yard algorithm."""
        sums: list[TermSum] = []
        waiting = ["("]
        for piece in (*pieces, ")"):
            if isinstance(piece, TermSum):
                sums.append(self._known(piece))
            elif isinstance(piece, Power):
                # Nothing binds more tightly, so a power never waits.
                sums.append(self._raise(sums.pop(), *piece))
            elif piece in ("(", "negate"):
                waiting.append(piece)
            else:
                while _PRECEDENCE[waiting[-1]] >= _PRECEDENCE[piece]:
                    operator, right = waiting.pop(), sums.pop()
                    left = TermSum() if operator == "negate" else sums.pop()
                    sums.append(self._combine(operator, left, right))
                if piece == ")":
                    waiting.pop()
                else:
                    waiting.append(piece)
        return sums.pop()

    def _known(self, operand: TermSum) -> TermSum:
        """Give each expression one label, however it is spelt, and each label one expression."""
        variables = []
        for (variable,) in operand.terms.values():
            if variable.tree not in self._by_tree:
                label = variable.label
                while label in self._labels:
                    label = f"`{label}`" if isinstance(variable.tree, Name) else f"({label})"
                self._labels.add(label)
                self._by_tree[variable.tree] = Variable(
                    label, variable.code, variable.tree, variable.base
                )
            variables.append(self._by_tree[variable.tree])
        if operand.single:
            return TermSum.of(variables[0])
        known = TermSum(intercept=operand.intercept, has_dot=operand.has_dot)
        return known.add((variable,) for variable in variables)

    def _combine(self, operator: str, left: TermSum, right: TermSum) -> TermSum:
        if operator in ("-", "negate"):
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
            total = TermSum().add([*ours, *theirs]).add(self._cross(ours, theirs))
        elif operator == "/":
            total = left.add(self._cross([_merged(ours)], theirs))
        elif operator == "%in%":
            total = TermSum().add(self._cross(ours, [_merged(theirs)]))
        else:
            total = TermSum().add([*theirs] if left.intercept else [])
            total.add([*ours] if right.intercept else []).add(self._cross(ours, theirs))
        total.intercept = intercept
        total.has_dot = left.has_dot or right.has_dot
        total.idle = left.idle or right.idle
        return total

    def _subtract(self, left: TermSum, right: TermSum) -> TermSum:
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

    def _raise(self, base: TermSum, exponent: float, origin: Token) -> TermSum:
        if base.single is not None:
            return self._known(TermSum.of(power(base.single, exponent)))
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


def _check_not_arithmetic(operand: TermSum) -> None:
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
