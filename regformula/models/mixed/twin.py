"""A linear mixed model as statsmodels' MixedLM, for ``validate`` and ``to_statsmodels``.

MixedLM splits the rows into independent groups. Within each it has one set of correlated effects,
and any number of "variance components": sets of effects that share one variance.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from regformula.compat.twins import Departure, Recipe, rows_of
from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.errors import Error
from regformula.models.mixed.effects import Component, effects_in
from regformula.models.mixed.structure import Partition

# Crossed effects make all rows one group, and past this many rows MixedLM takes minutes.
_MOST_CROSSED_ROWS = 1_000
# Past this condition number it fails on the effects' own columns, and gets an equivalent basis.
_ILL_CONDITIONED = 1e3
# statsmodels' defaults stop too early for a comparison of digits.
_TOLERANCES = {"xtol": 1e-9, "ftol": 1e-14}


def mixed_lm(fit: Fit) -> Recipe:
    """Use MixedLM, whose optimisers stop after about five digits."""
    if fit.schema.inputs.weightings:
        raise Error("statsmodels' MixedLM takes no weights, so it cannot fit this model.")
    response, reml = fit.design.response - fit.design.offset, fit.statistic("reml")

    def run(model: Any) -> Any:
        rough = model.fit(reml=reml)
        return model.fit(rough.params_object, reml, method="powell", **_TOLERANCES)

    measures = ("scale", "llf", "aic")
    reason = (
        "as in lme4, errors take the variances as known and tests have Satterthwaite's degrees "
        "of freedom, where statsmodels inverts the joint Hessian and uses the normal"
    )
    departures = [Departure(reason, ("bse", "pvalues"))]
    if any(term.root.shape[1] < len(term.names) for term in effects_in(fit).components):
        reason = "the fit is singular, and statsmodels may stop short of the boundary"
        departures.append(Departure(reason, measures))
    return Recipe(
        _OnArrays(),
        response,
        run,
        _random_effects(fit),
        standardised=(response - fit.design.basis.shift.response, 1.0),
        departures=departures,
        digits=4,
        measures=measures,
    )


class _OnArrays:
    """Makes a MixedLM whose random effects are arrays, even if its fixed ones are a formula."""

    def __call__(self, *arrays: Any, **keywords: Any) -> Any:
        from statsmodels.regression.mixed_linear_model import MixedLM

        return MixedLM(*arrays, **keywords)

    def from_formula(self, formula: str, frame: pd.DataFrame, **keywords: Any) -> Any:
        from statsmodels.regression.mixed_linear_model import MixedLM

        # MixedLM's own from_formula would build the random effects from formulas too.
        inherited: Any = super(MixedLM, MixedLM)
        return inherited.from_formula(formula, frame, **keywords)


def _random_effects(fit: Fit) -> dict[str, Any]:
    """Return the groups, their correlated effects, and the variance components."""
    from statsmodels.regression.mixed_linear_model import VCSpec

    design, others = fit.design, list(effects_in(fit).components)
    arguments: dict[str, Any] = {"groups": np.zeros(len(design.index), dtype=int)}
    if (outermost := _outermost(fit, others)) is not None:
        others.remove(outermost)
        labels = fit.schema.groups[outermost.group].to_flat_index().to_numpy()
        names = [outermost.group if n == "Intercept" else n for n in outermost.names]
        arguments["groups"] = labels[design.group(outermost.group)]
        columns = outermost.columns(design, rows_of(fit)).T
        if np.linalg.cond(columns) > _ILL_CONDITIONED:
            columns = np.linalg.qr(columns).Q * np.sqrt(len(columns))
            names = [f"{name} (standardised)" for name in names]
        arguments["exog_re"] = pd.DataFrame(columns, design.index, names)
    elif len(design.index) > _MOST_CROSSED_ROWS:
        raise Error(
            "statsmodels' MixedLM is too slow for crossed groups in more than "
            f"{_MOST_CROSSED_ROWS:,} rows. Try it on a subset."
        )
    if others:
        groups = pd.Series(arguments["groups"]).groupby(arguments["groups"]).indices
        matrices = [_dummies(fit, term, list(groups.values())) for term in others]
        headings = [[list(map(str, range(m.shape[1]))) for m in term] for term in matrices]
        arguments["exog_vc"] = VCSpec([term.label for term in others], headings, matrices)
    return arguments


def _outermost(fit: Fit, terms: list[Component]) -> Component | None:
    """Return the widest of the terms whose levels contain those of all others, if there is one."""
    sizes = {name: len(labels) for name, labels in fit.schema.groups.items()}
    levels = {name: Partition(fit.design.group(name), size) for name, size in sizes.items()}
    outer = [t for t in terms if all(p.is_nested_in(levels[t.group]) for p in levels.values())]
    return max(outer, key=lambda term: len(term.names), default=None)


def _dummies(fit: Fit, term: Component, groups: list[Array]) -> list[Array]:
    """Return a term's columns of Z within each group of rows."""
    if len(term.names) > 1:
        raise Error(
            f"statsmodels' MixedLM cannot fit {term.label} beside these other terms: it has one "
            "set of correlated effects, for the outermost groups."
        )
    codes = fit.design.group(term.group)
    column = term.columns(fit.design, rows_of(fit)).T
    return [column[rows] * (codes[rows, None] == np.unique(codes[rows])) for rows in groups]
