"""Write part of a variable as text, to name it in a table: the ``x > 0`` of ``I(z * (x > 0))``."""

from __future__ import annotations

from collections.abc import Iterable

from regformula.expressions.nodes import Apply, Column, Node
from regformula.formula.expressions import Attribute, Call, Expression, Literal, Name, Operation

_PREFIXES = {"negate": "-", "!": "!", "+": "+"}


def spell_node(node: Node) -> str:
    """Return a node as the formula wrote it."""
    if isinstance(node, Column):
        return node.name
    if isinstance(node, Apply):
        return spell(node.tree) if node.tree else spell_node(node.args[0])
    return str(node.value)


def spell(tree: Expression) -> str:
    """Return an expression as a user would type it."""
    match tree:
        case Literal(_, text) | Name(text):
            return text
        case Attribute(owner, path):
            return f"{_operand(owner)}.{path}"
        case Call(function, args, keywords):
            named = [f"{keyword}={spell(value)}" for keyword, value in keywords]
            return f"{spell(function)}({', '.join([*map(spell, args), *named])})"
        case Operation(symbol, args):
            return _operation(symbol, args)


def _operation(symbol: str, args: tuple[Expression, ...]) -> str:
    match symbol, args:
        case "list", _:
            return f"[{_listed(args)}]"
        case "dict", _:
            pairs = zip(args[::2], args[1::2], strict=True)
            return "{" + ", ".join(f"{spell(key)}: {spell(value)}" for key, value in pairs) + "}"
        case "index", (owner, index):
            return f"{_operand(owner)}[{spell(index)}]"
        case "if", _:
            return f"ifelse({_listed(args)})"
        case (("slice" | ":"), _):
            return ":".join(map(_operand, args))
        case _, (only,):
            return _PREFIXES[symbol] + _operand(only)
    return f" {symbol} ".join(map(_operand, args))


def _listed(args: Iterable[Expression]) -> str:
    return ", ".join(map(spell, args))


def _operand(tree: Expression) -> str:
    """Return an expression, in brackets if it has a binary operator."""
    is_binary = (
        isinstance(tree, Operation)
        and len(tree.args) > 1
        and tree.symbol not in ("list", "dict", "index", "if")
    )
    return f"({spell(tree)})" if is_binary else spell(tree)
