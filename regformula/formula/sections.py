"""Split a formula at its bars, and each section at its ``~``."""

from __future__ import annotations

from typing import NamedTuple

from regformula.errors import FormulaError
from regformula.formula.tokens import Token, bracket_end, outermost, split, tokenize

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
