"""Cut a formula into tokens, and print tokens back with patsy's spacing."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from regformula import limits
from regformula.errors import FormulaError

# Any non-ASCII character but a space may be part of a name, so that combining marks are too.
_LETTER = r"(?:[A-Za-z_]|[^\x00-\x7f\s−“”‘’∼×])"
_NAME = rf"\.?{_LETTER}(?:{_LETTER}|[0-9.])*"
_TOKEN = re.compile(
    rf"""\s*(?:
      (?P<number>(?:[0-9][0-9_]*\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?L?)
    | (?:(?:base|stats|splines|survival)::)?(?P<name>{_NAME})
    | (?P<quoted>`[^`]+`)
    | (?P<string>"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')
    | (?P<symbol>\*\*|//|%in%|%/%|%%|[<>=!]=|&&|\|\||[-+*/^%:~|&!<>=,.()\[\]{{}}])
    | (?P<other>\S))""",
    re.VERBOSE,
)
_SYNONYMS = {"^": "**", "&&": "&", "||": "|"}
_PAIRS = {"(": ")", "[": "]", "{": "}"}
OPENERS, CLOSERS = frozenset(_PAIRS), frozenset(_PAIRS.values())
_UNSPACED = OPENERS | CLOSERS | {".", "=", "!", ",", ":"}


class Token(NamedTuple):
    """One word of a formula, and where it stands in the text."""

    kind: str
    text: str
    start: int
    source: str

    def error(self, message: str) -> FormulaError:
        """Return an error that points at this token."""
        left = max(0, self.start - 60)
        line = re.sub(r"\s", " ", self.source[left : self.start + 60])
        marker = " " * (self.start - left) + "^" * min(max(len(self.text), 1), 60)
        return FormulaError(f"{message}\n    {line}\n    {marker}")

    @property
    def is_double_bar(self) -> bool:
        """Whether this was typed as ``||``, which elsewhere means the same as ``|``."""
        return self.text == "|" and self.source.startswith("||", self.start)

    @property
    def ends_operand(self) -> bool:
        """Whether an operator is what would follow this token."""
        return self.kind != "symbol" or self.text in CLOSERS


def tokenize(text: str) -> list[Token]:
    """Return the tokens of ``text``, whose brackets are then known to balance."""
    if len(text) > limits.FORMULA_LENGTH:
        raise FormulaError(
            f"The formula has {len(text):,} characters and the limit is "
            f"{limits.FORMULA_LENGTH:,}. Use '.' to stand for all other columns."
        )
    tokens: list[Token] = []
    unclosed: list[Token] = []
    for match in _TOKEN.finditer(text.rstrip()):
        kind = str(match.lastgroup)
        token = Token(kind, _SYNONYMS.get(match[kind], match[kind]), match.start(kind), text)
        if kind == "other":
            raise token.error(_unexpected(token.text))
        if token.text in OPENERS:
            unclosed.append(token)
            if len(unclosed) > limits.NESTING:
                raise too_deep(token)
        elif token.text in CLOSERS and (not unclosed or _PAIRS[unclosed.pop().text] != token.text):
            raise token.error(f"This {token.text!r} closes no bracket.")
        tokens.append(token)
    if unclosed:
        raise unclosed[-1].error(f"This {unclosed[-1].text!r} is never closed.")
    return tokens


def too_deep(token: Token) -> FormulaError:
    """Return the error for a formula that nests past the limit."""
    return token.error(
        f"The formula nests deeper than the limit of {limits.NESTING} levels. "
        "Compute the inner part as a column of the data."
    )


def _unexpected(character: str) -> str:
    if character in "\"'`":
        return "This quote is never closed."
    if character == "$":
        return "Name the column alone, without '$'. Put a name that contains '$' in backticks."
    return f"Unexpected {character!r}. If it is part of a column's name, put the name in backticks."


def outermost(tokens: Sequence[Token]) -> Iterator[tuple[int, Token]]:
    """Yield the tokens that are inside no bracket, with their positions."""
    depth = 0
    for position, token in enumerate(tokens):
        if token.text in CLOSERS:
            depth -= 1
        if depth == 0:
            yield position, token
        if token.text in OPENERS:
            depth += 1


def bracket_end(tokens: Sequence[Token], start: int) -> int:
    """Return the position just past the bracket that closes the one at ``start``."""
    depth, end = 1, start + 1
    while depth:
        if tokens[end].text in OPENERS:
            depth += 1
        elif tokens[end].text in CLOSERS:
            depth -= 1
        end += 1
    return end


def split(tokens: Sequence[Token], separator: str) -> list[list[Token]]:
    """Return the runs of tokens between the separators that are inside no bracket."""
    runs, start = [], 0
    for position, token in outermost(tokens):
        if token.text == separator:
            runs.append(list(tokens[start:position]))
            start = position + 1
    return [*runs, list(tokens[start:])]


def spell(tokens: Sequence[Token]) -> str:
    """Join tokens as patsy prints them, which is how coefficients get statsmodels' names."""
    parts: list[str] = []
    brackets: list[str] = []
    after_word = after_operand = wants_space = False
    for token in tokens:
        text = token.text
        if token.kind != "symbol":
            before, after = after_word and not text.startswith("."), False
        elif text in _UNSPACED:
            before, after = False, text == "," or (text == ":" and brackets[-1:] == ["{"])
            if text in OPENERS:
                brackets.append(text)
            elif text in CLOSERS:
                brackets.pop()
        else:
            before = after = after_operand or text not in "+-"
        parts.append(" " + text if parts and (before or wants_space) else text)
        wants_space, after_word, after_operand = after, token.kind != "symbol", token.ends_operand
    return "".join(parts)


def quote(name: str) -> str:
    """Return a column's name as it must be typed in a formula."""
    if re.fullmatch(_NAME, name):
        return name
    return f"Q({name!r})" if "`" in name or not name else f"`{name}`"
