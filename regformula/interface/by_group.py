"""One fit for each group of rows."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from regformula.core.fit import Fit
from regformula.core.quantities import BROOM
from regformula.data.sharing import already_checked
from regformula.data.values import Array
from regformula.design.design import Design, learned_variables
from regformula.design.rows import InMemory
from regformula.errors import DataError, Error, count, listing, warn
from regformula.inference.parameters import told_apart
from regformula.interface.attributes import Attributes
from regformula.interface.specification import Specification, group_codes, with_groups
from regformula.report.layout import glance

R = TypeVar("R", bound=Attributes)


class Results(Mapping[Hashable, R]):
    """The fits of the groups, by label.

    Attributes
    ----------
    failures : dict
        The error of each group that could not be fitted. Those are not in the mapping.
    """

    def __init__(
        self, names: list[Any], results: dict[Hashable, R], failures: dict[Hashable, Error]
    ) -> None:
        self._names, self._results, self.failures = names, results, failures

    def __getitem__(self, label: Hashable) -> R:
        if label in self.failures:
            raise KeyError(f"The fit of {label!r} failed: {self.failures[label]}")
        return self._results[label]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def _index(self) -> pd.Index:
        labels = list(self._results)
        if len(self._names) > 1:
            return pd.MultiIndex.from_tuples(labels, names=self._names)
        return pd.Index(labels, name=self._names[0], tupleize_cols=False)

    def tidy(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return every group's coefficients, indexed by group and term."""
        fits = [result._fit for result in self._results.values()]
        tables = [fit.coefficients.columns(alpha) for fit in fits]
        index = self._index().repeat([len(table) for table in tables]).to_frame(index=False)
        index["term"] = _term_names(fits)
        return pd.DataFrame(np.vstack(tables), pd.MultiIndex.from_frame(index), BROOM)

    def glance(self) -> pd.DataFrame:
        """Return the measures of fit, with a row for each group."""
        return pd.DataFrame([glance(r._fit) for r in self._results.values()], self._index())

    def __repr__(self) -> str:
        failed = f"; {len(self.failures):,} failed, see .failures" if self.failures else ""
        return f"<{count(len(self), 'fit')} by {listing(self._names)}{failed}. See tidy().>"


class Estimations(Results[R]):
    """The fits of several formulas that were written as one, by formula or by position."""

    def __init__(self, results: dict[Hashable, R]) -> None:
        super().__init__(["formula"], results, {})

    def __getitem__(self, label: Hashable) -> R:
        if isinstance(label, int) and -len(self) <= label < len(self):
            label = list(self)[label]
        return super().__getitem__(label)

    def __repr__(self) -> str:
        return f"<{count(len(self), 'fit')}: {listing(self, 6)}. See rf.compare or tidy().>"


def _term_names(fits: list[Fit]) -> list[str]:
    """Return the names of all the fits' parameters, such that one name is one contrast."""
    # Most groups share their schema, and one of them can stand for all.
    kinds = [(fit.schema, tuple(fit.plain_names)) for fit in fits]
    examples = dict(zip(kinds, fits, strict=True))
    parameters = dict(zip(examples, told_apart(list(examples.values())), strict=True))
    return [each.name + each.against for kind in kinds for each in parameters[kind]]


def fit_by(model: Specification, by: Any, fit: Callable[[Specification], R]) -> Results[R]:
    """Call ``fit`` on the model of each group of rows."""
    design = model.design
    source, table = design.in_memory("fit_by()")
    origin = design.compiled_from
    subset = table.places
    if table.tally.missing or table.tally.weightless:
        # Each group gets its dropped rows too, so that it can report them.
        subset = np.arange(source.size) if origin.chosen is None else origin.chosen
    codes = np.full(source.size, -1)
    codes[subset], labels = group_codes(source, "group", by, subset)
    if unlabelled := np.count_nonzero(codes[subset] < 0):
        warn(f"{count(unlabelled, 'row')} have no group, and so are in no fit.")
    grouped, sharing = with_groups(design, codes), _Sharing(design, codes, len(labels))
    results: dict[Hashable, R] = {}
    failures: dict[Hashable, Error] = {}
    for code, label in enumerate(labels.tolist()):
        try:
            with already_checked():
                results[label] = fit(model.on_group(grouped, code, sharing.design_of(code)))
        except Error as error:
            failures[label] = error
        except np.linalg.LinAlgError as error:
            failures[label] = DataError(f"The estimator failed: {error}.")
    if failures:
        label, reason = next(iter(failures.items()))
        if not results:
            raise type(reason)(f"No group could be fitted. In {label!r}: {reason}")
        warn(
            f"{count(len(failures), 'group')} could not be fitted ({listing(failures, 5)}); "
            f".failures has each reason. In {label!r}: {reason}"
        )
    return Results(list(labels.names), results, failures)


class _Sharing:
    """Gives a group its rows of the compiled design, if compiling it alone would give the same.

    That is so if nothing is learned from the data but levels, and the group has all of those and
    has dropped no row.
    """

    def __init__(self, design: Design, codes: Array, size: int) -> None:
        self._design, self._is_shared = design, np.zeros(size, dtype=bool)
        table, inputs, origin = design.table, design.schema.inputs, design.origin
        has_groups = inputs.absorbed or inputs.clusters or inputs.groups or inputs.numbers
        if not isinstance(table, InMemory) or not origin or has_groups or design.schema.notes:
            return
        if inputs.survey or learned_variables(origin):
            return
        fitted = codes[table.places]
        sizes = np.bincount(fitted + 1, minlength=size + 1)
        order = np.argsort(fitted, kind="stable")
        self._members = np.split(order, np.cumsum(sizes)[:-1])[1:]
        is_shared = sizes[1:] == np.bincount(codes + 1, minlength=size + 1)[1:]
        rows = design.held("fit_by()")
        factors = list(zip(inputs.factors, rows.codes, strict=True))
        if inputs.response and inputs.response.is_factor:
            factors.append((inputs.response, rows.response.astype(int)))
        for item, values in factors:
            levels = len(design.schema.levels[item])
            cells = pd.unique((fitted + 1) * np.int64(levels) + values)
            is_shared &= np.bincount(cells // levels, minlength=size + 1)[1:] == levels
        self._table, self._is_shared = table, is_shared & (sizes[1:] > len(design.names))

    def design_of(self, code: int) -> Design | None:
        """Return a group's design, or None if it must be compiled."""
        if not self._is_shared[code] or self._table.tally.weightless:
            return None
        rows = self._table.rows.select(self._members[code])
        table = InMemory(rows, InMemory.of(rows).tally, self._table.labels, self._table.chosen)
        return replace(self._design, table=table)
