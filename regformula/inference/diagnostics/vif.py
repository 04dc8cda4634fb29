"""Variance inflation factors.

With V the covariance of the slopes, a term's generalised variance inflation factor is
det(V[term]) det(V⁻¹[term]) (Fox and Monette 1992).
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.linalg import solve_triangular

from regformula.core.fit import Fit
from regformula.core.working import LinearPredictor
from regformula.data.values import Array
from regformula.numerics.least_squares import regress


def vif(fit: Fit) -> pd.DataFrame:
    """Return each term's factor, its degrees of freedom, and the factor's root per column."""
    fit.require_covariance("variances to inflate")
    fit.working.require_terms("vif()")
    predictor, root = _information_root(fit)
    layout, kept = predictor.basis.layout, predictor.basis.kept
    # V = F F' with F triangular, so V⁻¹ = G'G with G the inverse of F.
    slopes = kept >= int(layout.has_intercept)
    factor, kept = predictor.to_raw(root)[kept][slopes][:, slopes], kept[slopes]
    inverse = solve_triangular(factor, np.eye(len(factor))) if len(factor) else factor
    is_tied = np.zeros(len(layout.names), dtype=bool)
    if predictor.null:
        is_tied = np.asarray(predictor.null.raw().any(axis=1))
    is_infinite = np.isinf(fit.working.main.marked(np.zeros(len(layout.names))))
    rows = {}
    for label, span in layout.spans.items():
        if label == "Intercept" or not span:
            continue
        own = (kept >= span.start) & (kept < span.stop)
        gvif = np.exp(_log_determinant(factor[own].T) + _log_determinant(inverse[:, own]))
        if is_infinite[span].any():
            gvif = np.nan
        elif is_tied[span].any():
            gvif = np.inf
        rows[label] = (gvif, len(span), gvif ** (0.5 / len(span)))
    return pd.DataFrame(rows.values(), pd.Index(rows, name="term"), ["gvif", "df", "gvif_adjusted"])


def _information_root(fit: Fit) -> tuple[LinearPredictor, Array]:
    """Return the triangular root of the covariance whose inflation is measured.

    With a link, rows count by their information, as in R's car. Otherwise, or with several linear
    predictors, it is the collinearity of the columns themselves.
    """
    working = fit.working
    if len(working.predictors) == 1 and (working.root is not None or fit.link.name != "identity"):
        return working.main, working.triangle
    regression = regress(fit.design)
    predictor = LinearPredictor(regression.design.basis, null=regression.null)
    return predictor, regression.root


def _log_determinant(columns: Array) -> float:
    """Return the logarithm of det(A'A)."""
    return float(2 * np.log(np.abs(np.linalg.qr(columns).R.diagonal())).sum())
