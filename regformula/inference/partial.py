"""Some terms of a sum of squares, with the others partialled out.

By the Frisch-Waugh-Lovell theorem their coefficients are the full model's. Taking them from that
model also gives its degrees of freedom and leverages, which a regression of residuals gets wrong.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from regformula.core.capabilities import Deviance
from regformula.core.fit import Estimate, Fit
from regformula.data.values import Array
from regformula.design.layout import Layout
from regformula.errors import Error, FormulaError, closest, listing
from regformula.inference.residuals import residuals

_NOTE = "Partialled out:"


def partial(fit: Fit, labels: Sequence[str]) -> Fit:
    """Return the fit that reports only the given terms or columns."""
    deviance = fit.find(Deviance)
    if deviance is None or not deviance.is_quadratic:
        raise Error("Partialling out needs a linear model fitted by least squares.")
    return replace(fit, estimate=focused(fit.estimate, fit.design.layout, labels))


def focused(estimate: Estimate, layout: Layout, labels: Sequence[str]) -> Estimate:
    """Return a least-squares estimate that reports only the given terms or columns."""
    columns: list[int] = []
    for label in labels:
        if label not in layout.spans and label not in layout.names:
            raise FormulaError(f"The model has no term {label!r}. {closest(label, layout.spans)}")
        columns += layout.spans[label] if label in layout.spans else [layout.names.index(label)]
    if not columns:
        raise FormulaError('A partitioned model needs a focal term, as in "y ~ z".')
    controls = [label for label, span in layout.spans.items() if set(span) - set(columns)]
    notes = [note for note in estimate.notes if not note.startswith(_NOTE)]
    return replace(
        estimate,
        shown=columns,
        statistics={**estimate.statistics, "partial_rsquared": _partial_rsquared},
        notes=[*notes, f"{_NOTE} {listing(controls, 12, quote=False) or 'nothing'}."],
        focus=tuple(labels),
    )


def _focal_factors(fit: Fit) -> tuple[Array, Array, Array]:
    """Return which focal columns have an estimate, and Q and R with R'R their unit covariance."""
    known = np.isfinite(fit.params)
    orthonormal, triangle = np.linalg.qr((fit.gradients[known] @ fit.working.triangle).T)
    return known, orthonormal, triangle


def _partial_rsquared(fit: Fit) -> float:
    """Return the share of what the controls leave that the focal terms explain."""
    known, _, triangle = _focal_factors(fit)
    effects = np.linalg.solve(triangle.T, fit.params[known])
    left = effects @ effects + fit.statistic("ssr")
    return float(effects @ effects / left) if left else np.nan


def residualized(fit: Fit) -> pd.DataFrame:
    """Return the response and the focal columns, less their regressions on the controls."""
    known, orthonormal, triangle = _focal_factors(fit)
    # With V the covariance, the focal columns' residuals are X V[:, focal] V[focal, focal]⁻¹.
    weights = fit.working.triangle @ np.linalg.solve(triangle, orthonormal.T).T
    columns = fit.design.dot(weights)
    response = residuals(fit, "response") + columns @ fit.params[known]
    frame = pd.DataFrame(columns, fit.design.index, fit.names[known])
    frame = frame.reindex(columns=fit.names, fill_value=0.0)
    frame.insert(0, fit.schema.response, response)
    return frame
