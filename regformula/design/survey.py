"""Count the sampling units in each stratum of a survey.

A fit to some of the rows is a fit to a domain. How many units fall in a domain is itself random, so
the units with no fitted row still count, with scores of zero. They are counted here, in the data as
it is before any subset and before rows are dropped.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd

from regformula.data.source import Chunk, Source
from regformula.data.values import Array, Factor, Value, as_float
from regformula.design.inputs import Input, Inputs, SampledUnits, columns_read_by
from regformula.design.request import ONLY_WEIGHTS, SurveyRequest
from regformula.errors import DataError, listing
from regformula.expressions.learning import Learner
from regformula.expressions.nodes import Apply, Function, Node, blaming
from regformula.formula.terms import Variable

# A sampling fraction may exceed 1 by this much through rounding.
_ROUNDING = 1e-9


def survey_nodes(
    survey: SurveyRequest, nodes: Mapping[Variable, Node], whole: Source
) -> dict[Variable, Node]:
    """Learn the design's variables from all rows, as ``interaction(a, b)`` needs for its levels."""
    learned = {}
    for variable in filter(None, (survey.strata, survey.clusters, survey.fpc)):
        with blaming(variable.label):
            node = nodes[variable]
            learned[variable] = Learner(whole, whole.head(node.columns)).learn(node)
    return learned


def count_units(
    survey: SurveyRequest | None, inputs: Inputs, nodes: Mapping[Variable, Node], whole: Source
) -> SampledUnits:
    """Return how many units were drawn in each stratum. For data in chunks, this is a pass."""
    survey = survey or ONLY_WEIGHTS
    learned = survey_nodes(survey, nodes, whole)

    def as_input(variable: Variable | None, is_factor: bool = False) -> Input | None:
        return Input(variable.label, learned[variable], is_factor) if variable else None

    clusters = as_input(survey.clusters, is_factor=True)
    fpc = as_input(survey.fpc)
    design = (inputs.strata, clusters, fpc, inputs.frequencies)
    items = [item for item in (inputs.sampling_weights, *design) if item]
    columns = columns_read_by(items)
    if not any(design):
        rows = whole.reduce(columns, lambda chunk: chunk.size)
        return SampledUnits(pd.Index([0]), np.array([rows], dtype=float), np.zeros(1))
    cells = pd.concat(whole.reduce(columns, partial(_cells, *design)) or [], ignore_index=True)
    by_stratum = cells.groupby("stratum", sort=False)
    units = by_stratum["cluster"].nunique() if clusters else by_stratum["rows"].sum()
    counts, fractions = units.to_numpy(float), np.zeros(len(units))
    if fpc:
        fractions = _fractions(fpc.label, by_stratum["fpc"].agg(["min", "max"]), counts)
    return SampledUnits(units.index, counts, fractions)


def _cells(
    strata: Input | None,
    clusters: Input | None,
    fpc: Input | None,
    frequencies: Input | None,
    chunk: Chunk,
) -> list[pd.DataFrame]:
    """Return the distinct strata, clusters and corrections in a chunk, with their rows."""
    everyone = Factor(np.zeros(chunk.size, dtype=np.int8), np.zeros(1, dtype=int), "plain")
    stratum, cluster = (item.read(chunk) if item else everyone for item in (strata, clusters))
    is_placed = (stratum.codes >= 0) & (cluster.codes >= 0)
    keys = stratum.codes.astype(np.int64) * len(cluster.levels) + cluster.codes
    cells, keys = pd.factorize(keys[is_placed])
    repeats = np.nan_to_num(as_float(frequencies.read(chunk))[is_placed]) if frequencies else None
    table = pd.DataFrame(
        {
            "stratum": stratum.levels[keys // len(cluster.levels)],
            "cluster": cluster.levels[keys % len(cluster.levels)],
            "rows": np.bincount(cells, repeats),
        }
    )
    if fpc is None:
        return [table]
    by_cell = pd.Series(as_float(fpc.read(chunk))[is_placed]).groupby(cells)
    # A row with the least and another with the greatest show any stratum where they differ.
    return [table.assign(fpc=by_cell.min()), table.assign(fpc=by_cell.max(), rows=0)]


def _fractions(label: str, given: pd.DataFrame, units: Array) -> Array:
    """Return each stratum's sampling fraction, given its least and its greatest ``fpc``."""

    def refuse(is_bad: Array, fault: str) -> None:
        if is_bad.any():
            strata = f" in stratum {listing(given.index[is_bad].tolist(), 5)}" * (len(given) > 1)
            raise DataError(
                f"fpc={label} {fault}{strata}. Give for each stratum the number of sampling units "
                "in its population, or else for each the fraction that was drawn."
            )

    values = given["min"].to_numpy()
    refuse(~(values >= 0), "is missing or negative")
    refuse(values != given["max"].to_numpy(), "varies")
    if (values <= 1).all():
        return np.asarray(values)
    refuse(values * (1 + _ROUNDING) < units, "is less than the number of units drawn")
    return np.asarray(np.minimum(units / values, 1))


def equal_weights(beside: Input) -> Input:
    """Return sampling weights of 1, in the rows of another input."""
    return Input("equal", Apply(Function("ones", _ones), (beside.node,)))


def _ones(value: Value) -> Array:
    return np.ones(len(value))
