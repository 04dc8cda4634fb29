"""What is reported of a mixed model: its statistics, its test of dispersion, tables and plots.

On the scale of the linear predictor, let f be the variance of Xβ over the rows, r the mean of the
rows' variances z'Σz, and e a row's own variance. Then

    ICC = r/(r + e),    marginal R² = f/(f + r + e),    conditional R² = (f + r)/(f + r + e).

References
----------
Nakagawa, Johnson and Schielzeth (2017). The coefficient of determination R² and intra-class
correlation coefficient from generalized linear mixed-effects models revisited and expanded. Journal
of the Royal Society Interface 14.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special
from scipy.linalg import block_diag

from regformula.core.fit import Fit
from regformula.core.statistics import Label
from regformula.design.block import times
from regformula.errors import Error, choose
from regformula.inference import random_effects
from regformula.inference.diagnostics.assumptions import Diagnostics, Test, is_binary, pearson_test
from regformula.inference.diagnostics.overdispersion import dispersion_sums, overdispersion_warnings
from regformula.inference.residuals import residuals
from regformula.models.mixed.effects import (
    GeneralisedEffects,
    LevelEffects,
    effects_in,
    mean_over_rows,
)
from regformula.numerics.dense import variance_weights
from regformula.records import named
from regformula.report.layout import METHOD, SummaryLayout
from regformula.report.plots import Plots, canvas
from regformula.report.table import confidence

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# The summary's hint on which answers include the groups' effects.
_POPULATION = (
    "predict(), slopes, means and plots are for the population: a group whose random effects are "
    "0. fittedvalues, resid and predict(groups=True) include each group's effects."
)
_LABELS = {
    **METHOD,
    "family_name": Label("Model Family", "%s", in_glance=False),
    "reml_criterion": Label("REML criterion", "%.4f"),
    "icc": Label("ICC", "%.3f", compared="%.4f"),
    "rsquared_marginal": Label("Marginal R-squared", "%.3f", compared="%.4f", kin="fit"),
    "rsquared_conditional": Label("Conditional R-squared", "%.3f", compared="%.4f", kin="fit"),
}
_SHARES = "icc rsquared_marginal rsquared_conditional"
LINEAR_LAYOUT = SummaryLayout(
    f"model response date nobs method scale {_SHARES} reml_criterion deviance llf aic bic",
    left="response model method date time nobs scale cov",
    right=f"{_SHARES} reml_criterion deviance llf aic bic",
    title="Linear mixed model",
    classic_title="Mixed Linear Model",
    labels=_LABELS,
    hints=(_POPULATION,),
)
GENERALISED_LAYOUT = SummaryLayout(
    f"model family_name link response date nobs method {_SHARES} deviance llf aic bic",
    left="response model family_name link method date time nobs",
    right=f"{_SHARES} deviance llf aic bic cov",
    title="Generalized linear mixed model",
    classic_title="Generalized Linear Mixed Model",
    labels=_LABELS,
    hints=(_POPULATION,),
)
# A caterpillar plot with more levels has no room for their names.
_MOST_NAMED = 50
# One with more than this is thinned.
_MOST_DRAWN = 1000
# The style of reference lines.
_GUIDE: dict[str, Any] = {"color": "grey", "linewidth": 0.8, "zorder": 0}
_REMEDY = 'Use rf.mixedglm with family="negative_binomial", or add a random intercept for each row.'


class _Variances(NamedTuple):
    """f, r and e."""

    fixed: float
    random: float
    residual: float


def _variances(fit: Fit) -> _Variances | None:
    """Return the three parts of the variance, or None if the link gives a row no variance."""
    effects, coef, nobs = effects_in(fit), fit.working.coef, fit.design.nobs
    residual = effects.row_variance(fit)
    if residual is None:
        return None

    centre = mean_over_rows(fit, lambda block: block.dot(coef))
    fixed = mean_over_rows(fit, lambda block: (block.dot(coef) - centre) ** 2) * nobs / (nobs - 1)
    if fit.working.is_separated:
        fixed = np.nan
    return _Variances(
        fixed, mean_over_rows(fit, lambda block: effects.variance(fit, block)), residual
    )


def _icc(fit: Fit) -> float | None:
    parts = fit.once(_variances)
    return None if parts is None else parts.random / (parts.random + parts.residual)


def _rsquared_marginal(fit: Fit) -> float | None:
    parts = fit.once(_variances)
    return None if parts is None else parts.fixed / sum(parts)


def _rsquared_conditional(fit: Fit) -> float | None:
    parts = fit.once(_variances)
    return None if parts is None else (parts.fixed + parts.random) / sum(parts)


def _names(fit: Fit, group: str) -> list[str]:
    """Return statsmodels' names for a group's effects, in which the group's is the intercept's."""
    effects = effects_in(fit)
    prefix = f"{group} " if len(effects.levels) > 1 else ""
    names = [name for component in effects.of_group(group) for name in component.names]
    return [group if name == "Intercept" else prefix + name for name in names]


@named("mixed.cov-re")
def _cov_re(fit: Fit) -> pd.DataFrame:
    effects = effects_in(fit)
    groups = [levels.group for levels in effects.levels]
    names = [name for group in groups for name in _names(fit, group)]
    blocks = [component.covariance for group in groups for component in effects.of_group(group)]
    return pd.DataFrame(block_diag(*blocks), names, names)


def _each_level(fit: Fit) -> Iterator[tuple[Hashable, pd.Index, LevelEffects, int]]:
    """Yield each level's key, the names of its effects, and where to find those."""
    groups = effects_in(fit).levels
    for levels in groups:
        names = pd.Index(_names(fit, levels.group))
        for code, label in enumerate(fit.schema.groups[levels.group]):
            yield label if len(groups) == 1 else (levels.group, label), names, levels, code


