"""Which coefficients a table or a plot shows, under what names, and with what estimates."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from regformula.caching import cached
from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.errors import Error, closest
from regformula.formula.expressions import Call, Name
from regformula.formula.terms import Variable, is_call, term_label
from regformula.inference.intervals import intervals
from regformula.inference.parameters import (
    Parameter,
    parameters_of,
    ratio_name,
    ratio_table,
    told_apart,
)

Patterns: TypeAlias = str | Sequence[str] | None

# A name in backticks, a string, or a bare name that is no function, method or keyword.
_IN_EXPRESSION = re.compile(r"""`([^`]*)`|"[^"]*"|'[^']*'|(?<![\w.])([^\W\d][\w.]*+)(?!\(|=[^=])""")
_SPLINE = re.compile(r"(splines::)?(bs|ns|cr|cc)\(")


@dataclass(frozen=True, eq=False)
class CoefficientRow:
    """One parameter across several models.

    Attributes
    ----------
    parameter : Parameter
        As the first model that has it names it.
    positions : dict
        For the number of each model that has it, its position among that model's parameters.
    names : set of str
        All that a user may call it by: its name in each model, its term, and its label.
    """

    parameter: Parameter
    label: str
    positions: dict[int, int]
    names: set[str]

    @property
    def splines(self) -> list[Variable]:
        """The splines in its term. The coefficient of one column of a spline means little."""
        return [variable for variable in self.parameter.term if _SPLINE.match(variable.label)]


def lined_up(models: Sequence[Estimates], labels: Mapping[str, str]) -> list[CoefficientRow]:
    """Return a row for each parameter of any model: equation by equation, further ones last."""
    found: dict[Hashable, dict[int, tuple[int, Parameter]]] = {}
    for model, coefficients in enumerate(told_apart([each.fit for each in models])):
        for position, parameter in enumerate(models[model].parameters(coefficients, labels)):
            found.setdefault(parameter.key, {})[model] = position, parameter
    rows = []
    for in_models in found.values():
        spellings = [parameter for _, parameter in in_models.values()]
        first = next((each for each in spellings if each.name in labels), spellings[0])
        label = label_of(first, labels) + first.against
        names = {label}.union(*map(_names_of, spellings))
        rows.append(CoefficientRow(first, label, {k: i for k, (i, _) in in_models.items()}, names))
    equations = list(dict.fromkeys(["", *(row.parameter.equation for row in rows)]))

    def place(row: CoefficientRow) -> tuple[bool, int]:
        return row.parameter.column is None, equations.index(row.parameter.equation)

    return sorted(rows, key=place)


def _names_of(parameter: Parameter) -> set[str]:
    if parameter.column is None:
        return {parameter.name}
    names = {parameter.name, parameter.column, parameter.equation} - {""}
    if parameter.term:
        names |= {term_label(parameter.term), term_label(parameter.term[::-1])}
        names.add(":".join(map(factor_name, parameter.term)))
    return names


def factor_name(variable: Variable) -> str:
    """Return "g" for ``C(g)``, and otherwise the variable's label."""
    tree = variable.tree
    is_factor = isinstance(tree, Call) and tree.function in (Name("C"), Name("factor"))
    column = re.match(r"\w+\((?:([\w.]+)|`([^`]*)`)[,)]", variable.label) if is_factor else None
    return column[1] or column[2] if column else variable.label


