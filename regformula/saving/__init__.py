"""Saved models: a fit as JSON, with no rows and no code. docs/saving.md states the format.

This layer names no kind of model. Each declares what it needs in `regformula.records`.
"""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from regformula.core.fit import Fit
from regformula.errors import Error, FormulaError
from regformula.saving import catalogue, consistency, file, functions, upgrades
from regformula.saving.codec import Decoder, Encoder
from regformula.saving.snapshot import Snapshot

__all__ = ["Saved", "catalogue", "load", "save", "without_rows"]


class Saved(NamedTuple):
    """A fit, its formula as it was typed, and when it was made."""

    fit: Fit
    formula: str
    date: datetime


def save(saved: Saved, path: file.FilePath) -> None:
    """Write a fit to a file, after checking that it can be read back."""
    snapshot = Snapshot.of(saved.fit)
    source, env = functions.source_of(saved.fit.design, saved.formula)
    model = {**source, "date": saved.date.isoformat(), "fit": Encoder().write(snapshot)}
    try:
        _read(model, file.VERSION, env, "This fit")
    except FormulaError as error:
        raise FormulaError(
            f"This fit cannot be saved, since loading checks formulas as env= does. {error}"
        ) from None
    file.write(model, path)


def load(path: file.FilePath, env: Mapping[str, object]) -> Saved:
    """Read a fit from a file. ``env`` has the caller's functions that its formula uses."""
    return _read(*file.read(path), env, repr(str(path)))


def without_rows(fit: Fit, formula: str) -> Fit:
    """Return what saving and loading a fit would give, with no file."""
    source, env = functions.source_of(fit.design, formula)
    return Snapshot.of(fit).fit(source["columns"], env)


def _read(model: file.Json, version: int, env: Mapping[str, object], name: str) -> Saved:
    try:
        allowed = functions.Functions(
            model["formula"], model["expressions"], model["columns"], model["constants"], env
        )
        snapshot = Decoder(allowed).read(upgrades.upgrade(model["fit"], version))
        if not isinstance(snapshot, Snapshot):
            raise ValueError("it holds no fit")
        saved = Saved(
            snapshot.fit(model["columns"], allowed.used),
            model["formula"],
            datetime.fromisoformat(model["date"]),
        )
        consistency.check(saved.fit, saved.date)
    except FormulaError:
        raise
    except Exception as error:
        # A file may hold anything, so each way in which building from it fails means the same.
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise Error(f"{name} is not a valid saved model: {reason[:300]}.") from error
    return saved
