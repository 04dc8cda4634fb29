"""Say which columns are aliased, and what each of them equals."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from regformula.core.working import LinearPredictor
from regformula.data.values import Array
from regformula.errors import listing

# How many equations a warning spells out, and how many terms each may have.
_MOST_SHOWN = 8


def aliasing_warnings(predictors: Sequence[LinearPredictor]) -> list[str]:
    """Return a sentence for each set of columns that has aliased ones."""
    return list(dict.fromkeys(filter(None, map(_warning, predictors))))


def _warning(predictor: LinearPredictor) -> str:
    null = predictor.null
    if null is None:
        return ""
    names, is_absorbed = predictor.basis.layout.names, predictor.absorbed is not None
    reasons = [
        _relation(names, column, vector, is_absorbed)
        for column, vector in zip(null.columns[:_MOST_SHOWN].tolist(), null.raw().T, strict=False)
    ]
    if (more := len(null.columns) - _MOST_SHOWN) > 0:
        reasons.append(f"and {more:,} more")
    where = f" of the {predictor.part} model" if predictor.part else ""
    return f"Aliased columns{where} have no estimate (NaN): {'; '.join(reasons)}."


def _relation(names: Sequence[str], column: int, vector: Array, is_absorbed: bool) -> str:
    """Write a combination of columns that vanishes as an equation for its aliased column."""
    others = [i for i in np.flatnonzero(vector).tolist() if i != column]
    # Absorbed factors span the constant, so it need not be named beside them.
    shown = [i for i in others if not (is_absorbed and names[i] == "Intercept")]
    parts = [_signed_term(-vector[i] / (vector[column] or 1), names[i]) for i in shown]
    if not parts:
        what = "absorbed by the fixed effects" if is_absorbed else "0 in every row"
        return f"{names[column]} is {what}"
    if is_absorbed:
        parts.append("+ fixed effects")
    if len(parts) > _MOST_SHOWN:
        named = listing([names[i] for i in others], 4, quote=False)
        return f"{names[column]} is a combination of {named}"
    sign, rest = parts[0][0], " ".join(parts)[2:]
    return f"{names[column]} = {'-' if sign == '-' else ''}{rest}"


def _signed_term(weight: float, name: str) -> str:
    sign, size = "-" if weight < 0 else "+", f"{abs(weight):.6g}"
    if name == "Intercept":
        return f"{sign} {size}"
    return f"{sign} {name}" if size == "1" else f"{sign} {size}*{name}"
