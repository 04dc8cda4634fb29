"""How numbers and names are written in a table."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from regformula.errors import Error

STARS_NOTE = "* p < 0.1, ** p < 0.05, *** p < 0.01."


@dataclass(frozen=True)
class Style:
    """The user's choices for a table."""

    alpha: float
    float_format: Any
    stars: bool
    title: str | None
    labels: Mapping[str, str]

    def label(self, name: str) -> str:
        """Return the name to show."""
        return str(self.labels.get(name, name))

    def plain(self, value: float, default: str = "%.4f") -> str:
        """Return a number in the chosen format."""
        pattern = self.float_format or default
        if not math.isfinite(value):
            return "NaN" if math.isnan(value) else "+inf" if value > 0 else "-inf"
        try:
            if callable(pattern):
                return str(pattern(value))
            return str(pattern.format(value) if "{" in pattern else pattern % value).strip()
        except (TypeError, ValueError):
            raise Error(f'float_format={pattern!r} formats no number. Try "%.3f".') from None

    def number(self, value: float, default: str = "%.4f") -> str:
        """Return `plain`, but with an exponent if that would show zero or a wall of digits."""
        text = self.plain(value, default)
        is_lost = (value and not text.strip("-+0.,")) or (
            1e10 <= abs(value) < math.inf and "e" not in text
        )
        return f"{value:.3e}" if is_lost else text

    def mark(self, p_value: float) -> str:
        """Return the stars for a p-value, if they are wanted."""
        return "*" * sum(p_value < level for level in (0.1, 0.05, 0.01)) if self.stars else ""


def statistic(value: float, pattern: str) -> str:
    """Return a measure of fit in statsmodels' format for it."""
    if pattern == "%d" and value % 1:
        pattern = "%.2f"
    return (pattern % value).strip() if math.isfinite(value) else str(value).replace("nan", "NaN")