@named("mixed.random-effects")
def _random_effects(fit: Fit) -> dict[Hashable, pd.Series]:
    return {
        key: pd.Series(levels.modes[:, code], names, copy=True)
        for key, names, levels, code in _each_level(fit)
    }


@named("mixed.random-effects-cov")
def _random_effects_cov(fit: Fit) -> dict[Hashable, pd.DataFrame]:
    return {
        key: pd.DataFrame(levels.covariances[:, :, code], names, names, copy=True)
        for key, names, levels, code in _each_level(fit)
    }


@named("mixed.fe-params")
def _fe_params(fit: Fit) -> pd.Series:
    return pd.Series(fit.params, fit.names, copy=True)


@named("mixed.bse-fe")
def _bse_fe(fit: Fit) -> pd.Series:
    return pd.Series(fit.bse, fit.names, copy=True)


@named("mixed.df-params")
def df_params(fit: Fit) -> pd.Series | None:
    """Return the degrees of freedom of each coefficient's t, or None if tests use z."""
    if not fit.covariance.use_t:
        return None
    return pd.Series(fit.coefficients.df, fit.names).where(np.isfinite(fit.params))


STATISTICS = {
    "icc": _icc,
    "rsquared_marginal": _rsquared_marginal,
    "rsquared_conditional": _rsquared_conditional,
    "fe_params": _fe_params,
    "bse_fe": _bse_fe,
    "cov_re": _cov_re,
    "random_effects": _random_effects,
    "random_effects_cov": _random_effects_cov,
}


@dataclass(frozen=True)
class MixedDiagnostics(Diagnostics):
    """The one check that holds for rows in groups: that of the dispersion of counts.

    The residuals are from the means that include the groups' effects. Those effects are shrunk, so
    they take fewer degrees of freedom than there are levels.
    """

    def tests(self, fit: Fit, lags: int) -> dict[str, Test]:
        """Return Pearson's test, or raise if the response is not a count."""
        effects = fit.find(GeneralisedEffects)
        if effects is None or (effects.family.is_binomial and is_binary(fit)):
            raise Error(
                "The usual diagnostic tests take the rows as independent, unlike this model. "
                'See plot("diagnostics"), and compare models with rf.anova.'
            )
        squares = times(
            fit.design.held("A mixed model").frequencies, effects.residuals("pearson", fit) ** 2
        )
        chi2 = float(np.nansum(squares))
        return {"Overdispersion": pearson_test(chi2, fit.df_resid - effects.effective_df)}


def overdispersion(fit: Fit) -> list[str]:
    """Return a warning if a Poisson model's counts are clearly overdispersed."""
    effects = fit.require(GeneralisedEffects, "random effects")
    if effects.family.name != "poisson":
        return []
    rows, resid = fit.design.held("A mixed model"), effects.residuals("response", fit)
    weights = variance_weights(rows)
    # A rate times its weight, the exposure, is a count.
    means = times(weights, rows.response - resid)
    sums = dispersion_sums(times(weights, resid), means, rows.frequencies)
    share = (fit.df_resid - effects.effective_df) / fit.design.nobs
    return overdispersion_warnings(sums, share, _REMEDY)


