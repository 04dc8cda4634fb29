"""What a saved fit can still do, and stand-ins for what it could do only with its rows.

Simply leaving a capability out would be wrong. A loaded GLM with no `Deviance` would answer
``anova()`` with Wald tests, where the fit that was saved gives likelihood ratios.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from regformula.compat.twin import Twin
from regformula.core import capabilities as core
from regformula.core.capabilities import Capability, DegreesOfFreedom, Deviance, Lacks
from regformula.core.comparisons import Comparisons, TermHypotheses
from regformula.core.fit import Fit
from regformula.core.grouped import GroupEffects
from regformula.data.values import Array
from regformula.errors import needs_rows
from regformula.inference.diagnostics import Diagnostics
from regformula.inference.intervals import Intervals
from regformula.inference.survival import ProportionalHazards, SurvivalCurves
from regformula.records import RECORD_OF, Unsaved, named, record
from regformula.report.layout import SummaryLayout, layout_of

# The capabilities whose presence changes what inference does.
_KINDS: dict[str, type[Capability]] = {
    "comparable": core.Comparable,
    "comparisons": Comparisons,
    "deviance": Deviance,
    "diagnostics": Diagnostics,
    "group-effects": GroupEffects,
    "leverage": core.Leverage,
    "new-observations": core.NewObservations,
    "profile": core.Profile,
    "proportional-hazards": ProportionalHazards,
    "residuals": core.Residuals,
    "scores": core.Scores,
    "survival-curves": SurvivalCurves,
    "term-hypotheses": TermHypotheses,
    "twin": Twin,
}
for _tag, _kind in _KINDS.items():
    named(f"can.{_tag}")(_kind)


@named("needs-rows")
def refuse(*args: object, **keywords: object) -> NoReturn:
    """Stand for any function of the rows."""
    raise needs_rows()


@record("withheld", is_valid=lambda item: item.kind in _KINDS.values())
@dataclass(frozen=True)
class Withheld(Unsaved, Capability):
    """Passes for a capability of some kind, but any use of it says that it needs the rows."""

    kind: type

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.kind

    def __reduce__(self) -> tuple[Any, ...]:
        return Withheld, (self.kind,)

    def __repr__(self) -> str:
        return f"Withheld({self.kind.__name__})"


@record("deviance")
@dataclass(frozen=True)
class KnownDeviance(Deviance):
    """The deviance of the fit itself. That of any other model needs the rows."""

    value: float
    is_quadratic: bool

    def of(self, fit: Fit) -> float:
        """Return it."""
        return self.value


@record("degrees.known", df="float[parameters]")
@dataclass(frozen=True, eq=False)
class KnownDegrees(DegreesOfFreedom):
    """The degrees of freedom of the parameters' own tests. Those of any other need the rows."""

    df: Array
    name: str

    def each(self, fit: Fit, gradients: Array) -> Array:
        """Return them, if it is the parameters that are tested."""
        if not np.array_equal(gradients, fit.gradients, equal_nan=True):
            raise needs_rows(f"A test with {self.name} degrees of freedom")
        return self.df.copy()

    def joint(self, fit: Fit, gradients: Array) -> float:
        """Refuse."""
        raise needs_rows(f"A test with {self.name} degrees of freedom")


def saved_degrees(fit: Fit, reveals_a_row: bool) -> DegreesOfFreedom | None:
    """Return what gives a saved fit's tests their own degrees of freedom, if they have them."""
    degrees = fit.covariance.degrees
    if degrees is None:
        return None
    # A bread's degrees of freedom hold no sums by cluster.
    is_private = reveals_a_row and not fit.covariance.bread_degrees
    kept = None if is_private else degrees.without_rows(fit)
    if kept is not None and type(kept) in RECORD_OF:
        return kept
    return KnownDegrees(np.asarray(fit.coefficients.df, dtype=float), degrees.name)


def saved_capabilities(fit: Fit) -> Iterator[Capability]:
    """Yield the capabilities of the saved fit."""
    yield layout_of(fit)
    for item in fit.estimate.capabilities:
        if isinstance(item, SummaryLayout):
            continue
        if isinstance(item, Lacks) and item.kind not in _KINDS.values():
            continue
        if isinstance(item, Intervals):
            yield Intervals(dict.fromkeys(item.methods, refuse))
        elif type(item) in RECORD_OF and (kept := item.without_rows(fit)):
            yield kept
        else:
            if isinstance(item, Deviance):
                yield KnownDeviance(item.of(fit), item.is_quadratic)
            for kind in _KINDS.values():
                if isinstance(item, kind) and kind is not Deviance:
                    yield Withheld(kind)
