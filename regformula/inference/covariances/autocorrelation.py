"""Sandwich covariances for scores that are correlated over time.

With L lags, the meat is M = Σ (1 - |s - t| / (L + 1)) u_s u_t' over pairs of times at most L apart
(Newey and West 1987). The u_t are the scores of one series ("HAC"), those of each unit by itself
("hac-panel"), or the sums of all units' scores at each time ("hac-groupsum"; Driscoll and Kraay
1998). The names and the small-sample factors are statsmodels'.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from regformula.core.effective_clusters import ClusterShares
from regformula.core.fit import Covariance, Fit
from regformula.data.frame import Frame
from regformula.data.values import Array, Value, take
from regformula.design.block import Stack, summing
from regformula.design.panel import Clock, Grid, place_in_time
from regformula.design.rows import InMemory
from regformula.errors import DataError, Error, choose, count
from regformula.expressions.nodes import blaming
from regformula.inference.covariances.cluster_shares import cluster_shares
from regformula.inference.covariances.sandwich import Scored, default_lags, one_way, small_sample

_NEED = "A covariance over time"
_FEW_PERIODS = "too few periods or units bear on it, as when a regressor marks one of them"


def newey_west(
    fit: Fit,
    maxlags: int | None = None,
    use_correction: bool = False,
    kernel: str = "bartlett",
    few_clusters: bool = True,
) -> Covariance:
    """Return the covariance for one series whose rows are in time order, or else for a panel."""
    if fit.schema.inputs.panel:
        covariance = within_units(fit, maxlags, bool(use_correction), kernel, None, few_clusters)
        return replace(covariance, name="hac-panel")
    if fit.absorbs:
        raise Error(
            "With absorbed factors, Newey-West errors need each row's unit and time. Give the "
            'model panel=("id", "year"), or use clusters.'
        )
    scored, scores = _scores(fit, kernel, is_by_row=True)
    lags = _checked_lags(maxlags, len(scores))
    # Bartlett's weights are the overlaps of moving windows, so one product does for all lags.
    width = lags + 1
    windows = np.pad(scores.T, ((0, 0), (0, lags))).cumsum(axis=1)
    windows[:, width:] -= windows[:, :-width]
    factor = small_sample(fit, fit.design.nobs) if use_correction else 1
    description = f"Newey-West (HAC) with {count(lags, 'lag')}"
    return replace(scored.around(factor * windows @ windows.T / width, description), use_t=False)


def within_units(
    fit: Fit,
    maxlags: int | None = None,
    use_correction: bool | str = "hac",
    kernel: str = "bartlett",
    time: ArrayLike | None = None,
    few_clusters: bool = True,
) -> Covariance:
    """Return the covariance for units that are independent of each other."""
    scored, scores = _scores(fit, kernel, is_by_row=True)
    grid = _grid(fit, time)
    with blaming("the panel"):
        grid.check_distinct()
    lags = _checked_lags(maxlags, np.ptp(grid.periods) + 1)
    units = len(pd.unique(grid.units))
    factor = _correction(fit, use_correction, "hac", units)
    description = f"Newey-West (HAC) within {count(units, 'unit')}, with {count(lags, 'lag')}"
    covariance = scored.around(factor * _bartlett(scores, grid, lags), description)
    df = units - 1 if units > 1 else fit.covariance.df
    # A single series keeps the textbook's test, as it does without panel=.
    shares = _shares(fit, grid, lags + 1, factor) if few_clusters and units > 1 else ()
    return replace(covariance, df=df, use_t=False, reason=_FEW_PERIODS, shares=shares)


def across_units(
    fit: Fit,
    maxlags: int | None = None,
    use_correction: bool | str = "cluster",
    kernel: str = "bartlett",
    time: ArrayLike | None = None,
    few_clusters: bool = True,
) -> Covariance:
    """Return the covariance for units that may depend on each other in any way."""
    scored, scores = _scores(fit, kernel, is_by_row=False)
    grid = _grid(fit, time)
    codes, periods = pd.factorize(grid.periods)
    if len(periods) < 2:
        raise DataError("The fitted rows have one time, and at least two are needed.")
    lags = _checked_lags(maxlags, np.ptp(periods) + 1)
    sums = summing(codes, len(periods), None) @ scores
    meat = _bartlett(sums, Grid(np.zeros_like(periods), periods), lags)
    factor = _correction(fit, use_correction, "cluster", len(periods))
    description = f"Driscoll-Kraay over {count(len(periods), 'period')}, with {count(lags, 'lag')}"
    covariance = scored.around(factor * meat, description)
    as_one_unit = Grid(np.zeros_like(grid.periods), grid.periods)
    # In one series, Bartlett's meat is as variable as a meat clustered by runs of 2/3 (L + 1).
    run_length = max(2 * (lags + 1) // 3, 1)
    shares = _shares(fit, as_one_unit, run_length, factor) if few_clusters else ()
    return replace(covariance, df=len(periods) - 1, use_t=False, reason=_FEW_PERIODS, shares=shares)


def _shares(fit: Fit, grid: Grid, length: int, factor: float) -> tuple[ClusterShares, ...]:
    """Return the shares of clusters that are runs of ``length`` periods within a unit.

    Bartlett's meat is the mean of the clustered meats over all ways to cut time into runs of L + 1.
    """
    runs = (grid.periods - grid.periods.min()) // length
    codes, keys = pd.factorize(grid.units.astype(np.int64) * (runs.max() + 1) + runs)
    return cluster_shares(fit, [len(keys)], factor, codes)


def _scores(fit: Fit, kernel: str, is_by_row: bool) -> tuple[Scored, Array]:
    """Return the scores, with a row for each fitted row."""
    choose("kernel", kernel, ["bartlett"])
    scored = Scored(fit)
    if fit.design.held(_NEED).frequencies is not None and is_by_row:
        raise Error(
            "Newey-West errors need rows in time order, which frequency weights do not have."
        )
    if scored.design.table is not fit.design.table:
        raise Error(f"The scores of {fit.name} are not in the order of its rows. Use clusters.")
    return scored, scored.design.collect(lambda block: Stack.dense(*scored.of(block)), wide=True).T


def _checked_lags(maxlags: int | None, periods: int) -> int:
    lags = min(default_lags(periods), periods - 1) if maxlags is None else maxlags
    if isinstance(lags, str) or not 0 <= lags < periods or lags % 1:
        raise Error(f"maxlags must be a whole number from 0 to {periods - 1:,}, not {maxlags}.")
    return int(lags)


def _bartlett(scores: Array, grid: Grid, lags: int) -> Array:
    meat = scores.T @ scores
    for lag in range(1, lags + 1):
        earlier = grid.earlier(lag)
        products = scores[earlier >= 0].T @ scores[earlier[earlier >= 0]]
        meat += (1 - lag / (lags + 1)) * (products + products.T)
    return np.asarray(meat)


def _correction(fit: Fit, kind: bool | str, default: str, groups: int) -> float:
    choose("value for use_correction", kind, [False, True, "hac", "cluster"])
    if not kind:
        return 1.0
    if (default if kind is True else kind) == "hac":
        return small_sample(fit, fit.design.nobs)
    if groups < 2:
        raise DataError('use_correction="cluster" needs two units or more.')
    return groups / (groups - 1) * small_sample(fit, fit.design.nobs - 1)


def panel_grid(fit: Fit) -> Grid | None:
    """Return the fitted rows' units and periods, if the model was given ``panel=``."""
    origin, table = fit.design.origin, fit.design.table
    if origin is None or not origin.schema.inputs.panel or not isinstance(table, InMemory):
        return None
    panel = origin.schema.inputs.panel
    whole = panel.grid(origin.source.head(panel.columns))
    return Grid(whole.units[table.places], whole.periods[table.places])


