"""Choose a model's terms one step at a time, as R's ``step`` does.

A term with df coefficients is worth having if it lowers -2ℓ by more than k df, where k is 2 for
AIC and log n for BIC. That fall is a χ² only under the model's own variances. So under a robust
covariance the χ² that has the p-value of the term's Wald test takes its place, and noise is kept
as often as ever: about 16% of the time by AIC.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from regformula.core.capabilities import Comparisons
from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.errors import Error, RegressionWarning, choose, count
from regformula.formula.terms import Term, term_label
from regformula.inference.hypotheses.anova import (
    check_smaller_models_have_rows,
    has_sums_of_squares,
    term_test,
)
from regformula.inference.hypotheses.nesting import likelihood_ratio, shares_dispersion
from regformula.inference.hypotheses.terms import constituents
from regformula.interface.specification import Specification, declared_needs
from regformula.numerics.linear_algebra import is_positive_definite, standardised

# A term that changes the criterion by less than this, as an aliased one does, is not worth having.
_TIE = 1e-7
# With more moves than this to choose from, only those that Wald's test finds promising are fitted.
_MOST_MOVES_TO_FIT = 15
# Outside least squares, a likelihood ratio is taken to be within this factor of Wald's statistic.
_WALD_MARGIN = 2.0
# Wald's statistic says little of a model that it finds this much worse than the full one, per df.
_FAR_FROM_FULL = 3.0


def step(
    model: Specification, fit: Fit, criterion: str, direction: str, options: Mapping[str, Any]
) -> tuple[Specification, Callable[[Fit], Fit]]:
    """Return the chosen model, and a function that adds to its fit how it was chosen.

    ``options`` are the arguments of ``model.fit`` that gave the fit.
    """
    choose("criterion", criterion, ["aic", "bic"])
    choose("direction", direction, ["backward", "both", "forward"])
    fit.design.held("step()")
    fit.working.require_terms("step()")
    check_smaller_models_have_rows(fit)
    # A smaller model could use rows that the full one dropped, and its criterion would not compare.
    has_dropped = bool(fit.design.table.tally.missing)
    search = _Search(model.on_rows(fit.design) if has_dropped else model, fit, criterion, options)
    chosen = frozenset() if direction == "forward" else frozenset(search.terms)
    if not chosen and () not in search.formula.terms:
        raise Error('With no intercept there is no model to start from. Use direction="both".')
    name = f"Wald {criterion.upper()}" if search.is_robust else criterion.upper()
    value = search.start(chosen)
    # Wald's tests and dispersions change from model to model, so a search could go in circles.
    path, visited = {"Start": value}, {chosen}
    while move := search.best_move(chosen, direction, visited):
        term, change = move
        sign = "-" if term in chosen else "+"
        chosen, value = chosen ^ {term}, value + change
        path[f"{len(path)}: {sign} {term_label(term)}"] = value
        visited.add(chosen)
    table = pd.DataFrame({name: path})
    notes = [
        *(fit.design.table.tally.notes if has_dropped else ()),
        f"The terms were chosen stepwise by {name}, on the "
        f"{count(fit.design.table.tally.rows, 'row')} of the full model. Tests and intervals do "
        "not allow for that choice, and so are too confident.",
    ]

    def with_history(final: Fit) -> Fit:
        estimate = replace(
            final.estimate,
            notes=[*final.estimate.notes, *notes],
            tables={**final.estimate.tables, "Step": table},
            statistics={**final.estimate.statistics, "steps": table},
        )
        return replace(final, estimate=estimate)

    return search.model_of(chosen), with_history


class _Search:
    """The models that some of a formula's terms make, all on the same rows."""

    def __init__(
        self, model: Specification, fit: Fit, criterion: str, options: Mapping[str, Any]
    ) -> None:
        self.model, self.formula, self.criterion = model, model.request.formula, criterion
        # What a model takes out of its formula, as strata(g) or cluster(id), is never dropped.
        columns = declared_needs(model.estimator, self.formula).formula.terms
        self.terms = [t for t in self.formula.terms if len(t) > 1 or (t and t in columns)]
        self._keys = {term: constituents(fit.schema, term) for term in self.terms}
        self._options = options
        self.is_robust = fit.covariance.is_robust
        self._penalty = 2.0 if criterion == "aic" else float(np.log(fit.design.nobs))
        self._full = fit
        # Each fit holds its rows, so only those of the present step are kept.
        self._fits: dict[frozenset[Term], Fit] = {}

    def model_of(self, terms: frozenset[Term]) -> Specification:
        kept = tuple(term for term in self.formula.terms if term not in self.terms or term in terms)
        return self.model.with_formula(str(replace(self.formula, terms=kept, removed=())))

    def start(self, terms: frozenset[Term]) -> float:
        """Return the criterion of the first model. Wald's is measured from there."""
        return 0.0 if self.is_robust else self._criterion_of(self._fit(terms))

    def best_move(
        self, terms: frozenset[Term], direction: str, visited: set[frozenset[Term]]
    ) -> tuple[Term, float] | None:
        """Return the term to add or drop, with the change of the criterion, if any lowers it."""
        self._fits = {terms: self._fits[terms]} if terms in self._fits else {}
        moves = [term for term in self._moves(terms, direction) if terms ^ {term} not in visited]
        bounds = dict.fromkeys(moves, -np.inf)
        if len(moves) > _MOST_MOVES_TO_FIT and self.is_robust:
            # Allowing for few clusters takes time, and only ever lowers a term's worth.
            changes = self._usual_changes(terms, moves)
            drops = {term: change for term, change in changes.items() if term in terms}
            if min(drops.values(), default=0) < 0:
                return min(drops.items(), key=lambda move: move[1])
            bounds |= {term: change for term, change in changes.items() if term not in terms}
        elif len(moves) > _MOST_MOVES_TO_FIT:
            bounds |= self._least_changes(terms, moves)
        best, least = None, 0.0
        for term in sorted(moves, key=bounds.__getitem__):
            if bounds[term] > least + 2 * _TIE:
                break
            change = self._change(terms, term)
            # Of equal models, the smaller wins.
            judged = change - _TIE if term in terms else change + _TIE
            if judged < least:
                best, least = (term, change), judged
            else:
                self._fits.pop(terms ^ {term}, None)
        return best

    def _moves(self, terms: frozenset[Term], direction: str) -> Iterator[Term]:
        """Yield the terms whose change leaves no interaction without the terms within it."""
        is_last = len(terms) == 1 and () not in self.formula.terms
        for term in self.terms:
            key = self._keys[term]
            if term in terms and direction != "forward":
                if not is_last and not any(key < self._keys[other] for other in terms):
                    yield term
            elif term not in terms and direction != "backward":
                within = {other for other in self.terms if self._keys[other] < key}
                if within <= terms:
                    yield term

    def _change(self, terms: frozenset[Term], term: Term) -> float:
        """Return how the criterion changes if a term is added or dropped. NaN is no reason to."""
        if self.is_robust:
            larger = self._fit(terms | {term})
            test = term_test(larger, term_label(term))
            chi2 = special.chdtri(test.rank, test.p_value(larger.covariance.use_t))
            worth = min(chi2, test.chi2) - self._penalty * test.rank if test.rank else 0.0
            return float(worth if term in terms else -worth)
        present, other = self._fit(terms), self._fit(terms ^ {term})
        if shares_dispersion(present):
            added = other.statistic("k_params") - present.statistic("k_params")
            return float(likelihood_ratio(present, other) + self._penalty * added)
        return self._criterion_of(other) - self._criterion_of(present)

    def _usual_changes(self, terms: frozenset[Term], moves: list[Term]) -> dict[Term, float]:
        """Return `_change` under a robust covariance, by Wald's statistics as they stand."""
        options = dict(self._options)
        if self._full.covariance.shares:
            options["cov_kwds"] = {**options["cov_kwds"], "few_clusters": False}

        def worths(within: frozenset[Term], tested: list[Term]) -> dict[Term, float]:
            tests = _wald_drops(self._estimated(within, options), tested) if tested else {}
            return {term: chi2 - self._penalty * df for term, (chi2, df) in tests.items()}

        changes = worths(terms, [term for term in moves if term in terms])
        if min(changes.values(), default=0) >= 0:
            for term in set(moves) - terms:
                changes[term] = -worths(terms | {term}, [term]).get(term, np.inf)
        return {term: change for term, change in changes.items() if not np.isnan(change)}

    def _least_changes(self, terms: frozenset[Term], moves: list[Term]) -> dict[Term, float]:
        """Return lower bounds of `_change`, for the moves that Wald's statistics W can foresee.

        In least squares, dropping a term raises -2ℓ by exactly n log(1 + W / df_resid).
        """
        present, full = self._fit(terms), self._full
        if len(full.working.predictors) > 1:
            return {}
        is_exact = has_sums_of_squares(full)
        margin, nobs = 1.0 if is_exact else _WALD_MARGIN, full.design.nobs
        # The penalty on one coefficient, which in Cox's model counts events rather than rows.
        penalty = (self._criterion_of(present) + 2 * present.statistic("llf")) / max(
            present.statistic("k_params"), 1
        )
        bounds = {}
        for term, (chi2, df) in _wald_drops(present, [t for t in moves if t in terms]).items():
            bounds[term] = nobs * np.log1p(chi2 / present.df_resid) / margin - penalty * df
        left_out = [term for term in self.terms if term not in terms]
        if any(term not in terms for term in moves):
            for term, (chi2, df) in _wald_additions(full, left_out, is_exact).items():
                bounds[term] = penalty * df - margin * chi2 * nobs / full.df_resid
        return {term: bounds[term] for term in moves if np.isfinite(bounds.get(term, np.nan))}

    def _fit(self, terms: frozenset[Term]) -> Fit:
        if terms not in self._fits:
            self._fits[terms] = self._estimated(terms, self._options)
        return self._fits[terms]

    def _estimated(self, terms: frozenset[Term], options: Mapping[str, Any]) -> Fit:
        model = self.model_of(terms)
        # What matters of these is said again by the fit that is chosen.
        with warnings.catch_warnings(action="ignore", category=RegressionWarning):
            if self.is_robust:
                return model.fit(**options)[0]
            fit = model.estimated(**self._full.options)
        comparisons = fit.find(Comparisons)
        return comparisons.for_other_terms(fit) if comparisons else fit

    def _criterion_of(self, fit: Fit) -> float:
        value = fit.statistic(self.criterion)
        if value is None or np.isnan(value):
            raise Error(
                f"This {fit.name} fit has no {self.criterion.upper()} to choose by. "
                "Compare models with cross_validate(), or test terms with anova()."
            )
        return float(value)


