"""Where one operand of a formula, such as ``log(x)``, ends, and which variable it is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from regformula.formula.algebra import Operand, Sum
from regformula.formula.expressions import Name, literal, read
from regformula.formula.sections import CONDITIONS
from regformula.formula.terms import (
    Variable,
    column,
)
from regformula.formula.tokens import (
    Token,
    bracket_end,
    outermost,
    spell,
)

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