def _grid(fit: Fit, time: ArrayLike | None) -> Grid:
    """Return the fitted rows' units and periods: from ``panel=``, or as statsmodels takes them."""
    source, table = fit.design.in_memory(_NEED)
    inputs = fit.schema.inputs
    if (placed := panel_grid(fit)) is not None:
        if time is not None or inputs.clusters:
            raise Error("panel= already gives the units and times. Leave out the groups and time.")
        grid = placed
    elif time is not None:
        values = _in_fitted_rows(time, source, table)
        with blaming("time"):
            if inputs.clusters:
                units = one_way(fit, _NEED)[0]
            else:
                # Without groups, a unit ends where time runs backwards.
                periods = Clock.of(values).periods(values)
                units = np.cumsum(np.diff(periods, prepend=periods[0]) < 0)
            grid = place_in_time(units, values)[1]
    elif inputs.clusters:
        units = one_way(fit, _NEED)[0]
        grid = Grid(units, pd.Series(units).groupby(units).cumcount().to_numpy())
    else:
        raise Error(
            f"{fit.covariance.name} errors need each row's unit and time. Give the model "
            'panel=("id", "year").'
        )
    if lost := np.count_nonzero(grid.units < 0):
        raise DataError(
            f"The unit or the time is missing in {count(lost, 'fitted row')}. Leave those out "
            "with subset=."
        )
    return grid


def _in_fitted_rows(time: ArrayLike, source: Frame, table: InMemory) -> Value:
    """Return the fitted rows' times, given a column's name or values for all or the fitted rows."""
    if isinstance(time, str):
        if time not in source:
            raise DataError(f"The data has no column {time!r}, which cov_kwds gives as the time.")
        return take(source.read(time), table.places)
    if np.size(time) == source.size:
        return take(source.attach("time=", time).read("time="), table.places)
    return Frame(pd.DataFrame(index=table.index)).attach("time=", time).read("time=")
