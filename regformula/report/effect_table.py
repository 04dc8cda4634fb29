"""Slopes, means and other effects as results: a table that plots, and a column beside fits."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from regformula.core.fit import Fit
from regformula.core.quantities import BROOM
from regformula.errors import Error
from regformula.inference.annotated import AnnotatedFrame, Measure
from regformula.report.effect_estimates import EffectEstimates
from regformula.report.terms import Estimates

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class EffectTable(AnnotatedFrame):
    """A DataFrame of effects, which ``rf.compare`` takes and whose ``plot()`` draws them.

    A copy or a selection of its rows is a plain DataFrame, and a pickle leaves the fit behind.
    """

    _origin: _Origin | None = None

    @classmethod
    def computed(
        cls, fit: Fit, compute: Callable[[float], AnnotatedFrame], alpha: float
    ) -> EffectTable:
        """Return the table that a function of ``alpha`` gives."""
        found = compute(alpha)
        table = cls.of(found, found.notes, **found.attrs)
        assert found.measure is not None
        settings = list(found.columns[: -len(BROOM) - (found.columns[-1] == "df")])
        table._origin = _Origin(fit, compute, alpha, found.measure, settings)
        return table

    def round(self, *args: Any, **keywords: Any) -> EffectTable:
        """Round as a DataFrame does, and keep the notes and the fit."""
        rounded = super().round(*args, **keywords)
        rounded._origin = self._origin
        return rounded

    @property
    def plot(self) -> _Plotter:
        """Draw the estimates with their intervals, as in ``plot(ax=None, labels=None)``.

        Effects at several values of a number are drawn along it. With any other argument, this is
        pandas' own ``plot``.
        """
        return _Plotter(self)

    def as_estimates(self, name: str = "", alpha: float | None = None) -> EffectEstimates:
        """Return the effects as a column of a comparison, with intervals at some level."""
        origin = self._origin
        if origin is None:
            raise Error("These effects were pickled without their fit. Compute them again.")
        alpha = origin.alpha if alpha is None else alpha
        table = self if alpha == origin.alpha else origin.compute(alpha)
        is_ratio = origin.measure.null == 1
        return EffectEstimates(
            origin.fit, name, is_ratio, alpha, table, origin.measure, origin.settings
        )


@dataclass(frozen=True, eq=False)
class _Origin:
    """How a table was made. ``settings`` are the columns in front of its estimates."""

    fit: Fit
    compute: Callable[[float], AnnotatedFrame]
    alpha: float
    measure: Measure
    settings: list[str]


class _Plotter(pd.plotting.PlotAccessor):  # type: ignore[misc]
    def __init__(self, table: EffectTable) -> None:
        super().__init__(table)
        self.table = table

    def __call__(
        self,
        *args: Any,
        ax: Axes | None = None,
        labels: Mapping[str, str] | None = None,
        **keywords: Any,
    ) -> Any:
        if args or keywords:
            keywords |= {} if labels is None else {"labels": labels}
            return super().__call__(*args, ax=ax, **keywords)
        from regformula.report.plots import canvas, effects

        return canvas.shown_once(effects.draw(self.table.as_estimates(), ax, labels or {}))


def columns_of(
    results: Sequence[Fit | EffectTable],
    names: Sequence[str],
    ratios: list[bool],
    alpha: float,
    interval: str,
) -> list[Estimates]:
    """Return the columns of a comparison. ``ratios`` says which fits are to be exponentiated."""
    found = [
        result.as_estimates(name, alpha)
        if isinstance(result, EffectTable)
        else Estimates(result, name, as_ratios, alpha, interval=interval)
        for result, name, as_ratios in zip(results, names, ratios, strict=True)
    ]
    if interval != "auto" and not all(isinstance(result, Fit) for result in results):
        raise Error("interval= is for coefficients. Give the effects a table of their own.")
    is_for_the_fits = all(ratios) and any(isinstance(result, Fit) for result in results)
    is_unmet = any(wanted > each.as_ratios for wanted, each in zip(ratios, found, strict=True))
    if is_unmet and not is_for_the_fits:
        raise Error(
            "exponentiate= is for coefficients. For effects as ratios, use "
            'slopes(comparison="ratio") or means(pairwise=True, exponentiate=True).'
        )
    return found
