"""Partitioned regression: some terms' coefficients, with the others partialled out.

By the Frisch-Waugh-Lovell theorem these are the full model's coefficients. Taking them from that
model also gives its degrees of freedom and leverages, which a regression of residuals gets wrong.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.errors import Error, FormulaError, closest, listing
from regformula.estimators.estimate import Estimate
from regformula.estimators.least_squares import LeastSquares, solve
from regformula.estimators.solution import Solution
from regformula.formula.terms import term_label


@dataclass(frozen=True)
class Partitioned:
    """Least squares that reports the focal terms only."""

    supports = LeastSquares.supports

    def fit(self, design: Design) -> Estimate:
        """Estimate the coefficients."""
        assert design.origin is not None
        return focus(solve(design), [term_label(t) for t in design.origin.request.focal]).estimate()


def focus(solution: Solution, labels: Sequence[str]) -> Solution:
    """Return a linear solution that reports only the given terms or columns."""
    if solution.style != "linear":
        raise Error("Partialling out needs a linear model fitted by least squares.")
    layout, columns = solution.design.layout, list[int]()
    for label in labels:
        if label not in layout.spans and label not in layout.names:
            raise FormulaError(f"The model has no term {label!r}. {closest(label, layout.spans)}")
        columns += layout.spans[label] if label in layout.spans else [layout.names.index(label)]
    if not columns:
        raise FormulaError('A partitioned model needs a focal term, as in "y ~ z".')
    controls = [k for k, span in layout.spans.items() if set(span) - set(columns)]
    note = f"Partialled out: {listing(controls, 12, quote=False) or 'nothing'}."
    notes = tuple(text for text in solution.notes if not text.startswith("Partialled out:"))
    details = {**solution.details, "focal": list(labels)}
    return replace(solution, reported=columns, details=details, notes=(*notes, note))


def _directions(solution: Solution) -> tuple[list[int], Array, Array]:
    """Return the estimable focal columns, and the QR factors of their covariance's root."""
    assert solution.root is not None and solution.reported is not None
    columns = [i for i in solution.reported if np.isfinite(solution.params[i])]
    basis, triangle = np.linalg.qr((solution.mapping[columns] @ solution.root).T)
    return columns, basis, triangle


def partial_rsquared(solution: Solution) -> float:
    """Return the share of what the controls leave that the focal terms explain."""
    columns, _, triangle = _directions(solution)
    effects = np.linalg.solve(triangle.T, solution.params[columns])
    left = effects @ effects + solution.deviance
    return float(effects @ effects / left) if left else np.nan


def residualized(solution: Solution) -> pd.DataFrame:
    """Return the response and the focal columns, less their regressions on the controls."""
    columns, basis, triangle = _directions(solution)
    # The residual of the focal columns on the rest is X V[:, focal] V[focal, focal]⁻¹.
    assert solution.root is not None
    weights = solution.root @ np.linalg.solve(triangle, basis.T).T
    params, at = solution.params[columns], solution.at

    def rows(block: Block) -> Array:
        focal = block.dot(weights)
        return np.vstack([at(block).residual + params @ focal, focal])

    design = solution.design
    assert solution.reported is not None
    response, names = design.schema.response, design.layout.names
    frame = pd.DataFrame(
        design.collect(rows).T, design.index, [response, *(names[i] for i in columns)]
    )
    return frame.reindex(columns=[response, *(names[i] for i in solution.reported)], fill_value=0.0)
