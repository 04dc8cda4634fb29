"""A fit beside statsmodels' fit of the same model, with the digits that agree."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from regformula.compat import twins
from regformula.compat.counterpart import Built, Counterpart, leading_estimates, quietly
from regformula.compat.twins import Departure, Recipe, Twin
from regformula.core.capabilities import Scores
from regformula.core.fit import Fit
from regformula.core.working import LinearPredictor
from regformula.data.values import Array
from regformula.numerics.factorization import factorize
from regformula.numerics.glm.families import family_of
from regformula.numerics.linear_algebra import quadratic_forms
from regformula.report.report import Report
from regformula.report.table import Table

# Past this condition number, statsmodels may lose digits on the raw columns.
_ILL_CONDITIONED = 1e4
# The families that a plug-in with some link may be the maximum-likelihood fit of.
_FAMILIES_BY_LINK = {
    "log": ("poisson", "quasipoisson", "gamma", "inverse_gaussian", "gaussian"),
    "inverse": ("gamma", "inverse_gaussian", "gaussian"),
    "inverse_squared": ("inverse_gaussian",),
    "sqrt": ("poisson", "gamma", "gaussian"),
}
# Differences of larger numbers, whose own digits mean little when they are near zero.
_FLOORS = {"llf": 1.0, "aic": 1.0, "rsquared": 1e-3, "rsquared_adj": 1e-3, "fvalue": 1e-3}
# The least size of the scores, as a share of the response's, that a check is measured against.
_PERFECT = 1e-6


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
    fit.require_covariance("standard errors to validate")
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


def _row(check: Agreement) -> list[str]:
    digits = "" if np.isnan(check.digits) else f"{check.digits:.1f}"
    return [check.name, f"{check.ours:.10g}", f"{check.theirs:.10g}", digits, check.verdict]


@dataclass(frozen=True)
class Agreement:
    """One quantity. It is measured against ``floor`` where it is smaller than that."""

    name: str
    ours: float
    theirs: float
    floor: float = 0.0
    is_departure: bool = False
    needed: int = Recipe.digits

    @property
    def digits(self) -> float:
        """The number of significant digits that agree."""
        if self.ours == self.theirs:
            return 16.0
        if not math.isfinite(self.ours - self.theirs):
            return math.nan
        size = max(abs(self.ours), abs(self.theirs), self.floor)
        return min(16.0, max(0.0, -math.log10(abs(self.ours - self.theirs) / size)))

    @property
    def verdict(self) -> str:
        """Whether it agrees, departs on purpose, or differs."""
        return (
            "ok" if self.digits >= self.needed else "departure" if self.is_departure else "DIFFERS"
        )


def checks(fit: Fit, formula: str) -> tuple[list[Agreement], list[str]]:
    """Return the comparisons, and notes on how they were made."""
    fit.design.held("validate()")
    with quietly():
        # Only a plain coefficient for each column leaves a twin to be guessed.
        if fit.find(Twin) or fit.estimate.working is not None:
            return _Comparison(fit).run(formula)
        return _against_likely_twins(fit, formula)


def _against_likely_twins(fit: Fit, formula: str) -> tuple[list[Agreement], list[str]]:
    """Compare a plug-in with the maximum-likelihood fit of each family that suits its link."""
    likely = {"gaussian": Twin(twins.least_squares)}
    if fit.link.name != "identity":
        names = _FAMILIES_BY_LINK.get(fit.link.name, ("binomial", "quasibinomial"))
        families = [family_of(name)[0] for name in names]
        is_positive = fit.design.response.min() > 0
        likely = {
            f.name: Twin(partial(twins.glm, family=f))
            for f in families
            if is_positive or not f.is_open
        }
    outcomes = {name: _Comparison(fit, twin).run(formula) for name, twin in likely.items()}

    def agreement(name: str) -> float:
        return float(np.nanmean([min(check.digits, check.needed) for check in outcomes[name][0]]))

    nearest = max(outcomes, key=agreement)
    found, (how, *notes) = outcomes[nearest]
    note = f"{fit.name} is compared with a {nearest} model."
    if any(check.verdict == "DIFFERS" for check in found):
        note += " If it is meant to be another, validate() cannot judge it; see check_estimator."
    return found, [how, note, *notes]


class _Comparison:
    """One comparison of a fit with its twin.

    Attributes
    ----------
    fit : Fit
        Ours; with the classical covariance, if statsmodels has no equal of its own.
    """

    def __init__(self, fit: Fit, twin: Twin | None = None) -> None:
        self.fit, self.main, self.counterpart = fit, fit.working.main, Counterpart(fit, twin)
        self.recipe = self.counterpart.recipe
        self.departures = list(self.recipe.departures)
        if self.main.is_separated:
            reason = "separated terms are infinite, so their rows are left out"
            self.departures.append(Departure(reason, skipped=("aic", "df_resid")))
        if self.main.absorbs:
            reason = "the columns are within the absorbed factors, where the scores average zero"
            skipped = ("rsquared", "rsquared_adj", "fvalue", "aic")
            self.departures.append(Departure(reason, skipped=skipped))
        if self.main.null:
            self._depart("aliased columns are NaN and left out, where statsmodels shares an effect")
        if fit.design.table.tally.weightless:
            self._depart("rows of zero weight are not counted, so statsmodels did not get them")
        if fit.schema.event:
            self._depart(
                f"the event is {fit.schema.event}, where statsmodels takes the first level"
            )
        if fit.is_perfect:
            reason = "the fit is perfect, so its tests are NaN rather than of rounding error"
            self.departures.append(Departure(reason, ("bse", *self.recipe.measures[1:])))
        arguments, covariance = self.counterpart.covariance_arguments(), fit.covariance
        if arguments is None:
            self._depart(
                f"our standard errors are {covariance.description}. statsmodels has no equal of "
                "them for this fit, so the classical ones are checked"
            )
            self.fit = replace(
                fit, covariance=replace(fit.own_covariance(), use_t=covariance.use_t)
            )
        elif arguments and covariance.use_t:
            self._depart("tests use t, so statsmodels was given use_t=True")
        if arguments and np.ndim(fit.coefficients.df) and covariance.shares:
            self._depart(
                "few clusters bear on some coefficients, whose tests have fewer degrees of "
                "freedom, so the usual tests are checked"
            )
        self.fit = replace(self.fit, covariance=replace(self.fit.covariance, shares=()))
        self.arguments = arguments or {}

    def _depart(self, reason: str) -> None:
        self.departures.append(Departure(reason))

    def run(self, formula: str) -> tuple[list[Agreement], list[str]]:
        """Compare through the formula where that is possible, and else on our own columns."""
        working, built = self.fit.working, self.counterpart.from_formula(formula)
        can_standardise = len(working.predictors) == 1 and working.jacobian is None
        found = built if isinstance(built, str) else self._on_raw_columns(built, can_standardise)
        how = "statsmodels read the formula, with patsy"
        if isinstance(found, str) and can_standardise:
            how = f"statsmodels was run on our design matrix, standardised: {found}"
            found = self._on_standardised_columns()
        elif isinstance(found, str):
            how = f"statsmodels was run on our design matrix: {found}"
            found = self._checks_of(self.counterpart.on_columns())
        needed = self.recipe.digits
        notes = [f"{how}. Agreement means {needed} digits or more."]
        notes += dict.fromkeys(f"Departure: {departure.reason}." for departure in self.departures)
        return [replace(check, needed=needed) for check in found], notes

    def _checks_of(self, built: Built) -> list[Agreement]:
        results = self.recipe.run(built.model, **self.arguments)
        params, cov = self.counterpart.estimates(results, built.columns)
        return self._coefficients(results, params, cov.diagonal()) + self._measures(results)

    def _on_raw_columns(self, built: Built, can_standardise: bool) -> list[Agreement] | str:
        """Return the checks, or the reason to make them on standardised columns instead."""
        if not can_standardise:
            return self._checks_of(built)
        try:
            found = self._checks_of(built)
        except (ValueError, np.linalg.LinAlgError):
            return "it fails on the raw columns"
        if any(check.verdict == "DIFFERS" for check in found):
            columns = np.column_stack([built.model.exog, built.model.endog])
            if np.linalg.cond(columns) > _ILL_CONDITIONED:
                return "the raw columns are so ill-conditioned that it may lose digits"
        return found

    def _on_standardised_columns(self) -> list[Agreement]:
        """Return the checks on orthonormal columns, whose estimates map back to ours."""
        fit = self.fit
        design, predictor, root = fit.design, self.main, fit.working.root
        if root is None:
            factors = factorize(design.shifted())
            design, root = factors.design, factors.root
            predictor = LinearPredictor(design.basis, null=factors.null)
        balance = [self._balance()] if self.main.absorbs else []
        if not len(root):
            return balance
        matrix = design.dot(root)
        response, unit = self.recipe.standardised or (self.recipe.response, 1.0)
        sizes = np.sqrt(np.mean(matrix[self.counterpart.used] ** 2, axis=0))
        model = self.counterpart.on_arrays(response, matrix / sizes)
        results = self.recipe.run(model, **self.arguments)
        to_raw = predictor.to_raw(root / sizes) * unit
        coef, cov = leading_estimates(results, len(root))
        params = to_raw @ coef + fit.working.origin
        variances = quadratic_forms(cov, to_raw)
        return self._coefficients(results, params, variances) + self._measures(results) + balance

    def _balance(self) -> Agreement:
        """Check the effects of absorbed factors, which statsmodels is handed ready-made."""
        fit, scores = self.fit, self.fit.require(Scores, "scores")
        values = fit.design.collect(lambda block: scores.weights(fit, block)).ravel()
        rows = self.counterpart.rows
        means = [
            np.bincount(codes, values * rows.multipliers.get(term, 1)) / np.bincount(codes).clip(1)
            for term, codes in enumerate(rows.cells)
        ]
        # In a perfect fit the scores are rounding error, which is on the scale of the response.
        size = float(np.std(values)) + _PERFECT * float(np.linalg.norm(fit.design.response))
        return Agreement("largest mean score", max(np.abs(m).max() for m in means), 0.0, size)

    def _is_excused(self, name: str) -> bool:
        return any(name in departure.excused for departure in self.departures)

    def _coefficients(self, results: Any, params: Array, variances: Array) -> list[Agreement]:
        fit = self.fit
        df = getattr(results, "df_resid_inference", getattr(results, "df_resid", np.inf))
        errors = np.sqrt(variances[fit.shown])
        theirs = replace(fit.coefficients, values=params[fit.shown], errors=errors, df=df)
        is_degenerate = any(p.null or p.is_separated for p in fit.working.predictors)
        found, largest = [], np.abs(fit.params[np.isfinite(fit.params)]).max(initial=0)
        rows = zip(fit.names, fit.coefficients.columns(0.05), theirs.columns(0.05), strict=True)
        for name, (value, error, _, p, *_), (other, other_error, _, other_p, *_) in rows:
            if is_degenerate and not np.isfinite(value):
                continue
            no_error = self._is_excused("bse") or bool(np.isnan([error, other_error]).all())
            floor = largest if fit.is_perfect else other_error
            found += [
                Agreement(f"params[{name}]", value, other, floor, self._is_excused("params")),
                Agreement(f"bse[{name}]", error, other_error, 0.0, no_error),
                Agreement(
                    f"pvalues[{name}]", p, other_p, 0.1, no_error or self._is_excused("pvalues")
                ),
            ]
        return found

    def _measures(self, results: Any) -> list[Agreement]:
        # Where statsmodels fitted other rows or other columns, some are of another model.
        skipped = {name for departure in self.departures for name in departure.skipped}
        found = []
        for name in self.recipe.measures:
            ours = None if name in skipped else self.fit.statistic(name)
            is_excused = self._is_excused(name)
            if ours is None or not (np.isfinite(ours) or is_excused):
                continue
            if not np.isnan(theirs := float(np.squeeze(getattr(results, name, np.nan)))):
                found.append(
                    Agreement(name, float(ours), theirs, _FLOORS.get(name, 0.0), is_excused)
                )
        return found
