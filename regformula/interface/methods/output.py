"""How a Result is shown: summaries, its equation and plots."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

import pandas as pd

from regformula.compat.columns import labels_from
from regformula.core.fit import Fit
from regformula.inference import parameters
from regformula.report import layout, summary
from regformula.report.equation import FittedEquation, equation
from regformula.report.report import Report
from regformula.report.table import Style

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class OutputMethods:
    """The methods of a `Result` that print or draw it."""

    _fit: Fit
    _date: datetime

    def tidy(
        self, alpha: float = 0.05, *, exponentiate: bool = False, standardize: bool = False
    ) -> pd.DataFrame:
        """Return the coefficients with their tests and intervals, under broom's column names.

        Parameters
        ----------
        alpha : float
            0.05 gives 95% intervals.
        exponentiate : bool
            Give odds, rate or hazard ratios. A further parameter, such as alpha or a
            threshold, stays as it is.
        standardize : bool
            Give each coefficient per standard deviation of its column and, in a linear model, in
            standard deviations of the response.
        """
        return parameters.tidy(self._fit, alpha, exponentiate, standardize)

    def odds_ratios(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return `tidy` for the exponentiated coefficients of a model with the logit link.

        The tests and the ends of the intervals come from the log-odds.
        """
        return parameters.odds_ratios(self._fit, alpha)

    def hazard_ratios(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return `tidy` for the exponentiated coefficients of a Cox model."""
        return parameters.hazard_ratios(self._fit, alpha)

    def glance(self) -> pd.DataFrame:
        """Return the measures of fit as one row."""
        return pd.DataFrame([layout.glance(self._fit)])

    def summary2(
        self,
        alpha: float = 0.05,
        float_format: str | Callable[[float], str] = "%.4f",
        title: str | None = None,
        stars: bool | Sequence[float] = False,
        labels: Mapping[str, str] | None = None,
        *,
        xname: Sequence[str] | None = None,
        yname: str | None = None,
    ) -> Report:
        """Return the summary in the layout of statsmodels' ``summary2``.

        Parameters
        ----------
        alpha : float
            0.05 gives 95% intervals.
        float_format : str or callable
            Such as ``"%.2f"`` or ``"{:.2f}"``. A value that it would show as zero gets an exponent.
        title : str, optional
            Replaces the usual one.
        stars : bool or list of float
            Mark p < 0.1, 0.05 and 0.01, or below other levels.
        labels : dict, optional
            Other names for coefficients and the response.
        xname, yname : optional
            The same, as statsmodels takes them: a list in its order of columns, and a string.
        """
        labels = labels_from(self._fit, xname, yname) | dict(labels or {})
        return summary.summary2(
            self._fit, self._date, Style(alpha, float_format, stars, title, labels)
        )

    def summary(
        self,
        alpha: float = 0.05,
        float_format: str | Callable[[float], str] | None = None,
        title: str | None = None,
        stars: bool | Sequence[float] = False,
        labels: Mapping[str, str] | None = None,
        *,
        xname: Sequence[str] | None = None,
        yname: str | None = None,
        slim: bool = False,
    ) -> Report:
        """Return the summary in statsmodels' classic layout.

        ``slim`` leaves out the tests of the residuals. The other arguments are `summary2`'s.
        """
        labels = labels_from(self._fit, xname, yname) | dict(labels or {})
        return summary.classic(
            self._fit, self._date, Style(alpha, float_format, stars, title, labels), slim
        )

    def equation(self, digits: int = 4) -> FittedEquation:
        """Return the fitted equation: a string that a notebook typesets."""
        return equation(self._fit, digits)

    def plot(
        self,
        kind: str | None = None,
        variable: str | None = None,
        *,
        by: str | None = None,
        at: Mapping[str, Any] | None = None,
        terms: str | Sequence[str] | None = None,
        exponentiate: bool | None = None,
        labels: Mapping[str, str] | None = None,
        exog: Any = None,
        over: str | None = None,
        reference: Any = None,
        ax: Axes | None = None,
        alpha: float = 0.05,
    ) -> Figure:
        """Draw the fit. This needs the ``plot`` extra.

        Parameters
        ----------
        kind : str, optional
            "fit", "effect", "coefficients", "event", "diagnostics", "partial", "survival", "terms",
            "incidence", or one of the model's own. By default, the most useful.
        variable : str, optional
            For "fit", "effect" and "event", the column along the horizontal axis. For
            "incidence", the one cause to draw.
        by : str, optional
            For "fit", "effect" and "survival", a column whose levels get a line each. A number
            with many values gets one at its 10th, 50th and 90th percentile.
        at : dict, optional
            For those three, values of any column, as in `means`.
        terms : str or list of str, optional
            For "coefficients", which to draw and in what order, as ``keep=`` in ``compare``.
            For "terms", which terms or columns get a panel.
        exponentiate : bool, optional
            For "coefficients", whether to draw ratios. By default, under a log or logit link.
        labels : dict, optional
            Other names for coefficients, columns and levels.
        exog : table or dict, optional
            For "survival" and "incidence", the rows whose curves to draw.
        over : {"grid", "rows"}, optional
            For "fit" and "effect", what to average over, as in `means`. For "survival" and
            "incidence", "rows" averages each curve over the fitted rows, not at a typical one.
        reference : optional
            For "effect", a value of ``variable`` that all others are compared with: by the odds,
            hazard or rate ratio where the model has one, and otherwise by the difference.
        ax : matplotlib Axes, optional
            Where to draw a plot of one panel.
        alpha : float
            0.05 gives 95% bands.
        """
        from regformula.report.plots import PlotOptions, plot

        options = PlotOptions(
            variable, by, at, exog, terms, exponentiate, labels, alpha, over, reference
        )
        figure: Figure = plot(self._fit, kind, ax, options)
        return figure

    def __repr__(self) -> str:
        return self.summary2().as_text()

    def _repr_html_(self) -> str:
        return self.summary2().as_html()
