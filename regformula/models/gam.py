"""Generalised additive models: g(μ) = Xβ + Σ fⱼ(xⱼ), with a penalty on the roughness of each fⱼ.

With the information G and the penalty S at the chosen smoothing parameters, the covariance is the
Bayesian φ(G + S)⁻¹, whose intervals allow for the bias of smoothing. The dispersion φ is Pearson's,
with Fletcher's (2012) correction. See Wood (2017), Generalized Additive Models, chapter 6.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Unpack

import numpy as np
import pandas as pd

from regformula.core.capabilities import (
    Capability,
    Cautions,
    Deviance,
    Lacks,
    NewObservations,
    OwnCovariance,
    Penalised,
    Profile,
    Residuals,
)
from regformula.core.fit import ROW_OPTIONS, Estimate, Fit
from regformula.core.losses import HeldOutDeviance
from regformula.core.quantities import ratio
from regformula.core.statistics import Label
from regformula.core.working import LinearPredictor, Working
from regformula.data.threads import serial_blas
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.design.request import Needs
from regformula.design.smooths import Penalty, smooth_functions
from regformula.errors import Error, choose
from regformula.expressions.operations import whole_number
from regformula.formula.terms import Formula
from regformula.inference.smooth_tests import basis_size_remarks, smooth_table
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.glm.capabilities import (
    Distribution,
    GLMScores,
    dispersion_tally,
    overdispersion_cautions,
    residuals_of,
    statistics_of,
)
from regformula.models.glm.estimator import (
    conventions_of,
    glm_of,
    may_be_overdispersed,
    pearson_dispersion,
)
from regformula.models.linear.least_squares import perfect_fit
from regformula.numerics.glm.families import Family
from regformula.numerics.links import Link
from regformula.numerics.penalised import PenalisedOptimum, PenalisedSearch
from regformula.report.layout import METHOD, SummaryLayout
from regformula.report.table import statistic

# mgcv's name for GCV, "GCV.Cp", is accepted too.
_METHODS = ("REML", "GCV")
# Fletcher's correction raises the dispersion by no more than this factor.
_LARGEST_CORRECTION = 10.0
# A penalty may differ from its transpose by this share of its largest entry.
_ASYMMETRY = 1e-8
_LAYOUT = SummaryLayout(
    "model family_name link response date nobs method df_model df_resid rsquared_adj "
    "deviance_explained aic llf scale",
    left="response model family_name link method date time cov",
    right="nobs df_resid df_model rsquared_adj deviance_explained llf aic scale",
    title="Generalized additive model",
    classic_title="Generalized Additive Model",
    labels={
        **METHOD,
        "family_name": Label("Model Family", "%s", in_glance=False),
        "df_model": Label("Df Model", "%.2f"),
        "df_resid": Label("Df Residuals", "%.2f"),
        "deviance_explained": Label("Deviance explained", "%.3f", compared="%.4f", kin="fit"),
    },
)
_NO_RATIO = (
    "A penalised fit has no likelihood-ratio test. smooths() tests each smooth term, and "
    "rf.compare shows each model's AIC."
)
_NO_PROFILE = "A penalised fit has no profile intervals. The usual ones allow for smoothing."


@model_function
def gam(
    formula: str,
    data: object,
    family: object = "gaussian",
    link: object = None,
    alpha: float | None = None,
    var_power: float | None = None,
    **options: Unpack[Options],
) -> Model:
    """Make a generalised additive model, whose curves are as smooth as the data suggest.

    The formula takes mgcv's ``s(x)``, ``s(x, z)``, ``te(x, z)`` and ``ti(x, z)``, with ``k=``,
    ``by=``, ``fx=``, and for ``bs=`` one of "tp", "ts", "cr", "cs", "cc" and "re".
    ``fit`` takes ``method="REML"`` or ``"GCV"``, and ``select=True`` to let terms shrink to zero.

    Parameters
    ----------
    formula, data
    family, link, alpha, var_power
        As for `glm`.
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> penguins = rf.datasets.load("penguins")
    >>> res = rf.gam("body_mass_g ~ sex + s(flipper_length_mm)", penguins).fit()
    >>> res.smooths()["edf"].round(1).to_dict()
    {'s(flipper_length_mm)': 5.6}
    """
    return make_model(formula, data, GAM.of(family, link, alpha, var_power), options)


def penalize(
    design: Design,
    penalties: Sequence[Penalty],
    family: object = "gaussian",
    link: object = None,
    method: str = "REML",
) -> Estimate:
    """Fit a GLM with penalties, and choose the weight of each. This is for estimators to call.

    Parameters
    ----------
    design : Design
    penalties : sequence of Penalty
        Such as ``design.penalties``, which the smooth terms supply, and any of your own.
    family, link
        As for `glm`.
    method : {"REML", "GCV"}
    """
    for penalty in penalties:
        columns, shape = set(penalty.columns), np.shape(penalty.matrix)
        if shape != (len(columns),) * 2 or not columns <= set(range(len(design.names))):
            raise Error(
                f"The penalty {penalty.label!r} needs distinct positions among the design's "
                f"{len(design.names)} columns, and a square matrix with a row for each."
            )
        rounding = _ASYMMETRY * np.abs(penalty.matrix).max()
        if not np.allclose(penalty.matrix, np.transpose(penalty.matrix), rtol=0, atol=rounding):
            raise Error(
                f"The matrix of the penalty {penalty.label!r} must be finite and symmetric."
            )
    as_floats = [replace(p, matrix=np.asarray(p.matrix, dtype=float)) for p in penalties]
    return GAM.of(family, link).estimate(design, as_floats, method)


@dataclass(frozen=True)
class GAM:
    """A GLM whose terms may supply penalties."""

    family: Family
    link: Link
    estimates_alpha: bool = False

    supports = ROW_OPTIONS | {"penalties"}

    @classmethod
    def of(
        cls, family: object, link: object, alpha: float | None = None, power: float | None = None
    ) -> GAM:
        """Return the model of a family and link, as `glm` takes them."""
        plain = glm_of(family, link, alpha, power)
        return cls(plain.family, plain.link, plain.estimates_alpha)

    def needs(self, formula: Formula) -> Needs:
        """Return the needs: a binomial response may be successes and failures."""
        return Needs(formula, self.family.response_kind)

    def fit(
        self, design: Design, method: str = "REML", select: bool = False, maxiter: int = 200
    ) -> Estimate:
        """Estimate the model. ``select`` also penalises what each smooth leaves unpenalised."""
        choose("value for select=", select, [False, True])
        penalties = design.penalties
        for function in smooth_functions(design.schema, design.layout) if select else ():
            if function.term.penalties:
                is_free = sum(matrix.diagonal() for matrix in function.term.penalties) == 0
                if free := np.array(function.columns)[is_free].tolist():
                    penalties.append(Penalty(function.label, free, np.eye(len(free))))
        return self.estimate(design, penalties, method, maxiter)

    def estimate(
        self, design: Design, penalties: Sequence[Penalty], method: str, maxiter: int = 200
    ) -> Estimate:
        """Return the estimate under some penalties."""
        method = str(method).upper().removesuffix(".CP")
        choose("method", method, _METHODS)
        if self.estimates_alpha and method != "REML":
            raise Error('GCV cannot estimate alpha. Give alpha=, or use method="REML".')
        maxiter = whole_number(maxiter, "maxiter", 1, 10**6)
        search = PenalisedSearch(
            self.family, self.link, method == "REML", self.estimates_alpha, maxiter
        )
        with serial_blas():
            optimum = search.run(design, penalties)
            estimate = self._estimate(optimum, method)
            fit = Fit.of(_Known(estimate), optimum.design)
            notes, warnings = basis_size_remarks(fit)
        return replace(
            estimate, notes=[*estimate.notes, *notes], warnings=[*estimate.warnings, *warnings]
        )

    def _estimate(self, optimum: PenalisedOptimum, method: str) -> Estimate:
        design, family, root = optimum.design, optimum.family, optimum.root
        distribution, bread = Distribution(family, self.link), root @ root.T
        edf = np.zeros(len(design.layout.names))
        edf[design.basis.kept] = (bread * optimum.information).sum(axis=1)
        df_resid = design.nobs - edf.sum()
        predictor = LinearPredictor(design.basis, null=optimum.null)
        working = Working.of([predictor], optimum.coef, bread, root=root)
        if family.has_scale:
            working = replace(working, scale=_scale(distribution, working, optimum, df_resid))
        functions = smooth_functions(design.schema, design.layout)
        hidden = {column for function in functions for column in function.columns}
        statistics = _statistics(distribution, optimum) | {
            "method": method,
            "k_params": edf.sum() + self.estimates_alpha,
            "smooths": smooth_table if functions else None,
        }
        notes, warnings = self._notes(family), _missing_main_effects(design)
        if not working.scale > 0:
            warnings.append(perfect_fit(df_resid, is_constant=False))
        estimate = Estimate.of(
            working,
            df_resid,
            link=self.link,
            use_t=family.has_scale,
            name="GAM",
            statistics=statistics,
            notes=notes,
            warnings=warnings,
            tables={"Smooth terms": _printed_table} if functions else {},
            capabilities=self._capabilities(distribution, optimum),
            shown=[i for i in range(len(edf)) if i not in hidden],
            effective_df=edf,
            conventions=conventions_of(family, design.schema),
            own_covariance=OwnCovariance(
                "Bayesian", "Bayesian, and allow for the bias of smoothing"
            ),
        )
        if optimum.null and hidden.issuperset(optimum.null.columns.tolist()):
            # Nested smooths share their straight lines. The user has nothing to correct, so a note
            # replaces the warning of aliased columns, which is the last one.
            shared = [f.label for f in functions if np.isin(f.columns, optimum.null.columns).any()]
            note = f"What earlier terms already span is left out of {', '.join(shared)}."
            estimate = replace(estimate, warnings=estimate.warnings[:-1], notes=[*notes, note])
        return estimate

    def _notes(self, family: Family) -> list[str]:
        if family.alpha is None:
            return []
        how = "estimated by REML" if self.estimates_alpha else "given"
        return [f"The variance is mu + alpha * mu^2, with alpha = {family.alpha:.6g} ({how})."]

    def _capabilities(
        self, distribution: Distribution, optimum: PenalisedOptimum
    ) -> list[Capability]:
        family, schema = distribution.family, optimum.design.schema
        capabilities: list[Capability] = [
            _LAYOUT,
            Penalised(optimum.information, optimum.penalty),
            residuals_of(distribution),
            GLMScores(distribution),
            HeldOutDeviance.of_fit(family, self.link, self.estimates_alpha),
            Lacks(Deviance, _NO_RATIO),
            Lacks(Profile, _NO_PROFILE),
        ]
        if (family.name, self.link.name) == ("gaussian", "identity"):
            capabilities.append(NewObservations())
        if may_be_overdispersed(family, schema):
            capabilities.append(Cautions(partial(_overdispersion, distribution)))
        return capabilities


@dataclass(frozen=True)
class _Known:
    """An estimator that returns a finished estimate, so that `Fit.of` can join it to its rows."""

    estimate: Estimate

    def fit(self, design: Design) -> Estimate:
        return self.estimate


def _statistics(distribution: Distribution, optimum: PenalisedOptimum) -> dict[str, Any]:
    """Return a GLM's statistics, with mgcv's measures of fit in place of the likelihood ratio's."""
    return statistics_of(distribution) | {
        "deviance": optimum.deviance,
        "iterations": optimum.iterations,
        "converged": True,
        "alpha": optimum.family.alpha,
        "var_power": optimum.family.var_power,
        "family_name": optimum.family.title,
        "deviance_explained": _deviance_explained,
        "rsquared_adj": _rsquared_adj,
        "llr": None,
        "prsquared": None,
    }


