"""A fit in its working basis, where predictions and tests stay accurate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from regformula.caching import cached
from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.design.layout import Layout
from regformula.design.rows import Rows
from regformula.errors import Error, listing
from regformula.estimators.estimate import Estimate
from regformula.numerics.factorization import NullSpace
from regformula.numerics.families import Family, FamilyRows
from regformula.numerics.links import IDENTITY, Link, link_of

if TYPE_CHECKING:
    from regformula.numerics.absorbed import Absorbed
    from regformula.numerics.separation import Separation


@dataclass(frozen=True, eq=False)
class Solution:
    """Coefficients of the working columns, with all that is needed to reason about them.

    Attributes
    ----------
    coef : ndarray
        One for each working column; for least squares, of the response less its centre.
    bread : ndarray
        The inverse information at unit dispersion; ``root`` is its triangular square root.
    params : ndarray
        One for each raw column; NaN or infinite where there is no estimate.
    family : Family, optional
        None for a plug-in, of which only ``bread`` is known.
    style : {"linear", "discrete", "glm", "custom"}
        Which of statsmodels' models its statistics and tables follow.
    reported : list of int, optional
        The raw columns to show, if not all.
    flaws : tuple of str
        Notes that also deserve a warning.
    options : mapping
        What a plug-in's ``fit`` was given, for `refit`.
    """

    design: Design
    coef: Array
    bread: Array
    params: Array
    df_resid: float
    name: str
    style: str
    scale: float = 1.0
    use_t: bool = True
    link: Link = IDENTITY
    family: Family | None = None
    root: Array | None = None
    deviance: float = np.nan
    estimator: Any = None
    null: NullSpace | None = None
    separation: Separation | None = None
    absorbed: Absorbed | None = None
    reported: list[int] | None = None
    observed: bool = False
    is_perfect: bool = False
    details: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    flaws: tuple[str, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, estimate: Estimate, design: Design, estimator: Any) -> Solution:
        """Return an estimate's working state; for a plug-in, that is its raw columns."""
        name = type(estimator).__name__
        if not isinstance(estimate, Estimate):
            raise Error(f"{name}.fit() must return an rf.Estimate, not {type(estimate).__name__}.")
        if estimate.solution is not None and estimate.params is estimate.solution.params:
            return estimate.solution
        params, cov = np.array(estimate.params, dtype=float), np.array(estimate.cov, dtype=float)
        width = len(design.names)
        if params.shape != (width,) or cov.shape != (width, width):
            raise Error(
                f"{name}.fit() returned params of shape {params.shape} and cov of shape "
                f"{cov.shape}, but the design has {width} columns."
            )
        return cls(
            design,
            coef=params,
            bread=cov,
            params=params,
            df_resid=estimate.df_resid,
            name=estimate.name or name,
            style="custom",
            use_t=estimate.use_t,
            link=link_of(estimate.link),
            estimator=estimator,
            details=dict(estimate.statistics),
            notes=tuple(estimate.notes),
        )

    def estimate(self) -> Estimate:
        """Return this as the estimate that the protocol asks for."""
        return Estimate(
            self.params, self.classical, self.df_resid, self.link, self.use_t, solution=self
        )

    @cached
    def classical(self) -> Array:
        """The model-based covariance of the raw coefficients."""
        return self.raw_covariance(self.scale * self.bread)

    @property
    def rank(self) -> int:
        """The number of columns that are not aliased, absorbed levels included."""
        aliased = len(self.null.columns) if self.null else 0
        return (
            len(self.params)
            - aliased
            + (self.absorbed.rank - self.absorbed.constant if self.absorbed else 0)
        )

    def refit(self, layout: Layout | None = None, rows: Rows | None = None) -> Solution:
        """Fit again with the same estimator, on other columns or other rows."""
        design = self.design.with_layout(layout or self.design.layout)
        design = design if rows is None else design.with_rows(rows)
        again = Solution.of(self.estimator.fit(design, **self.options), design, self.estimator)
        return replace(again, options=self.options)

    def to_raw(self, working: Array) -> Array:
        """Map coefficients of the working columns, or a matrix of them, to the raw columns."""
        raw = self.design.basis.to_raw(working)
        return self.null.zeroed(raw) if self.null else raw

    def raw_covariance(self, working: Array) -> Array:
        """Map a covariance to the raw columns, with NaN where there is no finite estimate."""
        cov = self.to_raw(self.to_raw(working).T)
        cov += cov.T
        cov /= 2
        if not (finite := np.isfinite(self.params)).all():
            cov[~finite], cov[:, ~finite] = np.nan, np.nan
        return cov

    @cached
    def mapping(self) -> Array:
        """`to_raw` as a matrix."""
        return self.to_raw(np.eye(len(self.coef)))

    def predictor(self, block: Block) -> Array:
        """Return the linear predictor: infinite in separated rows."""
        eta = block.dot(self.coef) + block.basis.shift.response
        if block.rows.offset is not None:
            eta += block.rows.offset
        if self.absorbed:
            eta += block.explained[-1]
        if self.separation:
            return self.separation.limits(self.separation.null.departures(block), eta)
        return eta

    def at(self, block: Block) -> FamilyRows:
        """Return the residuals, scores and information of a block of the fitted rows."""
        assert self.family is not None
        weights = block.rows.weights
        if self.style == "linear":
            return FamilyRows(self.family, IDENTITY, block.target, block.dot(self.coef), weights)
        # At this η the mean has reached its limit, and unlike infinity it makes no NaN.
        eta = self.predictor(block)
        if self.separation:
            eta = np.nan_to_num(eta, posinf=1e150, neginf=-1e150)
        with np.errstate(over="ignore"):
            return FamilyRows(self.family, self.link, block.response, eta, weights)

    def leverage(self, block: Block, at: FamilyRows) -> Array:
        """Return the diagonal of the hat matrix; with frequency weights, of one repeat of a row."""
        assert self.root is not None
        whitened = block.dot(self.root)
        leverage = np.einsum("ij,ij->j", whitened, whitened)
        information = at.information(self.observed)
        leverage *= 1 if information is None else information
        frequencies = block.rows.frequencies
        return np.asarray(leverage if frequencies is None else leverage / frequencies)

    def with_aliases(self) -> Solution:
        """Return the solution with NaN for its aliased columns, and notes that explain them."""
        if self.null is None:
            return self
        names, params = self.design.layout.names, self.params.copy()
        params[self.null.columns] = np.nan
        raw = self.null.raw()
        reasons = [
            _relation(names, column, vector, bool(self.absorbed))
            for column, vector in zip(self.null.columns[:9].tolist(), raw.T, strict=False)
        ]
        more = len(self.null.columns) - 8
        text = "; ".join(reasons[:8]) + (f"; and {more:,} more" if more > 0 else "")
        flaw = f"Aliased columns have no estimate (NaN): {text}."
        return replace(self, params=params, flaws=(*self.flaws, flaw))


def _relation(names: Sequence[str], column: int, vector: Array, is_absorbed: bool) -> str:
    """Write a vanishing combination as an equation for its aliased column."""
    parts = []
    for i in np.flatnonzero(vector).tolist():
        if i != column and not (is_absorbed and names[i] == "Intercept"):
            weight = -vector[i] / (vector[column] or 1)
            size = f"{abs(weight):.6g}"
            term = (
                size
                if names[i] == "Intercept"
                else names[i]
                if size == "1"
                else f"{size}*{names[i]}"
            )
            parts.append(f"{'-' if weight < 0 else '+'} {term}")
    if is_absorbed:
        if not parts:
            return f"{names[column]} is absorbed by the fixed effects"
        parts.append("+ fixed effects")
    if not parts:
        return f"{names[column]} is 0 in every row"
    if len(parts) > 8:
        others = [names[i] for i in np.flatnonzero(vector).tolist() if i != column]
        return f"{names[column]} is a combination of {listing(others, 4, quote=False)}"
    text = " ".join(parts)
    return f"{names[column]} = {text[2:] if text[0] == '+' else '-' + text[2:]}"
