"""The errors and the warning that regformula raises, and helpers that word them."""

from __future__ import annotations

import difflib
import importlib
import itertools
import sys
import warnings
from collections.abc import Iterable, Sized
from types import FrameType
from typing import Any, SupportsFloat

# How alike two spellings must be, by difflib's ratio, for one to be offered in place of the other.
# A swap of two letters in a word of three gives 2/3.
_NEAR = 0.66


class Error(ValueError):
    """Base class of every error about a formula, its data or a fit."""


class FormulaError(Error):
    """The formula cannot be read, or asks for something that is not allowed."""


class DataError(Error):
    """The data cannot be used as the formula or the model requires."""


class SeparationError(Error):
    """The predictors determine the response, so no finite estimate exists."""


class ConvergenceError(Error):
    """The iteration did not reach an optimum."""


class RegressionWarning(UserWarning):
    """A result is correct but needs attention, such as a coefficient that is NaN."""


def calling_frame() -> tuple[FrameType, int]:
    """Return the nearest frame outside regformula, and how far up the stack it is."""
    frame, depth = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] == __package__:
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def warn(message: str) -> None:
    """Warn at the user's own line."""
    warnings.warn(message, RegressionWarning, stacklevel=calling_frame()[1] + 1)


def listing(items: Iterable[object], most: int = 8, quote: bool = True) -> str:
    """Join the first few items for a message."""
    shown = [
        repr(str(item)) if quote and isinstance(item, str) else str(item)
        for item in itertools.islice(items, most + 1)
    ]
    if len(shown) <= most:
        return ", ".join(shown)
    rest = f"{len(items) - most:,} more" if isinstance(items, Sized) else "more"
    return f"{', '.join(shown[:most])} and {rest}"


def count(number: SupportsFloat, noun: str) -> str:
    """Return "1 row" or "2 rows"."""
    return f"{float(number):,.0f} {noun}{'' if float(number) == 1 else 's'}"


def closest(name: str, candidates: Iterable[str]) -> str:
    """Return a sentence that offers the candidates nearest to a misspelt name."""
    folded = {candidate.casefold(): candidate for candidate in candidates}
    near = difflib.get_close_matches(name.casefold()[:100], folded, n=3, cutoff=_NEAR)
    if near:
        return f"Did you mean {' or '.join(repr(folded[match]) for match in near)}?"
    return f"Choose from {listing(folded.values(), 12)}." if folded else ""


def choose(what: str, value: object, options: Iterable[object]) -> None:
    """Raise unless ``value`` is one of ``options``."""
    options = list(options)
    if value not in options:
        raise Error(f"Unknown {what} {value!r}. Choose from {listing(options, 20)}.")


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.split('.')[0]}, from the extra regformula[{extra}]. "
            f'In your clone of regformula, run: pip install ".[{extra}]"'
        ) from error


def needs_rows(what: str = "This") -> DataError:
    """Return the error for what a loaded model cannot do."""
    return DataError(
        f"{what} needs the rows of the data, which a saved model does not hold. "
        "Fit the model again on its data."
    )
