"""The pairs and cluster bootstrap, for any estimator."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from regformula.data.progress import progress_bar
from regformula.data.values import Array
from regformula.design.block import times
from regformula.design.rows import Rows
from regformula.errors import ConvergenceError, DataError, Error, count
from regformula.inference.fit import Fit

# Leaving out more resamples than this would misstate the spread.
_MOST_FAILURES = 0.1


def bootstrap(
    fit: Fit, clusters: list[int], reps: int = 999, seed: int = 0, progress: bool = True
) -> Fit:
    """Return the fit with the covariance of its refits to resampled rows or clusters."""
    solution = fit.solution
    rows = solution.design.held("The bootstrap")
    if reps < 2:
        raise Error(f"reps must be 2 or more, not {reps}.")
    if len(clusters) > 1 or clusters == [1]:
        raise DataError("The bootstrap takes one cluster variable, with two clusters or more.")
    if solution.separation:
        raise Error('Separated estimates cannot be bootstrapped. Add method="firth".')
    draw, draws = _sampler(rows, np.random.default_rng(seed)), []
    with progress_bar("Bootstrap", "fits", reps, progress) as bar:
        for _ in range(reps):
            try:
                again = solution.refit(rows=draw())
                if np.array_equal(np.isfinite(again.params), np.isfinite(solution.params)):
                    draws.append(again.design.basis.to_shifted(again.coef))
            except Error:
                pass  # Counted below.
            bar.update()
    failed = reps - len(draws)
    if failed > _MOST_FAILURES * reps or len(draws) < 2:
        raise ConvergenceError(
            f"{failed:,} of {reps:,} bootstrap samples had no estimate, as with rare levels "
            "or separation. Merge the rare levels, or use a sandwich covariance."
        )
    basis = solution.design.basis
    to_shifted = basis.to_shifted(np.eye(len(solution.coef)))[basis.kept]
    working = np.linalg.solve(to_shifted, np.array(draws).T[basis.kept])
    unit = count(clusters[0], "cluster") if clusters else "rows"
    flaws = (f"{failed:,} bootstrap samples had no estimate and are left out.",) if failed else ()
    return replace(
        fit,
        cov=np.atleast_2d(np.cov(working)),
        df=clusters[0] - 1 if clusters else fit.df,
        description=f"from {reps:,} bootstrap samples of {unit} (seed {seed})",
        flaws=flaws,
    )


def _sampler(rows: Rows, random: np.random.Generator) -> Callable[[], Rows]:
    def by_cluster() -> Rows:
        codes = rows.clusters[0]
        size = int(codes.max()) + 1
        return repeated(np.bincount(random.integers(size, size=size), minlength=size)[codes])

    def by_row() -> Rows:
        if (frequencies := rows.frequencies) is None:
            return rows.select(random.integers(rows.size, size=rows.size))
        counts = random.multinomial(round(frequencies.sum()), frequencies / frequencies.sum())
        weights = times(rows.weights, counts / frequencies)
        return replace(rows, weights=weights, frequencies=1.0 * counts).select(counts.nonzero()[0])

    def repeated(counts: Array) -> Rows:
        return rows.select(np.repeat(np.arange(rows.size), counts))

    return by_cluster if rows.clusters else by_row
