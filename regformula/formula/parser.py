"""Turn the text of a formula into a `Formula`.

The text is split at its bars into sections, and each section at its ``~``. Each side is then
grouped into operands, such as ``log(x)`` or ``(1 | g)``, and the operators between them, which
`regformula.formula.algebra` multiplies out into terms.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from regformula import limits
from regformula.errors import FormulaError
from regformula.formula.algebra import DOT, INFIX, Expansion, Piece, Power, TermSum
from regformula.formula.expressions import Literal, Name, Operation, literal, read
from regformula.formula.terms import (
    Formula,
    Grouped,
    Term,
    Variable,
    column,
    column_label,
    in_order,
    is_call,
    is_enclosed,
)
from regformula.formula.tokens import (
    CLOSERS,
    OPENERS,
    Token,
    bracket_end,
    outermost,
    spell,
    split,
    tokenize,
    too_deep,
)

# These mean nothing between terms, so what holds one is arithmetic, as in x + (z > 3).
_CONDITIONS = frozenset(["<", "<=", ">", ">=", "==", "!=", "&"])
_ARITHMETIC = _CONDITIONS | {"%%", "%/%", "%", "//"}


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
    main, *bars = _sections(text)
    expansion = Expansion()
    formula = _part(main.right, expansion, dot)
    return replace(
        formula,
        response=read_variable(main.left) if main.left else None,
        terms=in_order(formula.terms),
        bars=tuple(_further_part(bar, expansion) for bar in bars),
    )


@lru_cache(maxsize=256)
def parse_expression(text: str) -> Variable:
    """Parse one expression, such as ``1 / x`` or ``age > 30``."""
    tokens = tokenize(text)
    if not tokens:
        raise FormulaError("An empty string names no column.")
    return read_variable(tokens)


def update(old: Formula, change: str) -> str:
    """Return the text of ``change`` with each ``.`` replaced by that side of that part of ``old``.

    The parts that ``change`` does not reach stay as they are, and ``| 0`` removes one.
    """
    changes = _sections(f". ~ . {change}" if change.lstrip().startswith(("+", "-")) else change)
    olds = [old, *old.bars]
    texts = []
    for i, section in enumerate(changes):
        before = olds[i] if i < len(olds) else Formula(None, ((),))
        texts.append(_updated(before, section, is_main=i == 0))
    new = parse(" | ".join(texts))
    known = {v.tree for part in (*olds, new, *new.bars) for v in (*part.variables, *part.offsets)}

    def with_strangers(part: Formula) -> Formula:
        # What was never there stays in the text, so that the data can tell if it is misspelt.
        strangers = [(v,) for term in part.removed for v in term if v.tree not in known]
        return replace(part, removed=tuple(strangers))

    # What is taken from a "." that is still there, as among AER's instruments, must stay too.
    bars = [bar if DOT in bar.variables else with_strangers(bar) for bar in new.bars]
    bars = [bar for bar in bars if bar.right != "0"]
    return str(replace(with_strangers(new), bars=(*bars, *olds[len(changes) :])))


def _updated(old: Formula, change: _Section, is_main: bool) -> str:
    def filled(tokens: list[Token], fill: str) -> str:
        words = ["||" if token.is_double_bar else token.text for token in tokens]
        return " ".join(fill if word == "." else word for word in words)

    left = old.left_side
    if len(change.left) > 1 and old.response and isinstance(old.response.tree, Operation):
        left = f"({left})"
    # Written twice, a lone term is still a sum, so that .^2 does not square it.
    right = filled(change.right, f"({old.right} + {old.right})")
    if DOT in old.variables:
        right = filled(change.right, f"({str(old).partition('~')[2]})")
    if change.left:
        return f"{filled(change.left, left)} ~ {right}"
    if is_main or (left and any(token.text == "." for token in change.right)):
        return f"{left} ~ {right}"
    return right


@lru_cache(maxsize=256)
def parse_groups(text: str) -> tuple[Term, ...]:
    """Parse one or more ways to group rows, such as ``firm + state^year``.

    ``a^b``, ``a:b`` and ``a*b`` all mean the combinations of ``a`` and ``b``.
    """
    tokens = tokenize(text.lstrip(" ~"))
    if not tokens:
        raise FormulaError("An empty string names no column.")
    for position, token in outermost(tokens):
        if token.text == "*":
            tokens[position] = token._replace(text=":")
        elif token.text in ("-", "/"):
            raise token.error(
                "Groups are joined with '+' and crossed with '^'. Put arithmetic in I()."
            )
    return _groups(tokens)


def as_groups(part: Formula) -> tuple[Term, ...]:
    """Return the terms of a part that names groups, as what follows the bar in ``y ~ x | g``."""
    if part.offsets or part.grouped or part.brackets or part.left:
        raise FormulaError(
            f"{str(part).lstrip('~ ')} does not name groups. Give columns, as in firm + state^year."
        )
    for variable in part.variables:
        if variable == DOT or variable.base:
            raise FormulaError(
                f"{variable.code} does not name groups. Give columns, as in firm + state^year."
            )
    return tuple(term for term in part.terms if term)


def absorbing(formula: Formula, terms: Sequence[Term]) -> Formula:
    """Return a formula that absorbs some terms, which may have slopes as in fixest.

    ``id[[t]]`` is a slope on t for each id, ``id[t]`` is ``id + id[[t]]``. ``id[a, b]`` has two.
    """
    factors: list[Term] = []
    slopes: dict[tuple[Term, Variable], None] = {}
    for term in filter(None, terms):
        tokens = tokenize(term[-1].code) if term[-1].code.endswith("]") else []
        start = next((i for i, token in outermost(tokens) if token.text == "["), 0)
        if not start or bracket_end(tokens, start) < len(tokens):
            factors.append(term)
            continue
        factor, inner = (*term[:-1], read_variable(tokens[:start])), tokens[start + 1 : -1]
        if inner[0].text == "[" and bracket_end(inner, 0) == len(inner):
            inner = inner[1:-1]
        else:
            factors.append(factor)
        if not all(parts := split(inner, ",")):
            raise FormulaError(f"{term[-1].code} needs a variable for each slope, as in id[t].")
        slopes |= {(factor, read_variable(part)): None for part in parts}
    return replace(formula, absorbed=tuple(dict.fromkeys(factors)), absorbed_slopes=tuple(slopes))


def arguments(call: Variable) -> tuple[list[Variable], dict[str, Variable]]:
    """Return the positional and the keyword arguments of a call such as ``Surv(t, event=d)``."""
    positional, keywords = [], {}
    for tokens in split(tokenize(call.code)[2:-1], ","):
        if len(tokens) > 2 and tokens[1].text == "=":
            keywords[tokens[0].text] = read_variable(tokens[2:])
        elif tokens:
            positional.append(read_variable(tokens))
    return positional, keywords


def take_special(formula: Formula, function: str) -> tuple[Formula, tuple[Term, ...]]:
    """Take terms such as ``strata(a, b)`` out of a formula.

    Returns
    -------
    Formula
        What is left.
    tuple of Term
        The arguments of each call, as one crossed term.
    """
    kept, taken = [], []
    for term in formula.terms:
        if not any(is_call(variable, function) for variable in term):
            kept.append(term)
            continue
        if len(term) > 1:
            raise FormulaError(
                f"{function}() cannot be part of an interaction. Add it with '+', and use C() "
                "in the interaction."
            )
        taken.append(crossed_in(term[0], function))
    return replace(formula, terms=tuple(kept)), tuple(taken)


def crossed_in(call: Variable, function: str) -> Term:
    """Return the variables whose combinations a call such as ``cluster(state^year)`` names.

    Operators between columns mean what they do in `parse_groups`. With a number, as in
    ``strata(age %/% 10)``, they are arithmetic.
    """
    positional, keywords = arguments(call)
    if keywords or not positional:
        raise FormulaError(f"{function}() takes columns alone, as in {function}(g).")
    crossed: list[Variable] = []
    for argument in positional:
        tree = argument.tree
        joins = isinstance(tree, Operation) and tree.symbol in ("**", "*", ":", "+")
        if isinstance(tree, Operation) and any(isinstance(arg, Literal) for arg in tree.args):
            joins = False
        groupings = parse_groups(argument.code) if joins else ((argument,),)
        if len(groupings) > 1:
            raise FormulaError(
                f"{call.code} could mean several things. For the combinations of columns, write "
                f"{function}(a^b). Put arithmetic in I()."
            )
        crossed += groupings[0]
    return tuple(crossed)


class _Section(NamedTuple):
    """The tokens between two bars, on each side of their ``~``. ``left`` may be empty."""

    left: list[Token]
    right: list[Token]


def _sections(text: str) -> list[_Section]:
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
            raise beside.error("A term is missing here. For an intercept alone, write 1.")
    if bars and any(token.text in _CONDITIONS for token in outer):
        raise bars[0].error("This '|' would absorb what follows. For 'or', use I(a | b).")
    for _, token in outermost(first):
        if token.text == "~":
            raise token.error(
                "A formula has one '~' before its first '|'. For instruments, write "
                'rf.iv("y ~ x | endogenous ~ z").'
            )
    return [_Section(tokens[: max(start - 1, 0)], first), *map(_section, others)]


def _section(tokens: list[Token]) -> _Section:
    is_wrapped = tokens[0].text == "(" and bracket_end(tokens, 0) == len(tokens)
    if is_wrapped and len(split(tokens[1:-1], "~")) > 1:
        tokens = tokens[1:-1]
    sides = split(tokens, "~")
    if len(sides) == 1:
        return _Section([], tokens)
    if len(sides) > 2 or not all(sides):
        tildes = [token for _, token in outermost(tokens) if token.text == "~"]
        raise tildes[-1].error("This part needs one '~', with terms on both sides of it.")
    return _Section(*sides)


def _part(tokens: Sequence[Token], expansion: Expansion, dot: tuple[str, ...] | None) -> Formula:
    """Expand a right side, and set apart the terms that give no columns."""
    earlier = len(expansion.removed)
    total = expansion.of(_pieces(tokens, dot))
    terms: list[Term] = [] if total.intercept is False else [()]
    offsets, brackets, grouped = [], [], []
    for term in total.terms.values():
        special = [v for v in term if is_call(v, "offset") or is_enclosed(v)]
        if not special:
            terms.append(term)
        elif len(term) > 1:
            what = special[0].code if is_enclosed(special[0]) else "An offset()"
            raise FormulaError(f"{what} cannot be part of an interaction. Add it with '+'.")
        else:
            match term[0].tree:
                case Literal(Grouped() as enclosed, _):
                    grouped.append(enclosed)
                case Literal(Formula() as bracket, _):
                    brackets.append(bracket)
                case _:
                    offsets.append(term[0])
    return Formula(
        None,
        tuple(terms),
        tuple(offsets),
        removed=tuple(term for term in expansion.removed[earlier:] if not is_enclosed(term[0])),
        brackets=tuple(brackets),
        grouped=tuple(grouped),
    )


def _further_part(section: _Section, expansion: Expansion) -> Formula:
    """Expand what follows a bar, or stands in square brackets."""
    tokens = _with_carets_crossing(section.right)
    part = replace(_part(tokens, expansion, None), has_caret=tokens != section.right)
    if not section.left:
        return part
    left = _part(section.left, expansion, None)
    if left.offsets or left.grouped or left.brackets or not left.variables:
        raise section.left[0].error("The left side of this part takes plain terms.")
    return replace(part, left=tuple(term for term in left.terms if term))


def _with_carets_crossing(tokens: Sequence[Token]) -> list[Token]:
    """Turn fixest's ``firm^year`` into ``firm:year``. A power such as ``z^2`` stays one."""
    crossed = list(tokens)
    in_call = [False]
    for position, token in enumerate(tokens[:-1]):
        if token.text in OPENERS:
            in_call.append(in_call[-1] or (position > 0 and tokens[position - 1].ends_operand))
        elif token.text in CLOSERS:
            in_call.pop()
        elif token.text == "**" and not in_call[-1]:
            following = (t for t in tokens[position + 1 :] if t.text not in ("(", "-"))
            if next(following, token).kind != "number":
                crossed[position] = token._replace(text=":")
    return crossed


