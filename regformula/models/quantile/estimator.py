"""Quantile regression: the exact optimum, with standard errors that allow for unequal spread.

The q-th quantile of the response is x·b, where b minimises

    Σ w ρ(y − x·b),    ρ(r) = r (q − [r < 0])

(Koenker and Bassett 1978, "Regression quantiles"). Several quantiles are several linear predictors
with one joint covariance, so they can be tested against each other.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Unpack

import numpy as np
import pandas as pd

from regformula.compat import twins
from regformula.core.capabilities import (
    Capability,
    Cautions,
    Comparable,
    Conventions,
    Lacks,
    Leverage,
    OwnCovariance,
    PredictionLoss,
    Residuals,
)
from regformula.core.fit import ROW_OPTIONS, Estimate, Fit
from regformula.core.predictor import Predictor
from regformula.core.quantities import ESTIMATE_AND_ENDS
from regformula.core.statistics import Label
from regformula.core.working import LinearPredictor, Working
from regformula.data.values import Array
from regformula.design.block import times
from regformula.design.design import Design
from regformula.errors import ConvergenceError, Error, choose, count, listing
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.quantile.covariance import (
    KERNELS,
    RULES,
    CheckScores,
    Density,
    DensityDegrees,
    covariance_of,
    loss_weights,
    root_of,
    unsupported_coefficients,
)
from regformula.models.quantile.programme import Vertex, minimise_check_loss
from regformula.numerics.dense import Dense, quantile, variance_weights
from regformula.records import record
from regformula.report.layout import SummaryLayout
from regformula.report.plots import Plots, canvas
from regformula.report.plots.canvas import literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


# The most panels in the plot of coefficients.
_MOST_PANELS = 24
# The most of them side by side.
_ACROSS = 3
_SANDWICH = OwnCovariance("sandwich", "Powell's kernel sandwich, which allows for unequal spread")
_LAYOUT = SummaryLayout(
    "model response date nobs df_model df_resid q prsquared bandwidth sparsity",
    left="response model q date time cov",
    right="prsquared bandwidth sparsity nobs df_resid df_model",
    title="Quantile regression",
    labels={
        "q": Label("Quantile", "%g", compared="%g"),
        "bandwidth": Label("Bandwidth", "%#.4g"),
        "sparsity": Label("Sparsity", "%#.4g"),
    },
)


@model_function
def quantreg(formula: str, data: object, **options: Unpack[Options]) -> Model:
    """Make a quantile regression.

    Its ``fit`` takes ``q``, which is 0.5 by default and may be a list, and statsmodels'
    ``kernel`` and ``bandwidth``. Errors are by default a sandwich, which allows for unequal spread.
    ``vcov="robust"`` and ``vcov="iid"`` are statsmodels', which do not.

    Parameters
    ----------
    formula, data
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> engel = rf.datasets.load("quantreg::engel")
    >>> res = rf.quantreg("foodexp ~ income", engel).fit(q=0.9)
    >>> res.params.round(3).to_dict()
    {'Intercept': 67.351, 'income': 0.686}
    """
    return make_model(formula, data, QuantReg(), options)


@dataclass(frozen=True)
class QuantReg:
    """The minimum of the check loss, at one quantile or several."""

    supports = ROW_OPTIONS

    def fit(
        self,
        design: Design,
        q: float | Sequence[float] = 0.5,
        vcov: str = "sandwich",
        kernel: str = "epa",
        bandwidth: str = "hsheather",
        max_iter: int = 1000,
        p_tol: float = 0.0,
    ) -> Estimate:
        """Estimate the coefficients. They are exact, and so within any ``p_tol``."""
        levels, is_several = _checked_quantiles(q), np.ndim(q) > 0
        choose("value for vcov=", vcov, ["sandwich", "robust", "iid"])
        choose("kernel", kernel, KERNELS)
        choose("bandwidth", bandwidth, RULES)
        dense = Dense.of(design, "Quantile regression")
        factors, rows = dense.factors, dense.rows
        x, y = times(rows.weights, dense.x), times(rows.weights, dense.y)
        root = factors.root if rows.weights is None else root_of(x, None)
        vertices = [minimise_check_loss(x, y, level, root) for level in levels]
        if (iterations := max(vertex.iterations for vertex in vertices)) > max_iter:
            raise ConvergenceError(f"The fit needs {count(iterations, 'step')}. Raise max_iter.")

        densities = [
            Density.of(dense, level, vertex, kernel, bandwidth, vcov)
            for level, vertex in zip(levels, vertices, strict=True)
        ]
        # The programme's root squares the frequencies along with the weights. This one must not.
        is_weighted = variance_weights(rows) is not None
        root = root_of(dense.x, loss_weights(dense)) if is_weighted else factors.root
        own_covariance = OwnCovariance("nonrobust", f'from a kernel density (vcov="{vcov}")')
        of_sandwich: list[Capability] = []
        if vcov == "sandwich":
            own_covariance = _SANDWICH
            of_sandwich = [
                DensityDegrees.of(dense, root, densities),
                Cautions(unsupported_coefficients),
            ]
        by_quantile = {
            "q": levels,
            "prsquared": [_prsquared(dense, *pair) for pair in zip(levels, vertices, strict=True)],
            "sparsity": [density.sparsity for density in densities],
            "bandwidth": [density.bandwidth for density in densities],
        }
        names = tuple(f"q={level:.10g}" if is_several else "" for level in levels)
        predictors = [LinearPredictor(factors.design.basis, n, null=factors.null) for n in names]
        coef = np.concatenate([vertex.coef for vertex in vertices])
        own = {} if is_several else {name: values[0] for name, values in by_quantile.items()}
        is_unique = all(vertex.is_unique for vertex in vertices)
        return Estimate.of(
            Working.of(predictors, coef, covariance_of(dense, root, densities, vcov)),
            design.nobs - len(x),
            _warnings(densities, vertices),
            name="QuantReg",
            statistics={**own, "iterations": iterations, "converged": True},
            tables={"Quantiles": _quantile_table(by_quantile)} if is_several else {},
            predictors=dict.fromkeys(["mean", "linear"], Quantiles(names)) if is_several else {},
            capabilities=[
                CheckScores(
                    tuple(levels),
                    tuple(density.window for density in densities),
                    tuple(density.bread for density in densities),
                ),
                *of_sandwich,
                CheckLoss(tuple(levels)),
                Lacks(Leverage, "A quantile fit has no leverages. Use the default errors, or HC1."),
                twins.Twin(partial(twins.quantile, is_unique=is_unique)),
                Residuals({}),
                _LAYOUT,
                Plots({"quantiles": _plot_quantiles}, "quantiles") if is_several else Plots({}),
            ],
            exemptions={"scores": "they are steps, which have no slope and need not sum to zero"},
            conventions=Conventions(
                mean="the quantile",
                left_sides=tuple(f"Q{level:g}[{design.schema.response}]" for level in levels),
            ),
            own_covariance=own_covariance,
            comparable=Comparable((self, *levels)),
        )


@record("quantreg.quantiles")
@dataclass(frozen=True)
class Quantiles(Predictor):
    """Several quantiles, each of which is its own linear predictor."""

    outcomes: Sequence[str] = ()

    def index(self, eta: Array) -> Array:
        """Return the linear predictors."""
        return eta

    def index_gradient(self, eta: Array) -> Array:
        """Return the identity."""
        return np.broadcast_to(np.eye(len(eta))[:, :, None], (len(eta), *eta.shape))

    def index_curvature(self, eta: Array, direction: Array) -> Array:
        """Return 0."""
        return np.broadcast_to(0.0, (len(eta), *eta.shape))


@dataclass(frozen=True)
class CheckLoss(PredictionLoss):
    """The loss ρ that the fit minimises. A squared error would favour the mean."""

    levels: tuple[float, ...]

    name = "check_loss"

    def of(self, y: Array, predictions: Array) -> Array:
        """Return each row's ρ, averaged over the quantiles."""
        return np.asarray(_check_loss(y[:, None] - predictions, np.array(self.levels)).mean(axis=1))


