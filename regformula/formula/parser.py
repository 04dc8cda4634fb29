"""Turn the text of a formula into a `Formula`.

`sections` splits it at its bars. Here each side is grouped into operands, such as ``log(x)`` or
``(1 | g)``, and the operators between them, which `algebra` then multiplies out into terms.
`operands` reads each one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from formulaic.parser.types import Token as Piece

from regformula import limits
from regformula.errors import FormulaError
from regformula.formula.algebra import (
    CONDITIONS,
    DOT,
    INFIX,
    Expansion,
    Operand,
    Section,
    Sum,
    is_arithmetic,
    not_an_operator,
    operand_end,
    read_exponent,
    read_operand,
    read_variable,
    sections,
    symbol,
)
from regformula.formula.expressions import Literal, Operation
from regformula.formula.terms import (
    Formula,
    Grouped,
    Term,
    Variable,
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
    split,
    tokenize,
    too_deep,
)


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
    main, *bars = sections(text)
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
    changes = sections(f". ~ . {change}" if change.lstrip().startswith(("+", "-")) else change)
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


def _updated(old: Formula, change: Section, is_main: bool) -> str:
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


def _further_part(section: Section, expansion: Expansion) -> Formula:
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
    groups = as_groups(_further_part(Section([], tokens), Expansion()))
    if not groups:
        raise tokens[0].error("This names no groups. Give a column.")
    return groups


def _enclosed(tokens: Sequence[Token]) -> Operand:
    """Return ``(x | g)`` or ``[x ~ z]`` as an operand, so that '+' and '-' apply to it."""
    opener, inner = tokens[0], list(tokens[1:-1])
    sides = split(inner, "|" if opener.text == "(" else "~")
    if len(sides) != 2 or not all(sides):
        form = "(effects | group)" if opener.text == "(" else "[endogenous ~ instruments]"
        raise opener.error(f"A term in these brackets has the form {form}.")
    if opener.text == "[":
        bracket = _further_part(Section(*sides), Expansion())
        return Operand(Sum().add([(_standing_for(bracket, f"[{bracket}]"),)]), opener)
    effects = _part(sides[0], Expansion(), None)
    if effects.offsets or effects.grouped or effects.brackets or DOT in effects.variables:
        raise opener.error("The effects before this '|' must be plain terms.")
    effects = replace(effects, terms=in_order(effects.terms))
    correlated = not inner[len(sides[0])].is_double_bar
    terms = [Grouped(effects, group, correlated) for group in _groups(sides[1])]
    return Operand(Sum().add((_standing_for(term, str(term)),) for term in terms), opener)


def _standing_for(enclosed: Grouped | Formula, code: str) -> Variable:
    return Variable(code, code, Literal(enclosed, code))


def _opens_enclosed(tokens: Sequence[Token], start: int) -> bool:
    if tokens[start].text != "(" or is_arithmetic(tokens, start):
        return tokens[start].text == "["
    return len(split(tokens[start + 1 : bracket_end(tokens, start) - 1], "|")) > 1


def _pieces(tokens: Sequence[Token], dot: tuple[str, ...] | None) -> list[Piece]:
    """Group tokens into operands and operators, and check that the two alternate."""
    outer = {token.text for _, token in outermost(tokens)}
    if outer & CONDITIONS and not outer & {"+", ":", "*"}:
        return [read_operand(tokens, dot)]
    pieces: list[Piece] = []
    position, signs, wants_operand = 0, 0, True
    while position < len(tokens):
        token, end = tokens[position], position + 1
        if not wants_operand:
            if token.text not in INFIX and token.text != ")":
                raise token.error(not_an_operator(token))
            pieces.append(symbol(token.text))
            signs, wants_operand = 0, token.text != ")"
        elif pieces and pieces[-1].token == "**":
            exponent, end = read_exponent(tokens, position)
            pieces.append(Operand(exponent, token))
            wants_operand = False
        elif token.text in ("+", "-") and (
            not pieces or pieces[-1].token in ("(", "+", "-", "negate")
        ):
            if (signs := signs + 1) > limits.NESTING:
                raise too_deep(token)
            pieces += [symbol("negate")] if token.text == "-" else []
        elif _opens_enclosed(tokens, position):
            end = bracket_end(tokens, position)
            pieces.append(_enclosed(tokens[position:end]))
            wants_operand = False
        elif token.text == "(" and not is_arithmetic(tokens, position):
            pieces.append(symbol("("))
        else:
            end = operand_end(tokens, position)
            pieces.append(read_operand(tokens[position:end], dot))
            wants_operand = False
        position = end
    if wants_operand:
        raise tokens[-1].error(f"A term is missing after {tokens[-1].text!r}.")
    return pieces