def _groups(tokens: list[Token]) -> tuple[Term, ...]:
    groups = as_groups(_further_part(_Section([], tokens), Expansion()))
    if not groups:
        raise tokens[0].error("This names no groups. Give a column.")
    return groups


def _enclosed(tokens: Sequence[Token]) -> TermSum:
    """Return ``(x | g)`` or ``[x ~ z]`` as an operand, so that '+' and '-' apply to it."""
    opener, inner = tokens[0], list(tokens[1:-1])
    sides = split(inner, "|" if opener.text == "(" else "~")
    if len(sides) != 2 or not all(sides):
        form = "(effects | group)" if opener.text == "(" else "[endogenous ~ instruments]"
        raise opener.error(f"A term in these brackets has the form {form}.")
    if opener.text == "[":
        bracket = _further_part(_Section(*sides), Expansion())
        return TermSum().add([(_standing_for(bracket, f"[{bracket}]"),)])
    effects = _part(sides[0], Expansion(), None)
    if effects.offsets or effects.grouped or effects.brackets or DOT in effects.variables:
        raise opener.error("The effects before this '|' must be plain terms.")
    effects = replace(effects, terms=in_order(effects.terms))
    correlated = not inner[len(sides[0])].is_double_bar
    terms = [Grouped(effects, group, correlated) for group in _groups(sides[1])]
    return TermSum().add((_standing_for(term, str(term)),) for term in terms)


