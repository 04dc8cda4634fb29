"""Average slopes under the names and the defaults of statsmodels' marginal effects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from regformula.core.fit import Fit
from regformula.core.quantities import Quantities
from regformula.data.values import Array
from regformula.errors import Error
from regformula.inference.annotated import AnnotatedFrame, Measure, annotated, outcomes_of
from regformula.inference.effects.margeff import marginal_effects
from regformula.report.effect_table import EffectTable
from regformula.report.layout import notes_of
from regformula.report.report import Report
from regformula.report.summary import coefficient_table
from regformula.report.table import Style

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# statsmodels' heading for each method.
_HEADINGS = {"dydx": "dy/dx", "eyex": "d(lny)/d(lnx)", "dyex": "dy/d(lnx)", "eydx": "d(lny)/dx"}


class Margins:
    """The marginal effect of each variable.

    Attributes
    ----------
    margeff, margeff_se, tvalues, pvalues : ndarray
        The effects, their standard errors, test statistics and p-values. With several outcomes
        each has a column, and with ``at="all"`` there is a first axis over the fitted rows.
    names : list of str
        What each one is the effect of.
    """

    def __init__(
        self,
        fit: Fit,
        at: str,
        method: str,
        atexog: Mapping[int | str, Any] | None,
        dummy: bool,
        count: bool,
    ) -> None:
        self._fit, self._at, self._method = fit, at, method
        self._outcomes = list(fit.predictor().outcomes)
        names, self._effects, self._note = marginal_effects(fit, at, method, atexog, dummy, count)
        self.names = [_as_coefficient(name, fit.design.layout.names) for name in names]
        self.margeff = self._shaped(self._effects.values)
        self.margeff_se = self._shaped(self._effects.errors)

    @property
    def tvalues(self) -> Array:
        """The t or z values."""
        return self._shaped(self._effects.statistics)

    @property
    def pvalues(self) -> Array:
        """The two-sided p-values."""
        return self._shaped(self._effects.p_values)

    def _shaped(self, values: Array) -> Array:
        outcomes = (len(self._outcomes),) if self._outcomes else ()
        if self._at == "all":
            rows = len(self._fit.design.index)
            return values.reshape(len(self.names), rows, *outcomes).swapaxes(0, 1)
        return values.reshape(len(self.names), *outcomes)

    def conf_int(self, alpha: float = 0.05) -> Array:
        """Return the interval of each effect. Its two ends come before the axis of outcomes."""
        ends = [self._shaped(end) for end in self._effects.intervals(alpha).T]
        return np.stack(ends, axis=-2 if self._outcomes else -1)

    def _check_has_table(self) -> None:
        if self._at == "all":
            raise Error('With at="all" there is an effect for each row, and no table. See margeff.')

    def tidy(self, alpha: float = 0.05) -> EffectTable:
        """Return the effects in the form that `Result.slopes` gives."""
        self._check_has_table()
        fit, effects, outcomes = self._fit, self._effects, outcomes_of(self._fit, "mean")
        labels = [name for name in self.names for _ in outcomes]
        settings, measure = outcomes * len(self.names), Measure(_HEADINGS[self._method])

        def compute(alpha: float) -> AnnotatedFrame:
            table = effects.table(labels, alpha)
            return annotated(fit, table, effects, settings, [self._note], measure.name, measure)

        return EffectTable.computed(fit, compute, alpha)

    def plot(
        self, ax: Axes | None = None, labels: Mapping[str, str] | None = None, alpha: float = 0.05
    ) -> Figure:
        """Draw the effects with their intervals."""
        figure: Figure = self.tidy(alpha).plot(ax=ax, labels=labels)
        return figure

    def _by_outcome(self) -> list[Quantities]:
        self._check_has_table()
        effects, step = self._effects, max(len(self._outcomes), 1)
        df = np.broadcast_to(effects.df, len(effects.values))
        return [
            replace(effects, values=effects.values[rows], errors=effects.errors[rows], df=df[rows])
            for rows in (slice(start, None, step) for start in range(step))
        ]

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the effects as a DataFrame, under statsmodels' headings."""
        letter = "t" if self._effects.use_t else "z"
        tests = [letter, f"Pr(>|{letter}|)", "Conf. Int. Low", "Cont. Int. Hi."]
        index: Any = self.names
        if self._outcomes:
            index = pd.MultiIndex.from_product(
                [self._named_outcomes, index], names=["endog", "exog"]
            )
        values = np.vstack([effects.columns(alpha) for effects in self._by_outcome()])
        return pd.DataFrame(values, index, [_HEADINGS[self._method], "Std. Err.", *tests])

    @property
    def _named_outcomes(self) -> list[str]:
        return [f"{self._fit.schema.response}={outcome}" for outcome in self._outcomes]

    def summary(self, alpha: float = 0.05) -> Report:
        """Return the effects as a printed table, or one for each outcome."""
        style, heads = Style(alpha, None, False, None, {}), (_HEADINGS[self._method], "std err")
        tables = []
        for effects, outcome in zip(self._by_outcome(), self._named_outcomes or [""], strict=True):
            table = coefficient_table(self.names, effects, style, heads, "%.3f")
            tables.append(replace(table, header=[outcome, *(table.header or [])[1:]]))
        notes = [self._note, *notes_of(self._fit)]
        return Report(f"{self._fit.name} Marginal Effects", tables, notes)

    def __repr__(self) -> str:
        return repr(self.margeff) if self._at == "all" else self.summary().as_text()

    def _repr_html_(self) -> str | None:
        return None if self._at == "all" else self.summary().as_html()


def _as_coefficient(effect: str, columns: Sequence[str]) -> str:
    """Return a level's effect under its dummy's name: "C(g)[T.b]" for "g[T.b]"."""
    variable, is_level, level = effect.partition("[T.")
    if not is_level or effect in columns:
        return effect
    for name in columns:
        factor, _, its_level = name.partition("[T.")
        is_alone = factor == f"C({variable})"
        if (is_alone or factor.startswith(f"C({variable}, ")) and its_level == level:
            return name
    return effect
