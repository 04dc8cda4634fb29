"""The pairs and cluster bootstrap, for any estimator."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from regformula.core.covariance import Covariance
from regformula.core.fit import Fit
from regformula.core.working import Working
from regformula.data.progress import progress_bar
from regformula.data.values import Array
from regformula.design.block import times
from regformula.design.rows import Rows
from regformula.errors import ConvergenceError, DataError, Error, count
from regformula.inference.sandwich import cluster_counts

# Leaving out more resamples than this would misstate the spread.
_MOST_FAILURES = 0.1


def bootstrap(fit: Fit, reps: int = 999, seed: int = 0, progress: bool = True) -> Covariance:
    """Return the covariance of the refits to resampled rows or clusters."""
    rows, clusters = fit.design.held("The bootstrap"), cluster_counts(fit)
    if reps < 2:
        raise Error(f"reps must be 2 or more, not {reps}.")
    if len(clusters) > 1 or clusters == [1]:
        raise DataError("The bootstrap takes one cluster variable, with two clusters or more.")
    if any(predictor.separation for predictor in fit.working.predictors):
        raise Error('Separated estimates cannot be bootstrapped. Add method="firth".')
    draw, draws = _sampler(rows, np.random.default_rng(seed)), []
    with progress_bar("Bootstrap", "fits", reps, progress) as bar:
        for _ in range(reps):
            # Samples with no estimate are counted below.
            with suppress(Error, np.linalg.LinAlgError):
                again = fit.refit(fit.design.with_rows(draw())).working
                if np.array_equal(np.isfinite(again.params), np.isfinite(fit.working.params)):
                    draws.append(_in_columns_of(fit.working, again))
            bar.update()
    failed = reps - len(draws)
    if failed > _MOST_FAILURES * reps or len(draws) < 2:
        raise ConvergenceError(
            f"{failed:,} of {reps:,} bootstrap samples had no estimate, as with rare levels "
            "or separation. Merge the rare levels, or use a sandwich covariance."
        )
    unit = count(clusters[0], "cluster") if clusters else "rows"
    left_out = f"{failed:,} bootstrap samples had no estimate and are left out."
    return replace(
        fit.covariance,
        matrix=np.atleast_2d(np.cov(np.array(draws).T)),
        df=clusters[0] - 1 if clusters else fit.covariance.df,
        description=f"from {reps:,} bootstrap samples of {unit} (seed {seed})",
        warnings=(left_out,) if failed else (),
    )


def _in_columns_of(working: Working, other: Working) -> Array:
    """Return another estimate's coefficients in these working columns. Both shift alike."""
    parts = []
    for basis, other_basis, span in zip(working.bases, other.bases, other.spans, strict=True):
        shifted = other_basis.to_shifted(other.coef[span])[basis.kept]
        if len(basis.replaced):
            to_shifted = basis.to_shifted(np.eye(len(basis.kept)))[basis.kept]
            shifted = np.linalg.solve(to_shifted, shifted)
        parts.append(shifted)
    return np.concatenate(parts)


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