def _checked_quantiles(q: float | Sequence[float]) -> list[float]:
    levels = np.atleast_1d(q)
    is_numbers = levels.ndim == 1 and levels.dtype.kind == "f" and len(levels) > 0
    if not is_numbers or not ((levels > 0) & (levels < 1)).all():
        raise Error(f"q must be strictly between 0 and 1, or a list of such numbers, not {q!r}.")
    if len(np.unique(levels.round(9))) < len(levels):
        raise Error(f"q repeats a quantile: {listing(levels.tolist())}.")
    return [float(level) for level in levels]


def _prsquared(dense: Dense, q: float, vertex: Vertex) -> float:
    """Return the share of a constant's loss that the fit removes (Koenker and Machado 1999)."""
    rows = dense.rows
    if variance_weights(rows) is None:
        constant = quantile(dense.y, q, rows.repeats)
    else:
        constant = float(np.quantile(dense.y, q, weights=rows.weights, method="inverted_cdf"))
    null = float(_check_loss(times(rows.weights, dense.y - constant), q).sum())
    return 1 - float(_check_loss(vertex.resid, q).sum()) / null if null else np.nan


def _check_loss(resid: Array, q: Array | float) -> Array:
    return np.maximum(q * resid, (q - 1) * resid)


def _warnings(densities: list[Density], vertices: list[Vertex]) -> list[str]:
    warnings = []
    if tied := [d.q for d, vertex in zip(densities, vertices, strict=True) if not vertex.is_unique]:
        warnings.append(
            f"The fit at q = {listing(tied)} is not unique: other coefficients have the same loss, "
            "as with the median of an even number of values. This is the lowest such fit."
        )
    if lost := [density.q for density in densities if np.isnan(density.window.radius)]:
        warnings.append(
            f"The fit at q = {listing(lost)} passes through half the rows or more, so the "
            "residuals have no density and the standard errors are NaN."
        )
    return warnings


