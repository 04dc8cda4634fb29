"""The keywords that every model takes, and how each becomes a variable of the request."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np
import pandas as pd

from regformula.data.frame import Frame
from regformula.data.source import Source
from regformula.design.request import ONLY_WEIGHTS, Request, SurveyRequest
from regformula.design.rows import InMemory, RowTable
from regformula.errors import DataError, Error, choose, listing
from regformula.formula.expressions import Operation
from regformula.formula.parser import parse_expression, parse_groups
from regformula.formula.terms import Formula, Term, Variable, column
from regformula.interface.survey import Survey

WEIGHTS = ("weights", "var_weights", "freq_weights", "sampling_weights")


class Options(TypedDict, total=False):
    """The keywords of every model function. `regformula.model` describes them."""

    weights: Any
    var_weights: Any
    freq_weights: Any
    sampling_weights: Any
    survey: Survey | None
    offset: Any
    exposure: Any
    subset: Any
    panel: Any
    singletons: str | None
    missing: str
    env: Mapping[str, Any] | None


def make_request(formula: Formula, source: Source, options: Options) -> tuple[Request, Source]:
    """Return what to compile, and the source with any arrays among the options as columns."""
    if not options:
        return Request(formula), source
    if unknown := options.keys() - Options.__optional_keys__:
        known = ", ".join(Options.__annotations__)
        raise TypeError(f"Unexpected keyword argument {listing(unknown)}. Models take {known}.")
    missing = options.get("missing", "drop")
    # statsmodels' "none" promises that nothing is missing, and so is checked like "raise".
    choose("value for missing=", missing, ["drop", "raise", "none"])
    if (singletons := options.get("singletons")) is not None:
        choose("value for singletons=", singletons, ["drop", "keep"])
    found: dict[str, Variable] = {}
    for role in (*WEIGHTS, "offset", "exposure", "subset"):
        if (value := options.get(role)) is not None:
            source = source if isinstance(value, str) else _with_rows(source)
            value = _as_mask(value, source) if role == "subset" else value
            found[role], source = as_variable(role, value, source)
    if "weights" in found and "var_weights" in found:
        raise Error("Give weights or var_weights, not both.")
    offsets = [found["offset"]] if "offset" in found else []
    if exposure := found.get("exposure"):
        label = f"log({exposure.label})"
        offsets.append(Variable(label, label, Operation("log", (exposure.tree,))))
    weights = found.get("weights") or found.get("var_weights")
    request = Request(
        formula,
        weights,
        found.get("freq_weights"),
        tuple(offsets),
        subset=found.get("subset"),
        sampling_weights=found.get("sampling_weights"),
        weights_are="unsettled" if "weights" in found else "variances",
    )
    if (survey := options.get("survey")) is not None:
        request, source = _with_survey(request, source, survey)
    if (panel := options.get("panel")) is not None:
        request, source = _with_panel(request, source, panel)
    return replace(request, missing=missing, singletons=singletons), source


def _with_survey(request: Request, source: Source, survey: Survey) -> tuple[Request, Source]:
    """Add a survey. Its clusters, crossed with its strata, become those of the request."""
    if not isinstance(survey, Survey):
        raise TypeError('survey= takes an rf.Survey, as in rf.Survey(weights="w", strata="s").')
    if request.sampling_weights:
        raise Error("Give the sampling weights once, as Survey(weights=).")
    found: dict[str, Variable] = {}
    for role in ("weights", "fpc"):
        if (value := getattr(survey, role)) is not None:
            found[role], source = as_variable(
                role.replace("weights", "sampling_weights"), value, source
            )
    for role in ("strata", "clusters"):
        if (value := getattr(survey, role)) is not None:
            terms, source = as_groups(f"survey {role}", value, source)
            if len(terms) > 1 or len(terms[0]) > 1:
                raise Error(
                    f"Survey({role}=) takes one variable, not {value!r}. Of several stages give "
                    "the first, and to combine columns write interaction(a, b)."
                )
            found[role] = terms[0][0]
    weights, replicates = found.pop("weights", None), []
    for number, value in enumerate(survey.replicate_columns(source.names), 1):
        variable, source = as_variable(f"replicate {number}", value, source)
        if weights and not survey.combined:
            label = f"{variable.label} * {weights.label}"
            variable = Variable(label, label, Operation("*", (variable.tree, weights.tree)))
        replicates.append(variable)
    method = survey.variance_method(len(replicates))
    parsed = SurveyRequest(method, replicates=tuple(replicates), **found)
    unit = tuple(found[role] for role in ("strata", "clusters") if role in found)
    request = replace(
        request,
        sampling_weights=weights,
        survey=None if parsed == ONLY_WEIGHTS else parsed,
        clusters=(unit,) if parsed.clusters else (),
    )
    return request, source


def _with_panel(request: Request, source: Source, panel: Any) -> tuple[Request, Source]:
    """Add ``(unit, time)``, or the time alone for one series."""
    terms: list[Term] = []
    ways = panel if isinstance(panel, (list, tuple)) and len(panel) <= 3 else [panel]
    for position, way in enumerate(ways, 1):
        found, source = as_groups("time" if position == len(ways) else "unit", way, source)
        terms += found
    if not 0 < len(terms) <= 2 or len(terms[-1]) > 1:
        raise Error('panel= takes a unit and a time, as in panel=("id", "year"), or a time alone.')
    unit = terms[0] if len(terms) == 2 else ()
    return replace(request, panel=(unit, terms[-1][0])), source


def as_variable(role: str, value: Any, source: Source) -> tuple[Variable, Source]:
    """Return a column's name, an expression or an array as a variable."""
    if isinstance(value, str):
        return column(value) if value in source else parse_expression(value), source
    source = _with_rows(source)
    if not isinstance(source, Frame):
        raise DataError(
            f"With data that is read in chunks, give {role}= as a column's name or an expression."
        )
    if np.isscalar(value) and source.size < 0:
        source.head(source.names[:1])
    name = f"{role}="
    return replace(column(name), label=role), source.attach(name, value)