def _standing_for(enclosed: Grouped | Formula, code: str) -> Variable:
    return Variable(code, code, Literal(enclosed, code))


def _opens_enclosed(tokens: Sequence[Token], start: int) -> bool:
    if tokens[start].text != "(" or _is_arithmetic(tokens, start):
        return tokens[start].text == "["
    return len(split(tokens[start + 1 : bracket_end(tokens, start) - 1], "|")) > 1


def _pieces(tokens: Sequence[Token], dot: tuple[str, ...] | None) -> list[Piece]:
    """Group tokens into operands and operators, and check that the two alternate."""
    outer = {token.text for _, token in outermost(tokens)}
    if outer & _CONDITIONS and not outer & {"+", ":", "*"}:
        return [_read_operand(tokens, dot)]
    pieces: list[Piece] = []
    position, signs, wants_operand = 0, 0, True
    while position < len(tokens):
        token, end = tokens[position], position + 1
        if not wants_operand and token.text == "**" and end < len(tokens):
            exponent, end = _read_exponent(tokens, position + 1)
            pieces.append(Power(exponent, tokens[position + 1]))
        elif not wants_operand:
            if token.text not in INFIX and token.text not in (")", "**"):
                raise token.error(_not_an_operator(token))
            pieces.append(token.text)
            signs, wants_operand = 0, token.text != ")"
        elif token.text in ("+", "-") and (not pieces or pieces[-1] in ("(", "+", "-", "negate")):
            if (signs := signs + 1) > limits.NESTING:
                raise too_deep(token)
            pieces += ["negate"] if token.text == "-" else []
        elif _opens_enclosed(tokens, position):
            end = bracket_end(tokens, position)
            pieces.append(_enclosed(tokens[position:end]))
            wants_operand = False
        elif token.text == "(" and not _is_arithmetic(tokens, position):
            pieces.append("(")
        else:
            end = _operand_end(tokens, position)
            pieces.append(_read_operand(tokens[position:end], dot))
            wants_operand = False
        position = end
    if wants_operand:
        raise tokens[-1].error(f"A term is missing after {tokens[-1].text!r}.")
    return pieces


