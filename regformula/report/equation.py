"""The fitted equation, as text and as typeset mathematics."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import NamedTuple

from regformula.core.fit import Fit
from regformula.design.smooths import smooth_variables
from regformula.errors import Error
from regformula.report.layout import layout_of, mean_label
from regformula.report.render import printable

# Inside \text, renderers differ on escapes, so special characters step out into mathematics.
_SYMBOLS = {c: "\\" + c for c in "&%#_{}$"} | {
    "\\": r"\backslash ",
    "^": r"{}^\wedge ",
    "~": r"{\sim}",
    **{c: f"{{{c}}}" for c in "<>|"},
}


class FittedEquation(str):
    """The fitted equation. It is a string, and a notebook typesets it."""

    latex: str

    def as_latex(self) -> str:
        """Return the equation for LaTeX's mathematics mode. It needs the package amsmath."""
        return self.latex

    def __repr__(self) -> str:
        return str(self)

    def _repr_latex_(self) -> str:
        return f"$${self.latex}$$"


class _Line(NamedTuple):
    """One equation: its left side, each column's coefficient, and what else is added."""

    left: str
    coefficients: list[tuple[str, float]]
    others: list[str]


def equation(fit: Fit, digits: int) -> FittedEquation:
    """Return an equation for each linear predictor, with so many significant digits."""
    fit.working.require_terms("equation()")
    if not layout_of(fit).lists_parameters:
        raise Error(f"This {fit.name} fit has no coefficients, and so no equation.")
    texts, typeset = [], []
    for line in _lines(fit):
        texts.append(
            f"{printable(line.left)} = {' '.join(_terms(line, digits, printable, ' * ', str))}"
        )
        terms = _terms(line, digits, _as_math, r"\,", _number_as_math)
        right = r" \\ &\quad ".join(" ".join(terms[i : i + 3]) for i in range(0, len(terms), 3))
        typeset.append(f"{_as_math(line.left)} &= {right}")
    result, body = FittedEquation("\n".join(texts)), r" \\ ".join(typeset)
    result.latex = rf"\begin{{aligned}} {body} \end{{aligned}}"
    return result


def _lines(fit: Fit) -> list[_Line]:
    working, sides, left = fit.working, fit.conventions.left_sides, mean_label(fit)
    if fit.link.name != "identity":
        left = f"{fit.link.name}({left if left.startswith('P(') else f'E[{left}]'})"
    others = [item.label for item in fit.schema.inputs.offsets]
    others += [variable.label for variable in smooth_variables(fit.schema.formula)]
    if fit.estimate.focus:
        others.append("controls")
    if working.main.absorbs:
        others.append("fixed effects")
    if len(working.predictors) == 1 and not sides:
        return [_Line(left, list(zip(fit.names, fit.params.tolist(), strict=True)), others)]
    pairs = [
        pair
        for pair in zip(working.predictors, working.spans, strict=True)
        if not pair[0].is_constant
    ]
    sides = sides or (left, *(predictor.name for predictor, _ in pairs[1:]))
    hidden = "Intercept" if fit.conventions.has_intercept_on_left else None
    lines = []
    for label, (predictor, span) in zip(sides, pairs, strict=True):
        values = predictor.params(working.coef[span]).tolist()
        columns = zip(predictor.basis.layout.names, values, strict=True)
        shown = [(name, value) for name, value in columns if name != hidden]
        added = others
        if predictor.part:
            added = [offset.label for offset in fit.schema.parts[predictor.part].offsets]
        lines.append(_Line(label, shown, added if predictor.has_offset else []))
    return lines


def _number_as_math(number: str) -> str:
    return re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", number).replace("inf", r"\infty")


def _as_math(name: str) -> str:
    pieces = re.split(f"([{re.escape(''.join(_SYMBOLS))}])", printable(name))
    return "".join(_SYMBOLS.get(piece) or rf"\text{{{piece}}}" for piece in pieces if piece)


def _terms(
    line: _Line, digits: int, word: Callable[[str], str], times: str, number: Callable[[str], str]
) -> list[str]:
    """Return the terms of a right side, each but the first with its sign."""
    terms = [
        f"{'-' if value < 0 else '+'} {number(f'{abs(value):.{digits}g}')}"
        + ("" if name == "Intercept" else times + word(name))
        for name, value in line.coefficients
        if not math.isnan(value)
    ]
    first, *rest = [*terms, *(f"+ {word(text)}" for text in line.others)] or ["+ 0"]
    return [first[2:] if first[0] == "+" else "-" + first[2:], *rest]
