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
    return Variable(column_label(name), quote(name), Name(name, quoted=True))


def column_label(name: str) -> str:
    """Return a column's name in tables, where it must differ from the intercept's."""
    return "`Intercept`" if name == "Intercept" else name


def power(variable: Variable, exponent: float) -> Variable:
    """Return ``I(variable ** exponent)``."""
    if exponent == 1:
        return variable
    label = f"I({variable.code} ** {exponent})"
    tree = Call(Name("I"), (Operation("**", (variable.tree, Literal(exponent, str(exponent)))),))
    code = label if variable.base else f"{variable.code}**{exponent}"
    return Variable(label, code, tree, base=variable)


def is_call(variable: Variable, function: str) -> bool:
    """Return whether a variable is a call of the named function."""
    return isinstance(variable.tree, Call) and variable.tree.function == Name(function)


def has_several_subscripts(variable: Variable) -> bool:
    """Return whether a variable is like ``id[a, b]``, which has a meaning only when absorbed."""
    match variable.tree:
        case Operation("index", (_, Call(Name("[,]")))):
            return True
    return False


def is_enclosed(variable: Variable) -> bool:
    """Return whether a variable stands in for ``(x | g)`` or ``[x ~ z]`` while terms expand."""
    return isinstance(variable.tree, Literal)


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
    """A formula with its operators expanded, or one part of a formula.

    The parts have no meaning yet. A bar may introduce absorbed factors, instruments or a second
    equation, and it is the model that says which (see `Needs`).

    Attributes
    ----------
    response : Variable or None
        The left side of the whole formula.
    terms : tuple of Term
        The intercept is the empty term. They are in column order, but as written after a bar.
    offsets : tuple of Variable
        The ``offset()`` terms.
    absorbed : tuple of Term
        The factors after ``|``, once a model has read them as absorbed.
    removed : tuple of Term
        What follows a minus, kept so that a misspelt name there is noticed.
    bars : tuple of Formula
        What follows each bar: ``f`` and ``educ ~ z`` in ``y ~ x | f | educ ~ z``.
    brackets : tuple of Formula
        The terms such as ``[educ ~ z]``.
    grouped : tuple of Grouped
        The terms such as ``(1 + x | g)``.
    left : tuple of Term
        The left side of a part: ``educ`` in ``educ ~ z``.
    has_caret : bool
        Whether a part crosses variables as ``a^b``, which only groups may.
    spanned : tuple of Term
        Terms that the model allows for without columns, as a Cox model does its strata. The other
        terms are coded as they would be beside these.
    absorbed_slopes : tuple of (Term, Variable)
        Each factor after ``|`` that has a slope for every level, and on what: ``id[[t]]``.
    """

    response: Variable | None
    terms: tuple[Term, ...]
    offsets: tuple[Variable, ...] = ()
    absorbed: tuple[Term, ...] = ()
    removed: tuple[Term, ...] = ()
    bars: tuple[Formula, ...] = ()
    brackets: tuple[Formula, ...] = ()
    grouped: tuple[Grouped, ...] = ()
    left: tuple[Term, ...] = ()
    has_caret: bool = field(default=False, compare=False)
    spanned: tuple[Term, ...] = field(default=(), compare=False)
    absorbed_slopes: tuple[tuple[Term, Variable], ...] = ()

    @property
    def variables(self) -> list[Variable]:
        """The variables of the terms, each once."""
        return list(dict.fromkeys([variable for term in self.terms for variable in term]))

    @property
    def has_further_parts(self) -> bool:
        """Whether it has bars, brackets or grouped terms."""
        return bool(self.bars or self.brackets or self.grouped)

    @property
    def right(self) -> str:
        """The right side as text, up to the first bar."""
        parts = [term_code(term) for term in self.terms if term]
        parts += [offset.code for offset in self.offsets]
        parts += [f"[{bracket}]" for bracket in self.brackets]
        parts += [str(grouped) for grouped in self.grouped]
        return " + ".join(parts if () in self.terms else ["0", *parts]) or "1"

    @property
    def left_side(self) -> str:
        """The left side as text."""
        return self.response.code if self.response else " + ".join(map(term_code, self.left))

    def __str__(self) -> str:
        present = {term_key(term) for term in self.terms}
        absent = [term for term in dict.fromkeys(self.removed) if term_key(term) not in present]
        removed = "".join(f" - {term_code(term)}" for term in absent)
        parts = [f"{self.left_side} ~ {self.right}{removed}".lstrip()]
        if self.absorbed:
            parts.append(" + ".join(map(term_code, self.absorbed)))
        parts += [str(bar).removeprefix("~ ") for bar in self.bars]
        return " | ".join(parts)


@dataclass(frozen=True, slots=True)
class Grouped:
    """A term such as ``(1 + x | g)``: effects that vary from group to group.

    Attributes
    ----------
    effects : Formula
        What precedes the bar.
    group : Term
        The variables whose combinations are the groups. ``(1 | a/b)`` is two grouped terms, with
        the groups ``a`` and ``a:b``.
    correlated : bool
        False for ``(x || g)``.
    """

    effects: Formula
    group: Term
    correlated: bool = True

    def __str__(self) -> str:
        bar = "|" if self.correlated else "||"
        return f"({self.effects.right} {bar} {term_code(self.group)})"


def term_code(term: Term) -> str:
    """Return a term as it must be typed."""
    return ":".join(variable.code for variable in term)
