"""A fit beside statsmodels' fit of the same model, with the digits that agree."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from regformula.compat.checks import Check, checks
from regformula.core.fit import Fit
from regformula.report.report import Report
from regformula.report.table import Table


@dataclass(frozen=True, repr=False, eq=False)
class Validation(Report):
    """The comparison with statsmodels.

    Attributes
    ----------
    ok : bool
        Whether every quantity agrees, or differs by a departure that the notes explain.
    """

    ok: bool = False


def validate(fit: Fit, formula: str) -> Validation:
    """Return the comparison as a table."""
    found, notes = checks(fit, formula)
    failures = sum(check.verdict == "DIFFERS" for check in found)
    values = [[c.ours, c.theirs, c.digits, c.verdict] for c in found]
    table = Table(
        list(map(_row, found)),
        "lrrrl",
        ["", "regformula", "statsmodels", "digits", "verdict"],
        values,
    )
    title = (
        f"Differs from statsmodels in {failures} of {len(found)} quantities"
        if failures
        else "Agrees with statsmodels"
    )
    return Validation(title, [table], notes, ok=not failures)


def _row(check: Check) -> list[str]:
    digits = "" if np.isnan(check.digits) else f"{check.digits:.1f}"
    return [check.name, f"{check.ours:.10g}", f"{check.theirs:.10g}", digits, check.verdict]
