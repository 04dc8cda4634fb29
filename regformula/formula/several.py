"""fixest's notation for several formulas in one, such as ``c(y1, y2) ~ x + csw0(a, b)``."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from regformula.errors import FormulaError
from regformula.formula.tokens import Token, bracket_end, outermost, split, tokenize

# Each formula keeps its own compiled rows, so their number is limited.
_MOST_FORMULAS = 500
_STEPWISE = ("sw", "sw0", "csw", "csw0")
# Spares an ordinary formula the tokenizer.
_MAY_BE_SEVERAL = re.compile(r"sw0?\s*\(|^\s*c\s*\(")


class _Choice(NamedTuple):
    """A stretch of the formula's text, and what stands there in each formula."""

    start: int
    stop: int
    texts: list[str]
    follows_bar: bool


def several(text: str) -> list[str]:
    """Return the formulas that a text stands for, in fixest's order; none if it is an ordinary one.

    ``c()`` on the left lists responses. ``sw(a, b)`` is ``a`` and then ``b``, and ``csw(a, b)`` is
    ``a`` and then ``a + b``. ``sw0`` and ``csw0`` begin with neither.
    """
    if not isinstance(text, str) or not _MAY_BE_SEVERAL.search(text):
        return []
    tokens = tokenize(text)
    outer = list(outermost(tokens))
    bar = next((position for position, token in outer if token.text == "|"), len(tokens))
    choices = [
        _choice(tokens, position, position > bar)
        for (position, token), (_, following) in itertools.pairwise(outer)
        if following.text == "(" and (token.text in _STEPWISE or (token.text, position) == ("c", 0))
    ]
    if not choices:
        return []
    if dot := next((token for _, token in outer if token.text == "."), None):
        raise dot.error(
            "In several formulas at once, '.' would hold the others' columns. List them."
        )
    if (size := math.prod(len(choice.texts) for choice in choices)) > _MOST_FORMULAS:
        raise FormulaError(f"This stands for {size:,} formulas, and the limit is {_MOST_FORMULAS}.")
    # The absorbed factors change most slowly, then the response, then the terms.
    choices.sort(key=lambda choice: not choice.follows_bar)
    formulas = []
    for texts in itertools.product(*(choice.texts for choice in choices)):
        formula = text
        for choice, chosen in sorted(zip(choices, texts, strict=True), reverse=True):
            formula = _replaced(formula, choice, chosen)
        formulas.append(formula.strip())
    return list(dict.fromkeys(formulas))


def _choice(tokens: Sequence[Token], position: int, follows_bar: bool) -> _Choice:
    call, end = tokens[position], bracket_end(tokens, position + 1)
    inner = tokens[position + 2 : end - 1]
    if not all(split(inner, ",")):
        raise call.error(f"Something is missing in {call.text}(). Write it as {call.text}(a, b).")
    commas = [token for _, token in outermost(inner) if token.text == ","]
    edges = [tokens[position + 1], *commas, tokens[end - 1]]
    texts = [call.source[a.start + 1 : b.start].strip() for a, b in itertools.pairwise(edges)]
    before = tokens[position - 1].text if position else ""
    after = tokens[end].text if end < len(tokens) else ""
    if not position and (after != "~" or call.text not in ("c", "sw")):
        raise call.error("Several responses are the whole left side, as in c(y1, y2) ~ x.")
    if call.text.startswith("csw"):
        texts = list(itertools.accumulate(texts, "{} + {}".format))
    is_summand = before in ("", "~", "|", "+") and after in ("", "~", "|", "+", "-")
    if not is_summand:
        texts = [text if text.isidentifier() else f"({text})" for text in texts]
    if call.text.endswith("0"):
        if not is_summand:
            raise call.error(f"{call.text}() must be added with '+'. Put interactions inside it.")
        texts.insert(0, "")
    return _Choice(call.start, edges[-1].start + 1, texts, follows_bar)


def _replaced(formula: str, choice: _Choice, text: str) -> str:
    """Put a text in a choice's place. If it is empty, a '+' goes too, or else 1 stands there."""
    before, after = formula[: choice.start], formula[choice.stop :]
    if text:
        return before + text + after
    if before.rstrip().endswith("+"):
        return before.rstrip()[:-1].rstrip() + after
    if after.lstrip().startswith("+"):
        return before + after.lstrip()[1:].lstrip()
    return f"{before}1{after}"
