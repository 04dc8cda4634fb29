"""Average slopes under the names of statsmodels' marginal effects."""

from __future__ import annotations

import pandas as pd

from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.errors import choose
from regformula.inference.grid import Predictors
from regformula.inference.slopes import averages
from regformula.report.formats import Style
from regformula.report.notes import notes_of
from regformula.report.report import Report
from regformula.report.summary import coefficient_table


class Margins:
    """The marginal effect of each variable.

    Attributes
    ----------
    margeff, margeff_se, tvalues, pvalues : ndarray
        The effects, their standard errors, test statistics and p-values.
    names : list of str
        What each one is the effect of.
    """

    def __init__(self, fit: Fit, at: str) -> None:
        choose("value for at=", at, ["overall", "mean"])
        data = Predictors(fit.design, "A marginal effect")
        fixed = (
            {k: data.mean(k) for k in data.names if not data.is_factor(k)} if at == "mean" else None
        )
        self._fit, self._at = fit, at
        self.names, _, self._effects = averages(fit, None, fixed, None)
        self.margeff, self.margeff_se = self._effects.values, self._effects.errors
        self.tvalues = self._effects.statistics
        self.pvalues = self._effects.p_values

    def conf_int(self, alpha: float = 0.05) -> Array:
        """Return the interval of each effect."""
        return self._effects.intervals(alpha)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the effects as a DataFrame."""
        letter = "t" if self._effects.use_t else "z"
        columns = [
            "dy/dx",
            "Std. Err.",
            letter,
            f"Pr(>|{letter}|)",
            "Conf. Int. Low",
            "Cont. Int. Hi.",
        ]
        return pd.DataFrame(self._effects.columns(alpha), self.names, columns)

    def summary(self, alpha: float = 0.05) -> Report:
        """Return the effects as a printed table."""
        style, heads = Style(alpha, None, False, None, {}), ("dy/dx", "std err")
        table = coefficient_table(self.names, self._effects, style, heads, "%.3f")
        where = "Averaged over the fitted rows" + (
            ", with each number at its mean" if self._at == "mean" else ""
        )
        note = f"{where}. A factor's effect is the change from its reference level."
        return Report(f"{self._fit.name} Marginal Effects", [table], [note, *notes_of(self._fit)])

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()