def _quantile_table(by_quantile: Mapping[str, object]) -> pd.DataFrame:
    """Return each quantile's statistics, under the labels that a single fit gives them."""
    table = pd.DataFrame(by_quantile).set_index("q")
    return table.rename(columns=lambda name: _LAYOUT.label(name).text)


def _plot_quantiles(
    fit: Fit, variable: str | None, by: str | None, ax: Axes | None, alpha: float
) -> Figure:
    """Draw each coefficient against the quantile, as in the plot of R's ``summary.rqs``.

    There is a panel for each column, or for those of the term that ``variable`` names.
    """
    levels, layout = np.array(fit.require(CheckScores, "quantiles").levels), fit.design.layout
    columns = list(range(len(layout.names)))
    if variable is not None:
        choices = {name: [i] for i, name in enumerate(layout.names)} | layout.spans
        choose("term", variable, choices)
        columns = list(choices[variable])
    if by or (ax and len(columns) > 1) or len(columns) > _MOST_PANELS:
        raise Error(
            f'The "quantiles" plot has a panel for each column, at most {_MOST_PANELS}, and takes '
            "no by=. With ax=, name one column as variable=."
        )
    if ax is None:
        across = min(len(columns), _ACROSS)
        down = math.ceil(len(columns) / across)
        grid = canvas.axes(down, across, (3.2 * across, 2.7 * down), layout="constrained")
        panels = list(np.ravel(grid))
        for spare in panels[len(columns) :]:
            spare.remove()
    else:
        panels = [ax]
    order = np.argsort(levels)
    table = fit.coefficients.columns(alpha).reshape(len(levels), len(layout.names), -1)[order]
    for panel, column in zip(panels, columns, strict=False):
        estimate, low, high = table[:, column, ESTIMATE_AND_ENDS].T
        panel.fill_between(levels[order], low, high, alpha=0.2, linewidth=0)
        panel.plot(levels[order], estimate, "o-", markersize=4)
        panel.set(xlabel="Quantile", title=literal(layout.names[column]))
    return canvas.figure_of(panels[0])