def variance_table(fit: Fit) -> pd.DataFrame:
    """Return a row for each effect, with its correlations to the earlier ones of its term."""
    effects, labels, rows = effects_in(fit), [], []
    widest = max(len(component.names) for component in effects.components)
    for levels in effects.levels:
        size: str | None = f"{levels.modes.shape[1]:,}"
        for component in effects.of_group(levels.group):
            for a, name in enumerate(component.names):
                sizes = [component.covariance[a, a], component.deviations[a]]
                correlations = [*component.correlations[a, :a], *[None] * (widest - 1 - a)]
                labels.append(f"{name} | {levels.group}")
                rows.append([size, *sizes, *correlations])
                size = None
    for entry in effects.own_variances(fit):
        labels.append(entry.group)
        rows.append([None, entry.variance, np.sqrt(entry.variance), *[None] * (widest - 1)])
    headings = ["Groups", "Variance", "Std.Dev.", "Corr.", *[""] * widest][: widest + 2]
    return pd.DataFrame(rows, labels, headings, dtype=object)


def _caterpillar(
    fit: Fit, variable: str | None, by: str | None, ax: Axes | None, alpha: float
) -> Figure:
    """Draw each level's effects with their intervals, in the order of the first effect.

    ``by`` chooses one of the groups, and ``variable`` one of its effects.
    """
    table = random_effects.effects(fit, alpha)
    groups = list(table.index.unique("group"))
    choose("group for by=", by or groups[0], groups)
    panels = [
        (group, name)
        for group in ([by] if by else groups)
        for name in table.loc[group].index.unique("term")
    ]
    if variable is not None:
        choose("random effect", variable, dict.fromkeys(name for _, name in panels))
        panels = [(group, name) for group, name in panels if name == variable]
    if ax is not None and len(panels) > 1:
        raise Error("Each effect has a panel. To use ax=, choose one with variable= and by=.")
    if ax is None:
        tallest = max(len(table.loc[panel]) for panel in panels)
        size = (0.8 + 3.4 * len(panels), 1.4 + 0.19 * min(max(tallest, 10), _MOST_NAMED))
        grid = canvas.axes(1, len(panels), size, layout="constrained", squeeze=False)[0]
    orders: dict[str, Any] = {}
    for panel, (group, name) in zip(grid if ax is None else [ax], panels, strict=True):
        effects = table.loc[group, name]
        order = orders.setdefault(group, np.argsort(effects["estimate"].to_numpy(), kind="stable"))
        shown = effects.iloc[order[:: math.ceil(len(order) / _MOST_DRAWN)]]
        places, is_named = np.arange(len(shown)), len(order) <= _MOST_NAMED
        panel.axvline(0, **_GUIDE)
        panel.hlines(places, shown["conf_low"], shown["conf_high"], lw=1.5 if is_named else 0.3)
        panel.plot(shown["estimate"].to_numpy(), places, "o", markersize=4 if is_named else 1)
        panel.set_yticks([])
        if is_named:
            panel.set_yticks(places, [canvas.literal(label) for label in shown.index])
        thinned = f" ({len(shown):,} of {len(order):,} levels)" if len(shown) < len(order) else ""
        panel.set_xlabel(f"{canvas.literal(name)}, with {confidence(alpha)} interval")
        panel.set_ylabel(canvas.literal(group) + thinned)
    return canvas.figure_of(panel)


def _diagnostics(
    fit: Fit, variable: str | None, by: str | None, ax: Axes | None, alpha: float
) -> Figure:
    """Draw the residuals within groups against the fitted values, and against normal quantiles."""
    if variable or by or ax is not None:
        raise Error("The diagnostics have two panels, and take no variable=, by= or ax=.")
    resid = residuals(fit, "pearson")
    fitted = fit.design.response - residuals(fit, "response")
    quantiles = special.ndtri((np.argsort(np.argsort(resid)) + 0.5) / len(resid))
    rows, style = canvas.some_rows(len(resid)), canvas.dots(len(resid))
    left, right = canvas.axes(1, 2, size=(9.6, 4.2))
    left.scatter(fitted[rows], resid[rows], **style)
    left.axhline(0, **_GUIDE)
    with_effects = ", with the groups' effects" if fit.design.parts else ""
    left.set(xlabel=f"Fitted values{with_effects}", ylabel="Pearson residuals")
    right.scatter(quantiles[rows], resid[rows], **style)
    right.axline((0, 0), slope=resid.std(), **_GUIDE)
    right.set(xlabel="Normal quantiles")
    canvas.say_if_sampled(right, len(resid))
    return canvas.figure_of(left)


PLOTS = Plots({"groups": _caterpillar, "diagnostics": _diagnostics})
# How a fit with no random terms is shown.
OF_GLS = (
    SummaryLayout(
        "model response date nobs method scale reml_criterion deviance llf aic bic",
        left="response model method date time cov",
        right="nobs scale reml_criterion deviance llf aic bic",
        title="Generalized least squares",
        classic_title="GLS",
        labels={name: _LABELS[name] for name in ("method", "reml_criterion")},
    ),
    Plots({"diagnostics": _diagnostics}),
)