def variable_label(variable: Variable, labels: Mapping[str, str]) -> str:
    """Return a variable's own label, or else its expression with the labels of its columns."""
    if own := _own_label(variable, labels):
        return own
    if isinstance(variable.tree, Name):
        return variable.label

    def renamed(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        return str(labels.get(name, name)) if name else match[0]

    return _IN_EXPRESSION.sub(renamed, variable.label)


def _own_label(variable: Variable, labels: Mapping[str, str]) -> str | None:
    keys = [variable.label, factor_name(variable)]
    if not isinstance(variable.tree, Name):
        keys += [key for key in labels if _unspaced(str(key)) == _unspaced(variable.label)]
    return next((str(labels[key]) for key in keys if key in labels), None)


def _unspaced(name: str) -> str:
    """Return what ``I(age/10)`` as it was typed shares with its name, ``I(age / 10)``."""
    return re.sub(r"[ `]", "", name)


def response_label(fit: Fit, labels: Mapping[str, str]) -> str:
    """Return the label of a fit's response."""
    name, variable = fit.schema.response, fit.schema.formula.response
    if variable is None or variable.label != name:
        return str(labels.get(name, name))
    return variable_label(variable, labels)


def label_of(parameter: Parameter, labels: Mapping[str, str]) -> str:
    """Return a parameter's own label, or one made from those of its equation and variables."""
    if parameter.name in labels or parameter.column is None:
        return str(labels.get(parameter.name, parameter.name))
    pieces = parameter.pieces
    if len(pieces) == len(parameter.term) and parameter.column not in labels:
        shown = [_piece_label(*pair, labels) for pair in zip(pieces, parameter.term, strict=True)]
    else:
        pieces = [parameter.column]
        shown = [str(labels.get(parameter.column, parameter.column))]
    if shown == pieces and parameter.equation not in labels:
        return parameter.name
    column = " × ".join(shown)
    equation = labels.get(parameter.equation, parameter.equation)
    return f"{equation}: {column}" if equation else column


def _piece_label(piece: str, variable: Variable, labels: Mapping[str, str]) -> str:
    """Return "Group: b" for ``g[T.b]``, given a label for g."""
    if piece in labels:
        return str(labels[piece])
    if not piece.startswith(variable.label):
        return _indicator_label(piece, labels) if is_call(variable, "i") else piece
    label, rest = variable_label(variable, labels), piece.removeprefix(variable.label)
    level = re.fullmatch(r"\[(?:T\.)?(.*)\]", rest, re.DOTALL)
    return f"{label}: {level[1]}" if level and _own_label(variable, labels) else label + rest


def _indicator_label(name: str, labels: Mapping[str, str]) -> str:
    """Return "Year: 2005 × Treated" for ``year::2005:treated``, given a label for either."""
    parts = [part.split("::", 1) for part in re.split(r"(?<!:):(?!:)", name)]
    if not any(variable in labels for variable, *_ in parts):
        return name
    return " × ".join(": ".join([str(labels.get(first, first)), *level]) for first, *level in parts)


def short(value: object) -> str:
    """Return a value as text, a number with about four digits."""
    if isinstance(value, float):
        # A mean year of 2003.5 is not 2004.
        return f"{round(value, 1):.10g}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
    return str(value).removesuffix(" 00:00:00")


def as_patterns(patterns: Patterns) -> list[str]:
    """Return None, one pattern or several as a list."""
    if patterns is None:
        return []
    return [patterns] if isinstance(patterns, str) else [str(pattern) for pattern in patterns]


def matching(
    rows: Sequence[CoefficientRow], patterns: Patterns, argument: str
) -> list[CoefficientRow]:
    """Return the rows that some patterns name, pattern by pattern.

    A pattern is the name of a coefficient, a term or an equation, or a label. If it is none of
    those, it is a regular expression. Each must match something.
    """
    chosen: list[CoefficientRow] = []
    for pattern in as_patterns(patterns):
        found = [row for row in rows if pattern in row.names] or _searched(rows, pattern)
        found = found or [row for row in rows if _unspaced(pattern) in map(_unspaced, row.names)]
        if not found:
            known = dict.fromkeys(row.parameter.name for row in rows)
            raise Error(
                f"{argument}= has {pattern!r}, which matches no coefficient or term. "
                f"{closest(pattern, known)}"
            )
        chosen += found
    return list(dict.fromkeys(chosen))


def _searched(rows: Sequence[CoefficientRow], pattern: str) -> list[CoefficientRow]:
    try:
        expression = re.compile(pattern)
    except re.error:
        return [row for row in rows if pattern in row.parameter.name]
    # The start of a name, such as "C(g)[T.", is meant as it stands even if it is an expression.
    return [
        row
        for row in rows
        if pattern in row.parameter.name or expression.search(row.parameter.name)
    ]


def selected(
    rows: Sequence[CoefficientRow], keep: Patterns, drop: Patterns, order: Patterns
) -> list[CoefficientRow]:
    """Return the rows that are kept and not dropped, with those in ``order`` first."""
    kept = set(rows if keep is None else matching(rows, keep, "keep"))
    kept -= set(matching(rows, drop, "drop"))
    return [row for row in dict.fromkeys([*matching(rows, order, "order"), *rows]) if row in kept]


@dataclass(frozen=True, eq=False)
class Estimates:
    """A fit under the name of its column. With ``as_ratios``, coefficients are exponentiated.

    ``interval`` is a method of ``conf_int``.
    """

    fit: Fit
    name: str
    as_ratios: bool
    alpha: float
    interval: str = field(default="auto", kw_only=True)

    @cached
    def values(self) -> Array:
        """The columns of ``tidy``. Further parameters, such as thresholds, stay as they are."""
        fit = self.fit
        if self.as_ratios:
            values = np.array(ratio_table(fit, self.alpha))
        else:
            values = fit.coefficients.columns(self.alpha)
        if self.interval != "auto":
            # A model's own method may have an interval for only some parameters.
            ends = intervals(fit, self.alpha, self.interval).reindex(fit.names).to_numpy()
            are_ratios = [[self.as_ratios and bool(each.column)] for each in parameters_of(fit)]
            with np.errstate(over="ignore"):
                values[:, 4:] = np.where(are_ratios, np.exp(ends), ends)
        return values

    @property
    def params(self) -> Array:
        """The estimates before any are exponentiated."""
        return self.fit.params

    @property
    def null(self) -> float | None:
        """The value that means no effect."""
        return 1 if self.as_ratios else 0

    @property
    def notes(self) -> Sequence[str]:
        """What a reader must know of these estimates, besides the fit's own notes."""
        return ()

    def parameters(
        self, coefficients: Sequence[Parameter], labels: Mapping[str, str]
    ) -> list[Parameter]:
        """Return what each row of `values` estimates, given the fit's own parameters."""
        return list(coefficients)

    @property
    def scale(self) -> str:
        """What the estimates are, such as "Odds ratio"."""
        if not self.as_ratios:
            return "Coefficient"
        return ratio_name(self.fit) or "exp(Coefficient)"

    def precision(self, position: int) -> float:
        """Return the size that an estimate's decimals must resolve: its standard error.

        For a ratio, the lower end of its interval may be smaller still.
        """
        error, low = self.values[position, [1, 4]].tolist()
        return float(min(error, low) if self.as_ratios and low > 0 else error)

    def is_absorbed(self, position: int) -> bool:
        """Return whether the absorbed factors leave a coefficient without an estimate."""
        return bool(self.fit.absorbs and np.isnan(self.params[position]))
