"""Our columns as statsmodels' tools see them. patsy puts factors first, and we do not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.errors import DataError, Error, listing, warn
from regformula.formula.terms import Term, term_label


def _terms_in_patsy_order(fit: Fit) -> list[Term]:
    """Return the terms in groups that share their numeric variables, those with none first."""
    variables = fit.schema.variables
    groups: dict[frozenset[str], list[Term]] = {frozenset(): []}
    for term in fit.schema.formula.terms:
        numeric = frozenset(v.label for v in term if not isinstance(variables[v.label], int))
        groups.setdefault(numeric, []).append(term)
    return [term for group in groups.values() for term in group]


def _columns_in_patsy_order(fit: Fit) -> list[str]:
    layout = fit.design.layout
    spans = [layout.spans[term_label(term)] for term in _terms_in_patsy_order(fit)]
    return [layout.names[i] for span in spans for i in span]


def _names_in_patsy_order(fit: Fit) -> list[str]:
    """Return the names of the reported parameters, in the order that statsmodels has them."""
    columns = [name for name in _columns_in_patsy_order(fit) if name in fit.names]
    return columns + [name for name in fit.names if name not in columns]


def check_positions(fit: Fit, atexog: Mapping[int | str, Any]) -> None:
    """Raise if a position in ``atexog`` is one column here and another in statsmodels."""
    ours, theirs = fit.design.layout.names, _columns_in_patsy_order(fit)
    for key, value in atexog.items():
        is_position = not isinstance(key, str) and -len(theirs) <= key < len(theirs)
        if is_position and ours[int(key)] != theirs[int(key)]:
            here, there = ours[int(key)], theirs[int(key)]
            raise Error(
                f"Position {key} in atexog= is ambiguous: it is {here!r} here, but {there!r} in "
                f"statsmodels. Give the name, as in atexog={{{there!r}: {value}}}."
            )


def labels_from(fit: Fit, xname: Sequence[str] | None, yname: str | None) -> dict[str, str]:
    """Return the labels that statsmodels' ``xname`` and ``yname`` give, by our names."""
    labels = {} if yname is None else {fit.schema.response: yname}
    if xname is None or sorted(xname) == sorted(fit.names):
        return labels
    names = _names_in_patsy_order(fit)
    if len(xname) != len(names):
        raise Error(f"xname has {len(xname)} names, and needs one for each of {listing(names)}.")
    if names != list(fit.names):
        warn(
            f"xname is read in statsmodels' order of columns, which is {listing(names)}. "
            "labels={name: label} does not depend on the order."
        )
    return labels | dict(zip(names, xname, strict=True))


def as_design_matrix(fit: Fit, exog: Any) -> pd.DataFrame:
    """Return a ready-made design matrix with our columns, matched by name if it has names."""
    ours = fit.design.layout.names
    info = getattr(exog, "design_info", None)
    if not isinstance(exog, pd.DataFrame):
        exog = pd.DataFrame(np.atleast_2d(exog), columns=info and info.column_names)
    if set(ours) <= set(exog.columns):
        return exog[ours]
    if exog.shape[1] != len(ours):
        raise DataError(f"With transform=False, give a column for each of {listing(ours)}.")
    if _names_in_patsy_order(fit) != list(fit.names):
        raise DataError(
            "statsmodels has these columns in another order, so a matrix without their names is "
            f"ambiguous. Give a DataFrame with the columns {listing(ours)}."
        )
    return exog.set_axis(ours, axis=1)


@dataclass(frozen=True)
class DesignInfo:
    """The part of patsy's DesignInfo, or formulaic's ModelSpec, that ``anova_lm`` reads.

    It has patsy's order of terms, and our columns.
    """

    column_names: list[str]
    spans: dict[Term, range]

    @classmethod
    def of(cls, fit: Fit) -> DesignInfo:
        """Describe a fit's columns."""
        layout = fit.design.layout
        spans = {term: layout.spans[term_label(term)] for term in _terms_in_patsy_order(fit)}
        return cls(list(layout.names), spans)

    @property
    def design_info(self) -> DesignInfo:
        """Itself: statsmodels asks this of whatever is not the formula engine's own class."""
        return self

    model_spec = design_info

    @property
    def term_slices(self) -> dict[Any, slice]:
        """The columns of each term, as the formula engine's object."""
        return {_engines_term(t): slice(span.start, span.stop) for t, span in self.spans.items()}

    @property
    def terms(self) -> list[Any]:
        """Those objects."""
        return list(self.term_slices)

    @property
    def term_name_slices(self) -> dict[str, slice]:
        """The columns of each term, by patsy's name."""
        return {term.name(): columns for term, columns in self.term_slices.items()}

    @property
    def term_names(self) -> list[str]:
        """Those names."""
        return list(self.term_name_slices)

    def slice(self, term: Any) -> Any:
        """Return the columns of one of patsy's terms, or of its name."""
        return self.term_name_slices[term] if isinstance(term, str) else self.term_slices[term]

    def get_slice(self, term: Any) -> Any:
        """Return the columns of one of formulaic's terms, or of its name."""
        return {str(own): columns for own, columns in self.term_slices.items()}[str(term)]

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(
                f"This design_info has no {name}, since patsy did not build the design. Give new "
                "rows to res.predict(), or use res.to_statsmodels().model.data."
            )


def _engines_term(term: Term) -> Any:
    """Return a term as an object of the formula engine that statsmodels is set to use."""
    import patsy
    import statsmodels.formula

    # Before statsmodels 0.15 there is no choice of engine.
    options = getattr(statsmodels.formula, "options", None)
    labels = [variable.label for variable in term]
    if options and options.formula_engine == "formulaic":
        from formulaic.parser import types

        return types.Term(types.Factor(label) for label in labels or ["1"])
    return patsy.Term(map(patsy.LookupFactor, labels))


def effects(fit: Fit) -> Array:
    """Return the response's coordinates as each column is added in patsy's order, in our places."""
    order = fit.names.get_indexer(_names_in_patsy_order(fit))
    # R with R'R = X'X in that order is the inverse of the covariance's upper triangular root.
    root = (fit.gradients @ fit.working.triangle)[order]
    triangle = np.linalg.qr(np.linalg.inv(root)).R
    values = np.empty(len(order))
    values[order] = triangle @ fit.params[order]
    return values