def _not_an_operator(token: Token) -> str:
    """Return the advice for a token that stands where an operator between terms should."""
    if token.text in _ARITHMETIC:
        return f"{token.text!r} is arithmetic. Put the expression in I(), as in I(x > 3)."
    return (
        f"Expected an operator such as '+' before {token.text!r}. "
        "If this is part of a column's name, put the name in backticks."
    )


def _read_exponent(tokens: Sequence[Token], start: int) -> tuple[float, int]:
    """Return the number that follows a power's operator, and the position after it."""
    is_negative = tokens[start].text == "-" and start + 1 < len(tokens)
    end = _operand_end(tokens, start + 1 if is_negative else start)
    inner = [token for token in tokens[start:end] if token.text not in ("(", ")")]
    if inner and inner[-1].kind == "number" and [t.text for t in inner[:-1]] in ([], ["-"]):
        if end < len(tokens) and tokens[end].text == "**":
            raise tokens[end].error("Put a tower of powers in I().")
        return literal(inner[-1]).value * (-1 if len(inner) == 2 else 1), end
    raise tokens[start].error("A power here must be a number. For others use I(), as in I(x**k).")


def _is_arithmetic(tokens: Sequence[Token], start: int) -> bool:
    """Return whether a bracket holds one value, as ``(x > 3)`` and ``(x + z).abs()`` do."""
    end = bracket_end(tokens, start)
    if end < len(tokens) and _is_attribute(tokens[end]):
        return True
    return any(token.text in _ARITHMETIC for _, token in outermost(tokens[start + 1 : end - 1]))


