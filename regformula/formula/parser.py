"""Split a formula into its sides, and each side into operands and operators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from formulaic.parser.types import Token as Piece

from regformula import limits
from regformula.errors import FormulaError
from regformula.formula.algebra import INFIX, Expansion, Operand, Sum, symbol
from regformula.formula.expressions import Call, Name, Operation, literal, read
from regformula.formula.terms import Formula, Term, Variable, column, in_order
from regformula.formula.tokens import CLOSERS, OPENERS, Token, outermost, spell, tokenize, too_deep

# These mean nothing between terms, so what holds one is arithmetic, as in x + (z > 3).
_CONDITIONS = frozenset(["<", "<=", ">", ">=", "==", "!=", "&"])
_ARITHMETIC = _CONDITIONS | {"%%", "%/%", "%", "//"}
DOT = Variable(".", ".", Name("."))


@lru_cache(maxsize=256)
def parse(text: str, dot: tuple[str, ...] | None = None) -> Formula:
    """Parse a formula.

    Parameters
    ----------
    text : str
        The formula. The left side and its ``~`` are optional.
    dot : tuple of str, optional
        The columns that ``.`` stands for. If None, ``.`` is kept as the variable `DOT`.
    """
    left, right, after_bar = _sides(text)
    expansion = Expansion()
    total = expansion.of(_pieces(right, dot))
    terms: list[Term] = [] if total.intercept is False else [()]
    offsets = []
    for term in total.terms.values():
        if not any(map(_is_offset, term)):
            terms.append(term)
        elif len(term) == 1:
            offsets.append(term[0])
        else:
            raise FormulaError("An offset() cannot be part of an interaction. Add it with '+'.")
    absorbed: tuple[Term, ...] = ()
    if after_bar:
        # fixest writes an interaction of absorbed factors as firm^year.
        after_bar = [t._replace(text=":") if t.text == "**" else t for t in after_bar]
        absorbed = tuple(Expansion().of(_pieces(after_bar, ())).terms.values())
    response = _variable(left) if left else None
    return Formula(response, in_order(terms), tuple(offsets), absorbed, tuple(expansion.removed))


@lru_cache(maxsize=256)
def parse_expression(text: str) -> Variable:
    """Parse one expression, such as ``1 / x`` or ``age > 30``."""
    tokens = tokenize(text)
    if not tokens:
        raise FormulaError("An empty string names no column.")
    return _variable(tokens)


def update(old: Formula, change: str) -> str:
    """Return the text of ``change`` with each ``.`` replaced by that side of ``old``."""
    sides = _sides(f". ~ . {change}" if change.lstrip().startswith(("+", "-")) else change)
    response = old.response.code if old.response else ""
    if len(sides[0]) > 1 and old.response and isinstance(old.response.tree, Operation):
        response = f"({response})"
    # Written twice, a lone term is still a sum, so that .^2 does not square it.
    right = old.right if len(old.terms) > 2 else f"{old.right} + {old.right}"
    fills = [response, f"({right})", old.after_bar or "0"]
    left, right, after_bar = (
        " ".join(fill if token.text == "." else token.text for token in side) or fill
        for side, fill in zip(sides, fills, strict=True)
    )
    new = parse(f"{left} ~ {right} | {after_bar}")
    known = {variable.tree for term in (*old.terms, *new.terms) for variable in term}
    # What was never there stays in the text, so that the data can tell if it is misspelt.
    strangers = [v for v in new.removed if v.tree not in known and v not in old.offsets]
    return str(replace(new, removed=tuple(strangers)))


def _sides(text: str) -> tuple[list[Token], list[Token], list[Token]]:
    tokens = tokenize(text)
    if not tokens:
        raise FormulaError('The formula is empty. Write one such as "y ~ x".')
    tildes = [i for i, token in outermost(tokens) if token.text == "~"]
    if len(tildes) > 1:
        raise tokens[tildes[1]].error(
            "A formula has one '~'. Instrumental variables are not supported."
        )
    start = tildes[0] + 1 if tildes else 0
    bars = [i for i, token in outermost(tokens) if token.text == "|" and i >= start]
    if len(bars) > 1:
        raise tokens[bars[1]].error("A formula has one '|'. Join absorbed factors with '+'.")
    end = bars[0] if bars else len(tokens)
    if start == end or end == len(tokens) - 1:
        raise tokens[min(end, len(tokens) - 1)].error(
            "A term is missing here. For an intercept alone, write 1."
        )
    if bars and any(token.text in _CONDITIONS for _, token in outermost(tokens[start:])):
        raise tokens[end].error("This '|' would absorb what follows. For 'or', use I(a | b).")
    return tokens[: max(start - 1, 0)], tokens[start:end], tokens[end + 1 :]


def _pieces(tokens: Sequence[Token], dot: tuple[str, ...] | None) -> list[Piece]:
    """Group tokens into operands and operators, and check that the two alternate."""
    outer = {token.text for _, token in outermost(tokens)}
    if outer & _CONDITIONS and not outer & {"+", ":", "*"}:
        return [_operand(tokens, dot)]
    pieces: list[Piece] = []
    position, signs, wants_operand = 0, 0, True
    while position < len(tokens):
        token, end = tokens[position], position + 1
        if not wants_operand:
            if token.text not in INFIX and token.text != ")":
                raise token.error(_not_an_operator(token))
            pieces.append(symbol(token.text))
            signs, wants_operand = 0, token.text != ")"
        elif pieces and pieces[-1].token == "**":
            exponent, end = _exponent(tokens, position)
            pieces.append(Operand(exponent, token))
            wants_operand = False
        elif token.text in ("+", "-") and (
            not pieces or pieces[-1].token in ("(", "+", "-", "negate")
        ):
            if (signs := signs + 1) > limits.NESTING:
                raise too_deep(token)
            pieces += [symbol("negate")] if token.text == "-" else []
        elif token.text == "(" and not _is_arithmetic(tokens, position):
            pieces.append(symbol("("))
        else:
            end = _operand_end(tokens, position)
            pieces.append(_operand(tokens[position:end], dot))
            wants_operand = False
        position = end
    if wants_operand:
        raise tokens[-1].error(f"A term is missing after {tokens[-1].text!r}.")
    return pieces


def _not_an_operator(token: Token) -> str:
    if token.text == "|":
        return (
            "Mixed models, such as (1 | g), are not supported. For fixed effects write "
            '"y ~ x | g", and for clustered errors use fit(cluster="g").'
        )
    if token.text in _ARITHMETIC:
        return f"{token.text!r} is arithmetic. Put the expression in I(), as in I(x > 3)."
    return (
        f"Expected an operator such as '+' before {token.text!r}. "
        "If this is part of a column's name, put the name in backticks."
    )


def _exponent(tokens: Sequence[Token], start: int) -> tuple[float, int]:
    end = _operand_end(tokens, start + (tokens[start].text == "-" and start + 1 < len(tokens)))
    inner = [token for token in tokens[start:end] if token.text not in ("(", ")")]
    if inner and inner[-1].kind == "number" and [t.text for t in inner[:-1]] in ([], ["-"]):
        if end < len(tokens) and tokens[end].text == "**":
            raise tokens[end].error("Put a tower of powers in I().")
        return literal(inner[-1]).value * (-1 if len(inner) == 2 else 1), end
    raise tokens[start].error("A power here must be a number. For others use I(), as in I(x**k).")


def _bracket_end(tokens: Sequence[Token], start: int) -> int:
    depth, end = 1, start + 1
    while depth:
        depth += (tokens[end].text in OPENERS) - (tokens[end].text in CLOSERS)
        end += 1
    return end


def _is_arithmetic(tokens: Sequence[Token], start: int) -> bool:
    end = _bracket_end(tokens, start)
    if end < len(tokens) and _is_attribute(tokens[end]):
        return True
    return any(token.text in _ARITHMETIC for _, token in outermost(tokens[start + 1 : end - 1]))


def _is_attribute(token: Token) -> bool:
    return token.kind == "name" and token.text.startswith(".")


def _operand_end(tokens: Sequence[Token], start: int) -> int:
    while tokens[start].text == "!" and start + 1 < len(tokens):
        start += 1
    first = tokens[start]
    if first.kind == "symbol" and first.text not in ("(", "."):
        raise first.error(f"Expected a term here, but found {first.text!r}.")
    end = _bracket_end(tokens, start) if first.text == "(" else start + 1
    while end < len(tokens) and first.kind != "number":
        if tokens[end].text in ("(", "["):
            end = _bracket_end(tokens, end)
        elif _is_attribute(tokens[end]):
            end += 1
        elif tokens[end].text in ("%%", "%/%") and end + 1 < len(tokens):
            end += 2 if tokens[end + 1].kind != "symbol" else 1
        else:
            break
    return end


def _operand(tokens: Sequence[Token], dot: tuple[str, ...] | None) -> Operand:
    first = tokens[0]
    if len(tokens) == 1 and first.text == ".":
        variables = [DOT] if dot is None else map(column, dot)
        return Operand(Sum().add((variable,) for variable in variables), first)
    if len(tokens) == 1 and first.kind == "number":
        if (value := literal(first).value) not in (0, 1):
            raise first.error(
                "Only 0 and 1 are terms. Put arithmetic in I(), as in I(2 * x), "
                "and a name that starts with a digit in backticks."
            )
        return Operand(Sum(intercept=bool(value)), first)
    if len(tokens) == 1 and first.kind == "string":
        raise first.error("A name goes in backticks or in Q(), not in bare quotes.")
    variable = _variable(tokens)
    if first.text == "(" and _bracket_end(tokens, 0) == len(tokens):
        variable = replace(variable, label=variable.label[1:-1])
    elif first.text != "!" and any(t.text in _ARITHMETIC for _, t in outermost(tokens)):
        variable = replace(variable, code=f"({variable.code})")
    return Operand(Sum.of(variable), first)


def _variable(tokens: Sequence[Token]) -> Variable:
    first = tokens[0]
    if len(tokens) == 1 and first.kind in ("name", "quoted"):
        variable = column(first.text.strip("`"))
        return Variable(
            variable.label, first.text, Name(first.text.strip("`"), first.kind != "name")
        )
    code = spell(tokens)
    return Variable(code, code, read(tokens))


def _is_offset(variable: Variable) -> bool:
    return isinstance(variable.tree, Call) and variable.tree.function == Name("offset")