def _plain_coefficients(fit: Fit, terms: list[Term]) -> tuple[Array, Array, dict[Term, range]]:
    """Return the coefficients, their covariance, and the terms' places if all is identified."""
    main = fit.working.main
    spans = main.basis.layout.spans
    is_plain = not (main.null or main.is_separated or fit.is_perfect)
    places = {
        term: spans[term_label(term)] for term in terms if is_plain and term_label(term) in spans
    }
    cov = main.gradients @ fit.covariance.matrix @ main.gradients.T
    return main.params(fit.working.coef), cov, places


def _wald_drops(fit: Fit, terms: list[Term]) -> dict[Term, tuple[float, int]]:
    """Return Wald's statistic and its df for each of some terms."""
    coef, cov, places = _plain_coefficients(fit, terms)
    return {term: (_squared_length(coef, cov, span), len(span)) for term, span in places.items()}


def _wald_additions(
    full: Fit, left_out: list[Term], is_exact: bool
) -> dict[Term, tuple[float, int]]:
    """Return by how much each term lowers Wald's statistic for leaving out all of them."""
    coef, cov, places = _plain_coefficients(full, left_out)
    if len(places) < len(left_out):
        return {}
    out = [column for span in places.values() for column in span]
    precision = np.zeros_like(cov)
    precision[np.ix_(out, out)] = np.linalg.inv(cov[np.ix_(out, out)])
    scores = precision[:, out] @ coef[out]
    if not is_exact and scores[out] @ coef[out] > _FAR_FROM_FULL * len(out):
        return {}
    return {
        term: (_squared_length(scores, precision, span), len(span)) for term, span in places.items()
    }


def _squared_length(values: Array, cov: Array, span: range) -> float:
    """Return v' V⁻¹ v for a run of the values."""
    run = slice(span.start, span.stop)
    if not is_positive_definite(cov[run, run]):
        return np.nan
    return float(np.sum(standardised(values[run], cov[run, run]) ** 2))
