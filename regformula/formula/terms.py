"""The parsed form of a formula: variables, terms and the Formula that holds them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from regformula.formula.expressions import Call, Expression, Literal, Name, Operation
from regformula.formula.tokens import quote


@dataclass(frozen=True, slots=True)
class Variable:
    """One operand of a formula, such as ``x``, ``log(x)`` or ``C(g)``.

    Attributes
    ----------
    label : str
        Its name in tables.
    code : str
        How to type it.
    tree : Expression
        How to compute it.
    base : Variable, optional
        For a bare power ``x**2``, the ``x``. If that proves to be a factor, it stands instead.
    """

    label: str
    code: str = field(compare=False)
    tree: Expression = field(hash=False)
    base: Variable | None = field(default=None, compare=False)


Term: TypeAlias = tuple[Variable, ...]


def column(name: str) -> Variable:
    """Return the variable that stands for a column, whatever characters its name has."""
    label = "`Intercept`" if name == "Intercept" else name
    return Variable(label, quote(name), Name(name, quoted=True))


def power(variable: Variable, exponent: float) -> Variable:
    """Return ``I(variable ** exponent)``."""
    if exponent == 1:
        return variable
    label = f"I({variable.code} ** {exponent})"
    tree = Call(Name("I"), (Operation("**", (variable.tree, Literal(exponent, str(exponent)))),))
    code = label if variable.base else f"{variable.code}**{exponent}"
    return Variable(label, code, tree, base=variable)


def term_label(term: Term) -> str:
    """Return a term's name in tables."""
    return ":".join([variable.label for variable in term]) or "Intercept"


def term_key(term: Term) -> frozenset[str]:
    """Return what makes two terms the same: ``a:b`` is ``b:a``."""
    return frozenset([variable.label for variable in term])


def in_order(terms: Iterable[Term]) -> tuple[Term, ...]:
    """Drop repeats and put main effects before interactions, otherwise as written."""
    distinct: dict[frozenset[str], Term] = {}
    for term in terms:
        distinct.setdefault(term_key(term), term)
    return tuple(sorted(distinct.values(), key=len))


@dataclass(frozen=True, slots=True)
class Formula:
    """A formula with its operators expanded.

    Attributes
    ----------
    response : Variable or None
        The left side.
    terms : tuple of Term
        In column order. The intercept is the empty term.
    offsets : tuple of Variable
        The arguments of ``offset()``.
    absorbed : tuple of Term
        The factors after ``|``.
    removed : tuple of Variable
        What follows a minus, kept so that a misspelt name there is noticed.
    """

    response: Variable | None
    terms: tuple[Term, ...]
    offsets: tuple[Variable, ...] = ()
    absorbed: tuple[Term, ...] = ()
    removed: tuple[Variable, ...] = ()

    @property
    def right(self) -> str:
        """The terms and offsets as text."""
        parts = [_code(term) for term in self.terms if term]
        parts += [offset.code for offset in self.offsets]
        return " + ".join(parts if () in self.terms else ["0", *parts]) or "1"

    @property
    def after_bar(self) -> str:
        """The absorbed factors as text."""
        return " + ".join(map(_code, self.absorbed))

    def __str__(self) -> str:
        left = f"{self.response.code} " if self.response else ""
        present = {variable for term in self.terms for variable in term}
        removed = "".join(f" - {v.code}" for v in dict.fromkeys(self.removed) if v not in present)
        return f"{left}~ {self.right}{removed}" + (f" | {self.after_bar}" if self.absorbed else "")


def _code(term: Term) -> str:
    return ":".join(variable.code for variable in term)