def _with_rows(source: Source) -> Source:
    """Return a file or a query as a frame if it fits in one, since an array needs rows to match."""
    return source.load([])


def as_groups(role: str, value: Any, source: Source) -> tuple[tuple[Term, ...], Source]:
    """Return a column's name, text such as ``firm + state^year`` or an array as groups."""
    if isinstance(value, str) and value not in source:
        return parse_groups(value), source
    variable, source = as_variable(role, value, source)
    if isinstance(value, pd.Series) and isinstance(value.name, str):
        variable = replace(variable, label=value.name)
    return ((variable,),), source


def _as_mask(subset: Any, source: Source) -> Any:
    """Return row labels, which statsmodels also takes as a subset, as booleans."""
    if isinstance(subset, str) or not isinstance(source, Frame):
        return subset
    if isinstance(subset, slice):
        subset = source.index[source.index.slice_indexer(subset.start, subset.stop, subset.step)]
    if isinstance(subset, (pd.Series, pd.DataFrame)):
        values = subset.squeeze(axis=1) if subset.ndim > 1 else subset
    elif hasattr(subset, "__len__"):
        values = pd.Series(
            list(subset)
            if isinstance(subset, (set, list, tuple, pd.MultiIndex))
            else np.asarray(subset).squeeze()
        )
    else:
        values = None
    if isinstance(values, pd.Series):
        if pd.api.types.infer_dtype(values, skipna=True) == "boolean":
            return subset
        if values.is_unique and values.isin(list(source.index)).all():
            return source.index.isin(values)
    raise DataError("subset= takes booleans, an expression, or distinct labels of the data's rows.")


def with_clusters(
    request: Request, source: Source, table: RowTable, clusters: Any
) -> tuple[Request, Source]:
    """Add one or two clusterings: names, arrays, or the columns of a table."""
    if isinstance(clusters, pd.DataFrame):
        ways = [values for _, values in clusters.items()]
    elif isinstance(clusters, np.ndarray) and clusters.ndim == 2:
        ways = list(clusters.T)
    else:
        is_several = (
            isinstance(clusters, (list, tuple))
            and len(clusters)
            and (
                not np.isscalar(clusters[0])
                or (isinstance(clusters[0], str) and (len(clusters) <= 2 or clusters[0] in source))
            )
        )
        ways = list(clusters) if is_several else [clusters]
    terms: list[Term] = []
    for i, way in enumerate(ways[:3]):
        found, source = as_groups("cluster" + "2" * i, _on_all_rows(way, source, table), source)
        terms += found
    if len(terms) > 2:
        raise Error(f"Errors can be clustered one way or two, not {max(len(terms), len(ways))}.")
    return replace(request, clusters=tuple(terms)), source


def _on_all_rows(values: Any, source: Source, table: RowTable) -> Any:
    """Spread values for the fitted rows alone, as statsmodels requires them, over all rows."""
    if isinstance(values, str) or not isinstance(table, InMemory) or not isinstance(source, Frame):
        return values
    if len(values) != table.rows.size or len(values) == source.size:
        return values
    if isinstance(values, pd.Series) and not values.index.equals(table.index):
        return values.reindex(source.index)
    codes = np.ma.masked_all(source.size, dtype=np.intp)
    codes[table.places] = np.ma.masked_less(pd.factorize(pd.Series(values))[0], 0)
    return codes