def _scale(
    distribution: Distribution, working: Working, optimum: PenalisedOptimum, df_resid: float
) -> float:
    """Return Pearson's dispersion over 1 + s, where s is the mean of (y - μ) V'(μ) / V(μ)."""
    family, design = distribution.family, optimum.design
    # A Gaussian fit takes one iteration only if the cross-products gave an accurate sum of squares.
    if family.name == "gaussian" and optimum.iterations == 1 and optimum.deviance > 0 < df_resid:
        return optimum.deviance / df_resid

    def skewness(block: Block) -> float:
        at = distribution.at(working, block)
        terms = at.over_variance(at.residual * family.variance_slope(at.mean))
        return float(np.sum(times(block.rows.repeats, terms)))

    divisor = max(1 + design.reduce(skewness) / design.nobs, 1 / _LARGEST_CORRECTION)
    return float(pearson_dispersion(distribution, working, design, df_resid) / divisor)


def _overdispersion(distribution: Distribution, fit: Fit) -> list[str]:
    """Warn as a GLM does, from a pass over the rows."""
    sums = fit.design.reduce(lambda b: dispersion_tally(b, distribution.at(fit.working, b)))
    return overdispersion_cautions(distribution.family, sums, fit)


def _missing_main_effects(design: Design) -> list[str]:
    """Warn of each ``by`` factor that has no term of its own, since its curves are centred."""
    layout, factors = design.layout, design.schema.inputs.factors
    plain = [group for group in layout.groups if not group.monomial]
    present = [set(factors[factor].node.columns) for g in plain for factor, _ in g.codings]
    functions = smooth_functions(design.schema, layout)
    needed = [factors[i] for f in functions if f.term.variables for i in f.term.factors]
    return [
        f"The curves by {item.label} are each centred, so its levels cannot differ in height. Add "
        f"{item.label} as a term."
        for item in dict.fromkeys(needed)
        if set(item.node.columns) not in present
    ]


def _deviance_explained(fit: Fit) -> float:
    return 1 - ratio(fit.statistic("deviance"), fit.statistic("null_deviance"))


def _rsquared_adj(fit: Fit) -> float:
    """Return 1 less the ratio of the weighted variances of the residuals and of the response."""
    design, y = fit.design, fit.design.response
    weights = design.weights
    residuals = fit.require(Residuals, "residuals").kinds["response"](fit)
    total = weights @ (y - np.average(y, weights=weights)) ** 2 / (design.nobs - 1)
    return 1 - ratio(ratio(weights @ residuals**2, fit.df_resid), total)


def _printed_table(fit: Fit) -> pd.DataFrame:
    table: pd.DataFrame = fit.statistic("smooths")
    return table.assign(p_value=[statistic(p, "%.4f") for p in table["p_value"]])