def _is_attribute(token: Token) -> bool:
    return token.kind == "name" and token.text.startswith(".")


def _operand_end(tokens: Sequence[Token], start: int) -> int:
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


def _read_operand(tokens: Sequence[Token], dot: tuple[str, ...] | None) -> TermSum:
    """Return what some tokens add to a formula: a variable, the columns of ``.``, or 0 or 1."""
    first = tokens[0]
    if len(tokens) == 1 and first.text == ".":
        variables = [DOT] if dot is None else map(column, dot)
        return TermSum(has_dot=True).add((variable,) for variable in variables)
    if len(tokens) == 1 and first.kind == "number":
        if (value := literal(first).value) not in (0, 1):
            raise first.error(
                "Only 0 and 1 are terms. Put arithmetic in I(), as in I(2 * x), "
                "and a name that starts with a digit in backticks."
            )
        return TermSum(intercept=bool(value))
    if len(tokens) == 1 and first.kind == "string":
        raise first.error("A name goes in backticks or in Q(), not in bare quotes.")
    variable = read_variable(tokens)
    if first.text == "(" and bracket_end(tokens, 0) == len(tokens):
        variable = replace(variable, label=variable.label[1:-1])
    elif first.text != "!" and any(t.text in _ARITHMETIC for _, t in outermost(tokens)):
        variable = replace(variable, code=f"({variable.code})")
    return TermSum.of(variable)


def read_variable(tokens: Sequence[Token]) -> Variable:
    """Return the column that some tokens name, or the expression that they spell."""
    first = tokens[0]
    if len(tokens) == 1 and first.kind in ("name", "quoted"):
        name = first.text.strip("`")
        return Variable(column_label(name), first.text, Name(name, first.kind != "name"))
    code = spell(tokens)
    return Variable(code, code, read(tokens))
