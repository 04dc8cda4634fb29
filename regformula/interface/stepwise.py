"""Choose a model's terms one step at a time, as R's ``step`` does."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from regformula.core.comparisons import Comparisons
from regformula.core.fit import Fit
from regformula.design.containment import constituents
from regformula.errors import Error, RegressionWarning, choose, count
from regformula.formula.terms import Term, term_label
from regformula.inference.anova import check_smaller_models_have_rows
from regformula.interface.compiling import declared_needs
from regformula.interface.splitting import on_rows

if TYPE_CHECKING:
    from regformula.interface.model import Model

# A term that changes the criterion by less than this, as an aliased one does, is not worth having.
_TIE = 1e-7


def step(
    model: Model, fit: Fit, criterion: str, direction: str
) -> tuple[Model, Callable[[Fit], Fit]]:
    """Return the chosen model, and a function that adds to its fit how it was chosen."""
    choose("criterion", criterion, ["aic", "bic"])
    choose("direction", direction, ["backward", "both", "forward"])
    fit.design.held("step()")
    check_smaller_models_have_rows(fit)
    # A smaller model could use rows that the full one dropped, and its criterion would not compare.
    has_dropped = bool(fit.design.table.tally.missing)
    search = _Search(on_rows(model, fit.design) if has_dropped else model, fit, criterion)
    chosen = frozenset() if direction == "forward" else frozenset(search.terms)
    if not chosen and () not in search.formula.terms:
        raise Error('With no intercept there is no model to start from. Use direction="both".')
    path = {"Start": search.score(chosen)}
    while moves := list(search.moves(chosen, direction)):
        # Of equal scores, the smaller model wins.
        change, terms = min(moves, key=lambda move: search.score(move[1]) + _TIE * len(move[1]))
        allowance = _TIE if len(terms) < len(chosen) else -_TIE
        if not search.score(terms) < search.score(chosen) + allowance:
            break
        chosen, path[f"{len(path)}: {change}"] = terms, search.score(terms)
    table = pd.DataFrame({criterion.upper(): path})
    notes = [
        *(fit.design.table.tally.notes if has_dropped else ()),
        f"The terms were chosen stepwise by {criterion.upper()}, on the "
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

    def __init__(self, model: Model, fit: Fit, criterion: str) -> None:
        self.model, self.formula, self.criterion = model, model._request.formula, criterion
        # What a model takes out of its formula, as strata(g) or cluster(id), is never dropped.
        columns = declared_needs(model.estimator, self.formula).formula.terms
        self.terms = [t for t in self.formula.terms if len(t) > 1 or (t and t in columns)]
        self._keys = {term: constituents(fit.schema, term) for term in self.terms}
        self._options: dict[str, Any] = dict(fit.options)
        self._scores: dict[frozenset[Term], float] = {}

    def model_of(self, terms: frozenset[Term]) -> Model:
        kept = tuple(term for term in self.formula.terms if term not in self.terms or term in terms)
        return self.model._with_formula(str(replace(self.formula, terms=kept, removed=())))

    def moves(
        self, terms: frozenset[Term], direction: str
    ) -> Iterator[tuple[str, frozenset[Term]]]:
        """Yield the changes of one term that leave no interaction without the terms within it."""
        for term in self.terms:
            key = self._keys[term]
            if term in terms and direction != "forward":
                is_last = len(terms) == 1 and () not in self.formula.terms
                if not is_last and not any(key < self._keys[other] for other in terms):
                    yield f"- {term_label(term)}", terms - {term}
            elif term not in terms and direction != "backward":
                within = {other for other in self.terms if self._keys[other] < key}
                if within <= terms:
                    yield f"+ {term_label(term)}", terms | {term}

    def score(self, terms: frozenset[Term]) -> float:
        if terms not in self._scores:
            with warnings.catch_warnings():
                # What matters of these is said again by the fit that is chosen.
                warnings.simplefilter("ignore", RegressionWarning)
                fit = self.model_of(terms)._estimated(**self._options)
            if comparisons := fit.find(Comparisons):
                fit = comparisons.for_other_terms(fit)
            value = fit.statistic(self.criterion)
            if value is None or np.isnan(value):
                raise Error(
                    f"This {fit.name} fit has no {self.criterion.upper()} to choose by. "
                    "Compare models with cross_validate(), or test terms with anova()."
                )
            self._scores[terms] = value
        return self._scores[terms]
