"""The fitted equation, as text and as typeset mathematics."""

from __future__ import annotations

import math
import re
from collections.abc import Callable

from regformula.core.capabilities import Focus
from regformula.core.fit import Fit
from regformula.report.notes import mean_label
from regformula.report.render import printable

# Inside \text, renderers differ on escapes, so special characters step out into mathematics.
_SYMBOLS = {c: "\\" + c for c in "&%#_{}$"} | {
    "\\": r"\backslash ",
    "^": r"{}^\wedge ",
    "~": r"{\sim}",
    **{c: f"{{{c}}}" for c in "<>|"},
}


class Equation(str):
    """The fitted equation. It is a string, and a notebook typesets it."""

    latex: str

    def as_latex(self) -> str:
        """Return the equation for LaTeX's mathematics mode. It needs the package amsmath."""
        return self.latex

    def __repr__(self) -> str:
        return str(self)

    def _repr_latex_(self) -> str:
        return f"$${self.latex}$$"


def equation(fit: Fit, digits: int) -> Equation:
    """Return the equation, with coefficients to some significant digits."""
    left, terms = _sides(fit, digits, printable, " * ", str)
    result = Equation(f"{left} = {' '.join(terms)}")
    left, terms = _sides(
        fit,
        digits,
        _as_math,
        r"\,",
        lambda n: re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", n).replace("inf", r"\infty"),
    )
    lines = r" \\ &\quad ".join(" ".join(terms[i : i + 3]) for i in range(0, len(terms), 3))
    result.latex = rf"\begin{{aligned}} {left} &= {lines} \end{{aligned}}"
    return result


def _as_math(name: str) -> str:
    pieces = re.split(f"([{re.escape(''.join(_SYMBOLS))}])", printable(name))
    return "".join(_SYMBOLS.get(piece) or rf"\text{{{piece}}}" for piece in pieces if piece)


def _sides(
    fit: Fit, digits: int, word: Callable[[str], str], times: str, number: Callable[[str], str]
) -> tuple[str, list[str]]:
    schema, left = fit.schema, mean_label(fit)
    if fit.link.name != "identity":
        left = f"{fit.link.name}({left if left.startswith('P(') else f'E[{left}]'})"
    terms = [
        f"{'-' if value < 0 else '+'} {number(f'{abs(value):.{digits}g}')}"
        + ("" if name == "Intercept" else times + word(name))
        for name, value in zip(fit.names, fit.params.tolist(), strict=True)
        if not math.isnan(value)
    ]
    others = [item.label for item in schema.inputs.offsets]
    if fit.find(Focus):
        others.append("controls")
    if fit.working.main.absorbed:
        others.append("fixed effects")
    first, *rest = [*terms, *(f"+ {word(text)}" for text in others)] or ["+ 0"]
    return word(left), [first[2:] if first[0] == "+" else "-" + first[2:], *rest]
