"""Read the arithmetic inside a term, in R's or Python's spelling, into a syntax tree.

Python's own parser will not do: R's precedence differs, and its names hold dots and keywords.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from regformula import limits
from regformula.formula.tokens import Token, too_deep


@dataclass(frozen=True, slots=True)
class Literal:
    """A number or a string. ``text`` keeps 1 apart from 1.0."""

    value: Any
    text: str


@dataclass(frozen=True, slots=True)
class Name:
    """A name, dots included: only the data can tell ``Sepal.Length`` from ``x.mean``."""

    text: str
    quoted: bool = field(default=False, compare=False)


@dataclass(frozen=True, slots=True)
class Attribute:
    """A dotted path after a bracket, as in ``(x + z).abs``."""

    owner: Expression
    path: str


@dataclass(frozen=True, slots=True)
class Call:
    """A call of a function or a method."""

    function: Expression
    args: tuple[Expression, ...]
    keywords: tuple[tuple[str, Expression], ...] = ()


@dataclass(frozen=True, slots=True)
class Operation:
    """An operator, or a bracketed form such as ``list``, with its operands."""

    symbol: str
    args: tuple[Expression, ...]


Expression: TypeAlias = Literal | Name | Attribute | Call | Operation

_NOT, _COMPARE, _RANGE, _SIGN = 4, 5, 9, 10
# Spelling -> (binding power, operation). The powers are R's.
_BINARY = {
    **dict.fromkeys(["|", "or"], (2, "|")),
    **dict.fromkeys(["&", "and"], (3, "&")),
    **{symbol: (_COMPARE, symbol) for symbol in ["<", "<=", ">", ">=", "==", "!=", "in"]},
    **{symbol: (6, symbol) for symbol in ["+", "-"]},
    **{symbol: (7, symbol) for symbol in ["*", "/", "//", "%"]},
    "%%": (8, "%"),
    "%/%": (8, "//"),
    "%in%": (8, "in"),
    ":": (_RANGE, ":"),
    "**": (11, "**"),
}
_UNARY = {"-": (_SIGN, "negate"), "+": (_SIGN, "+"), "~": (_SIGN, "!"), "!": (_NOT, "!")}
_NONE = Literal(None, "None")


def read(tokens: Sequence[Token]) -> Expression:
    """Return the syntax tree of a run of tokens."""
    reader = _Reader(tokens)
    tree = reader.expression()
    if reader.next.kind != "end":
        raise reader.unexpected("an operator")
    return tree


def names(tree: Expression) -> Iterator[Name]:
    """Yield the names in a tree that could be columns."""
    match tree:
        case Name():
            yield tree
        case Attribute(owner, _):
            yield from names(owner)
        case Call(function, args, keywords):
            if not isinstance(function, Name) or "." in function.text:
                yield from names(function)
            for arg in (*args, *(value for _, value in keywords)):
                yield from names(arg)
        case Operation(_, args):
            for arg in args:
                yield from names(arg)


class _Reader:
    """A precedence-climbing parser."""

    def __init__(self, tokens: Sequence[Token]) -> None:
        last = tokens[-1]
        self.tokens = [*tokens, *[Token("end", "", last.start + len(last.text), last.source)] * 2]
        self.position = 0
        self.depth = 0

    @property
    def next(self) -> Token:
        return self.tokens[self.position]

    def take(self) -> Token:
        self.position += 1
        return self.tokens[self.position - 1]

    def accept(self, text: str) -> bool:
        found = self.next.text == text
        self.position += found
        return found

    def expect(self, text: str) -> None:
        if not self.accept(text):
            raise self.unexpected(repr(text))

    def unexpected(self, wanted: str) -> Exception:
        found = repr(self.next.text) if self.next.text else "nothing"
        return self.next.error(f"Expected {wanted} here, but found {found}.")

    def deeper(self) -> None:
        """Count a level of the tree, which later stages walk by recursion."""
        self.depth += 1
        if self.depth > 2 * limits.NESTING + 2:
            raise too_deep(self.next)

    def expression(self, floor: int = 0) -> Expression:
        outer = self.depth
        self.deeper()
        left = self.operand()
        while True:
            negated = self.next.text == "not" and self.tokens[self.position + 1].text == "in"
            spelling = "in" if negated else self.next.text
            strength, symbol = _BINARY.get(spelling, (0, ""))
            if strength <= floor:
                break
            self.position += 1 + negated
            args = [left, self.expression(_SIGN if symbol == "**" else strength)]
            # A long sum stays one level deep.
            while symbol in ("+", "-", "*", "&", "|"):
                if self.accept(spelling):
                    args.append(self.expression(strength))
                elif symbol == "+" and self.accept("-"):
                    args.append(Operation("negate", (self.expression(strength),)))
                else:
                    break
            left = Operation(symbol, tuple(args))
            if negated:
                left = Operation("!", (left,))
            if strength == _COMPARE == _BINARY.get(self.next.text, (0, ""))[0]:
                raise self.next.error("Comparisons do not chain. Write (a < x) & (x < b).")
            self.deeper()
        if floor == 0 and self.accept("if"):
            condition = self.expression(1)
            self.expect("else")
            left = Operation("if", (condition, left, self.expression()))
        self.depth = outer
        return left

    def operand(self) -> Expression:
        token, following = self.next, self.tokens[self.position + 1]
        is_not = token.text == "not" and (
            following.kind not in ("symbol", "end") or following.text == "("
        )
        if is_not or token.text in _UNARY:
            self.take()
            strength, symbol = _UNARY["!" if is_not else token.text]
            return Operation(symbol, (self.expression(strength),))
        tree = self.atom()
        while True:
            if self.accept("("):
                tree = self.call(tree)
            elif self.accept("["):
                tree = Operation("index", (tree, self.subscript()))
            elif self.next.kind == "name" and self.next.text.startswith("."):
                tree = Attribute(tree, self.take().text[1:])
            else:
                return tree
            self.deeper()

    def atom(self) -> Expression:
        token = self.next
        if token.kind in ("symbol", "end") and token.text not in ("(", "[", "{"):
            raise self.unexpected("a name, a number or '('")
        self.take()
        if token.kind == "name":
            return Name(token.text)
        if token.kind == "quoted":
            return Name(token.text[1:-1], quoted=True)
        if token.kind != "symbol":
            return literal(token)
        if token.text == "[":
            return Operation("list", self.items("]"))
        if token.text == "{":
            return Operation("dict", self.items("}"))
        items = self.items(")")
        if len(items) == 1 and self.tokens[self.position - 2].text != ",":
            return items[0]
        return Operation("list", items)

    def items(self, closer: str) -> tuple[Expression, ...]:
        items: list[Expression] = []
        while not self.accept(closer):
            if closer == "}":
                items.append(self.expression(_RANGE))
                self.expect(":")
            items.append(self.expression())
            self.separator(closer)
        return tuple(items)

    def separator(self, closer: str) -> None:
        if self.next.text != closer and not self.accept(","):
            raise self.unexpected(f"an operator, ',' or {closer!r}")

    def call(self, function: Expression) -> Expression:
        args: list[Expression] = []
        keywords: dict[str, Expression] = {}
        opener = self.tokens[self.position - 1]
        while not self.accept(")"):
            if self.next.kind == "name" and self.tokens[self.position + 1].text == "=":
                if self.next.text in keywords:
                    raise self.next.error("This argument is given twice.")
                keyword, _ = self.take(), self.take()
                keywords[keyword.text] = self.expression()
            else:
                args.append(self.expression())
            self.separator(")")
        if function != Name("Q"):
            return Call(function, tuple(args), tuple(keywords.items()))
        match args:
            case [Literal(str(name), _)] if not keywords:
                return Name(name, quoted=True)
        raise opener.error('Q() takes one name in quotes, as in Q("unit price").')

    def subscript(self) -> Expression:
        ahead = [token.text for token in self.tokens[self.position : self.position + 3]]
        if ":" not in ahead[: 2 + (ahead[0] == "-")]:
            index = self.expression()
            if self.accept(","):
                # Only absorbed slopes have several subscripts, and they are never evaluated.
                return Call(Name("[,]"), (index, *self.items("]")))
        else:
            parts = [self.slice_part()]
            while len(parts) < 3 and self.accept(":"):
                parts.append(self.slice_part())
            index = Operation("slice", tuple(parts))
        self.expect("]")
        return index

    def slice_part(self) -> Expression:
        return _NONE if self.next.text in (":", "]") else self.expression(_RANGE)


def literal(token: Token) -> Literal:
    """Return the value of a number or string token."""
    text = token.text
    try:
        if token.kind == "string":
            value = ast.literal_eval(text) if "\\" in text else text[1:-1]
            return Literal(value, repr(value))
        digits = text.rstrip("L").replace("_", "")
        return Literal(
            int(digits) if digits.isdigit() and len(digits) < 19 else float(digits), text
        )
    except (ValueError, SyntaxError):
        raise token.error(f"This is not a valid {token.kind}.") from None
