"""The arguments of ``plot``, and which kinds of plot take each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from regformula.errors import Error, listing
from regformula.report.plots.canvas import literal
from regformula.report.terms import Patterns

_KINDS_THAT_TAKE = {
    "variable": ("fit", "effect", "event"),
    "by": ("fit", "effect", "survival"),
    "at": ("fit", "effect", "survival"),
    "exog": ("survival",),
    "terms": ("coefficients",),
    "exponentiate": ("coefficients",),
    "labels": ("fit", "effect", "survival", "coefficients", "event"),
}


@dataclass(frozen=True)
class PlotOptions:
    """What the user asked of a plot. `Result.plot` describes each."""

    variable: str | None = None
    by: str | None = None
    at: Mapping[str, Any] | None = None
    exog: object = None
    terms: Patterns = None
    exponentiate: bool | None = None
    labels: Mapping[str, str] | None = None
    alpha: float = 0.05

    def check(self, kind: str, is_models_own: bool) -> None:
        """Raise if a kind of plot would ignore something that was given."""
        for name, kinds in _KINDS_THAT_TAKE.items():
            is_taken = name in ("variable", "by") if is_models_own else kind in kinds
            if getattr(self, name) is not None and not is_taken:
                raise Error(f"{name}= is for {listing(kinds)}, not for this {kind!r} plot.")

    def label(self, name: object) -> str:
        """Return the text to draw for a column or a level."""
        labels: Mapping[Any, str] = self.labels or {}
        return literal(labels.get(name, labels.get(str(name), short(name))))

    def settings(self, values: Mapping[str, object]) -> str:
        """Return words such as "age = 41.3, sex = male"."""
        # An array that was given as exposure= has that for its name.
        parts = [f"{self.label(k).removesuffix('=')} = {self.label(v)}" for k, v in values.items()]
        return listing(parts, 3, quote=False)


def short(value: object) -> str:
    """Return a value as text, a number with about four digits."""
    if isinstance(value, float):
        # A mean year of 2003.5 is not 2004.
        return f"{round(value, 1):.10g}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
    return str(value).removesuffix(" 00:00:00")
