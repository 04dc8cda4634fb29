"""An estimate in working columns, where predictions and tests stay accurate.

A model has one or more linear predictors η_k = W_k θ_k. The working columns W_k span the same
space as the formula's raw columns, but are well conditioned and have full rank (see
`regformula.design.basis`). All inference is done on θ, and only the answers are mapped to the
parameters that users see.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from regformula.caching import cached
from regformula.data.values import Array
from regformula.design.basis import Basis, Shift
from regformula.design.block import Block, Stack, spans_of
from regformula.design.design import Design
from regformula.design.layout import Group, Layout
from regformula.design.rows import Rows
from regformula.errors import Error, listing
from regformula.numerics.absorbed.factors import Absorbed
from regformula.numerics.factorization import NullSpace
from regformula.numerics.separation import Separation, at_limits, combine

# How many equations a warning of aliasing spells out, and how many terms each may have.
_MOST_SHOWN = 8
# The one column of every further parameter.
CONSTANT = Basis.of(
    Shift(Layout(["Intercept"], [Group((), (), [0])], {"Intercept": range(1)}, [0.0]))
)


@dataclass(frozen=True, eq=False)
class LinearPredictor:
    """A named run of coefficients on the columns of one part of the formula.

    Parameters
    ----------
    basis : Basis
        Its working columns, as in ``design.basis``.
    name : str
        What tells its coefficients from those of other predictors, such as an outcome.
    part : str, optional
        The further part of the formula that it reads, if not the main one.
    has_offset : bool
        Whether the offset is added to it.
    null : NullSpace, optional
        The combinations of its columns that vanish in the fitted rows.
    separation : Separation, optional
        The directions in which its coefficients are infinite.
    absorbed : Absorbed, optional
        The factors whose effects it includes.
    """

    basis: Basis
    name: str = ""
    part: str | None = None
    has_offset: bool = True
    null: NullSpace | None = None
    separation: Separation | None = None
    absorbed: Absorbed | None = None

    @classmethod
    def constant(cls, name: str) -> LinearPredictor:
        """Return a further parameter, such as a threshold or a log variance."""
        return cls(CONSTANT, name, has_offset=False)

    @property
    def is_constant(self) -> bool:
        """Whether this is a further parameter, the same in every row."""
        return not self.has_offset and self.basis.layout.names == ["Intercept"]

    @property
    def absorbs(self) -> bool:
        """Whether it includes the effects of absorbed factors."""
        return self.absorbed is not None

    @property
    def names(self) -> list[str]:
        """The names of its raw coefficients."""
        columns = self.basis.layout.names
        if not self.name:
            return columns
        return [self.name] if self.is_constant else [f"{self.name}:{name}" for name in columns]

    @property
    def rank(self) -> int:
        """How many of its coefficients are not aliased, absorbed levels included."""
        aliased = len(self.null.columns) if self.null else 0
        absorbed = self.absorbed.rank - self.absorbed.constant if self.absorbed else 0
        return len(self.basis.layout.names) - aliased + absorbed

    def offset(self, rows: Rows) -> Array | None:
        """Return its offset in some rows, if it has one."""
        return rows.offset_of(self.part) if self.has_offset else None

    def locate(self, rows: Rows) -> tuple[Rows, Array]:
        """Return new rows with their absorbed levels, and which of them the fit cannot place."""
        if self.absorbed is None:
            return rows, np.zeros(rows.size, dtype=bool)
        return self.absorbed.locate(rows)

    def values(self, block: Block, coef: Array) -> Array:
        """Return η in a block of its own columns. It is infinite in separated rows."""
        eta = block.dot(coef) + self.basis.shift.response
        if (offset := self.offset(block.rows)) is not None:
            eta += offset
        if self.absorbed:
            eta += block.explained[-1]
        return self.limits(self.separating.departures(block), eta) if self.separating else eta

    @property
    def is_separated(self) -> bool:
        """Whether some of its coefficients have no finite estimate."""
        return self.separation is not None

    @property
    def separated_rows(self) -> int:
        """How many rows are predicted perfectly."""
        return self.separation.rows if self.separation else 0

    @property
    def separating(self) -> NullSpace | None:
        """The directions that the other rows leave undetermined."""
        return self.separation.null if self.separation else None

    @property
    def separated_names(self) -> list[str]:
        """The names of the coefficients that separation leaves without a finite estimate."""
        if self.separation is None:
            return []
        first = self.absorbed.constant if self.absorbed else 0
        diverging = np.flatnonzero(self.separation.coefficient_signs(self.null) != 0)
        return [self.names[i] for i in diverging if i >= first]

    def limits(self, moves: Array, values: Array) -> Array:
        """Return linear functions of η at their limits, given their moves along `separating`."""
        return self.separation.limits(moves, values) if self.separation else values

    def without_limits(self) -> LinearPredictor:
        """Return the predictor with the finite values at which the search ended."""
        return replace(self, separation=None) if self.separation else self

    def with_net_effects(self, coef: Array) -> LinearPredictor:
        """Return the same η, with one effect for each absorbed level.

        The fit has each level's mean of every column, which for a level with one row is that row.
        A prediction needs only two things of them: the level's effect, ȳ - x̄'b, and the products
        x̄'v with the null vectors v, which tell whether it is estimable. So the means become zero,
        but for values in the aliased columns that give the same products.
        """
        free = [null for null in (self.null, self.separating) if null]
        aliased = np.delete(np.arange(len(self.basis.layout.names)), self.basis.kept)
        shifted, tables = self.basis.to_shifted(coef), []
        for table in self.basis.effects:
            means, net = table[:, :-1], np.zeros(table.shape)
            net[:, -1] = table[:, -1] - means @ shifted
            if free:
                products = np.vstack([null.cleaned((means @ null.vectors).T) for null in free])
                vectors = np.hstack([null.vectors[aliased] for null in free])
                net[:, aliased] = np.linalg.lstsq(vectors.T, products, rcond=None)[0].T
            tables.append(net)
        return replace(self, basis=replace(self.basis, effects=tuple(tables)))

    def to_raw(self, working: Array) -> Array:
        """Map a change of its working coefficients, or a matrix of them, to the raw columns."""
        raw = self.basis.to_raw(working)
        return self.null.zeroed(raw) if self.null else raw

    @cached
    def gradients(self) -> Array:
        """`to_raw` as a matrix."""
        return self.to_raw(np.eye(len(self.basis.kept)))

    def params(self, coef: Array) -> Array:
        """Return its raw coefficients: NaN if aliased or absorbed, infinite if separated."""
        raw = self.to_raw(coef)
        raw[:1] += self.basis.shift.response
        return self.marked(raw)

    def marked(self, raw: Array) -> Array:
        """Return raw coefficients with NaN or an infinity for those that have no estimate."""
        raw = raw.copy()
        if self.separation:
            raw = at_limits(raw, self.separation.coefficient_signs(self.null))
        if self.null:
            raw[self.null.columns] = np.nan
        if self.absorbed:
            raw[: self.absorbed.constant] = np.nan
        return raw


@dataclass(frozen=True, eq=False)
class Working:
    """The coefficients θ of the working columns, and their relation to the parameters.

    Make one with `Working.of`.

    Attributes
    ----------
    predictors : tuple of LinearPredictor
    coef : ndarray
        θ: the predictors' coefficients, joined.
    bread : ndarray
        The covariance of θ at unit dispersion: for a likelihood, the inverse information. It is
        empty if the estimate has no covariance.
    params : ndarray
        The parameters that are reported.
    scale : float
        The dispersion. The model's own covariance of θ is ``scale * bread``.
    root : ndarray, optional
        The upper triangle U with U U' = ``bread``, if the estimator has it to full accuracy.
    jacobian : ndarray, optional
        The derivatives of ``params`` (rows) in the raw coefficients (columns), if they are not
        the same thing: as where alpha is reported and log alpha estimated.
    """

    predictors: tuple[LinearPredictor, ...]
    coef: Array
    bread: Array
    params: Array
    scale: float = 1.0
    root: Array | None = None
    jacobian: Array | None = None

    @classmethod
    def of(
        cls,
        predictors: Sequence[LinearPredictor],
        coef: Array,
        bread: Array,
        scale: float = 1.0,
        root: Array | None = None,
    ) -> Working:
        """Return the estimate whose parameters are the predictors' raw coefficients."""
        spans = spans_of([predictor.basis for predictor in predictors])
        params = [p.params(coef[span]) for p, span in zip(predictors, spans, strict=True)]
        return cls(tuple(predictors), coef, bread, np.concatenate(params), scale, root)

    def reported_as(self, params: Array, jacobian: Array) -> Working:
        """Return the same estimate under other parameters, given their `jacobian`."""
        return replace(self, params=params, jacobian=jacobian)

    @property
    def has_covariance(self) -> bool:
        """Whether there is a ``bread``."""
        return len(self.bread) == len(self.coef)

    @property
    def main(self) -> LinearPredictor:
        """The first predictor, which in most models is the only one."""
        return self.predictors[0]

    @property
    def has_inputs(self) -> bool:
        """Whether some predictors have no columns, and only pass data on to a nonlinear mean."""
        return any(p.part and not p.basis.layout.names for p in self.predictors)

    def require_terms(self, need: str) -> None:
        """Raise if the parameters are not the coefficients of terms, which ``need`` is about."""
        if self.has_inputs:
            raise Error(
                f"{need} is about a model's terms, and a nonlinear curve has parameters instead. "
                'See summary2(), f_test(), slopes() and plot("fit"), or rf.anova for two curves.'
            )

    @cached
    def bases(self) -> list[Basis]:
        """Each predictor's working columns."""
        return [predictor.basis for predictor in self.predictors]

    @cached
    def spans(self) -> list[slice]:
        """Where each predictor's coefficients are in θ."""
        return spans_of(self.bases)

    @cached
    def for_new_rows(self) -> Working:
        """The same with net absorbed effects, which is all that a saved fit keeps of them."""
        if not self.main.absorbs:
            return self
        main = self.main.with_net_effects(self.coef[self.spans[0]])
        return replace(self, predictors=(main, *self.predictors[1:]))

    @property
    def rank(self) -> int:
        """The number of coefficients that are not aliased, absorbed levels included."""
        return sum(predictor.rank for predictor in self.predictors)

    def linear(self, stack: Stack) -> Array:
        """Return the linear predictors of some rows, with a row for each predictor."""
        parts = zip(self.predictors, stack.blocks, self.spans, strict=True)
        values = [predictor.values(block, self.coef[span]) for predictor, block, span in parts]
        return values[0][None] if len(values) == 1 else np.array(values)

    @property
    def is_separated(self) -> bool:
        """Whether the coefficients of any predictor are infinite."""
        return any(predictor.is_separated for predictor in self.predictors)

    def without_separated_rows(self, design: Design) -> Design:
        """Return the fitted design on the rows whose first linear predictor is finite."""
        if not self.main.is_separated:
            return design
        # A block may be in other columns, such as those of a further part of the formula.
        return design.restricted(
            lambda block: np.isfinite(self.linear(Stack(block, self.bases))[0])
        )

    def where_stopped(self, stack: Stack) -> Array:
        """Return `linear` with the large finite values at which the search ended."""
        finite = tuple(predictor.without_limits() for predictor in self.predictors)
        return replace(self, predictors=finite).linear(stack)

    def combinations(self, stack: Stack, matrix: Array) -> Array:
        """Return ``matrix @ linear(stack)`` at its limits; NaN where it is not estimable.

        Under separation, a difference of two infinite predictors may be finite.
        """
        values = matrix @ self.where_stopped(stack)
        moves = {}
        for k, (predictor, block) in enumerate(zip(self.predictors, stack.blocks, strict=True)):
            if predictor.null:
                values[np.ix_(matrix[:, k] != 0, predictor.null.departures(block).any(0))] = np.nan
            if predictor.separating:
                moves[k] = predictor.separating.departures(block)
        if not moves:
            return np.asarray(values)
        # The predictors share one cone of directions, so any of them can give the limits.
        separated, departures = self.predictors[min(moves)], np.array(list(moves.values()))
        for line, weights in zip(values, matrix[:, list(moves)], strict=True):
            limits = separated.limits(combine(weights, departures), line)
            line[:] = np.where(np.isnan(line), np.nan, limits)
        return np.asarray(values)

    def combined_coefficients(self, matrix: Array) -> Array:
        """Return ``matrix @`` the raw coefficients at its limits; NaN where it is not estimable."""
        values = matrix @ self.to_params(self.coef)
        if shared := next((p.separation for p in self.predictors if p.separation), None):
            width = shared.null.vectors.shape[1]
            moves = [
                p.separation.raw_directions(p.null)
                if p.separation
                else np.zeros((len(p.names), width))
                for p in self.predictors
            ]
            values = at_limits(values, shared.signs(combine(matrix, np.vstack(moves))))
        values[matrix[:, self.aliased].any(axis=1)] = np.nan
        return np.asarray(values)

    @property
    def aliased(self) -> list[int]:
        """The positions of the aliased columns among all raw coefficients."""
        positions, start = [], 0
        for predictor in self.predictors:
            if predictor.null:
                positions += (start + predictor.null.columns).tolist()
            start += len(predictor.names)
        return positions

    def to_params(self, change: Array) -> Array:
        """Map a change of θ, or a matrix with one in each column, to the parameters."""
        parts = zip(self.predictors, self.spans, strict=True)
        blocks = [predictor.to_raw(change[span]) for predictor, span in parts]
        raw = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
        return raw if self.jacobian is None else self.jacobian @ raw

    @cached
    def gradients(self) -> Array:
        """`to_params` as a matrix: the gradient of each parameter in θ, one in each row."""
        return self.to_params(np.eye(len(self.coef)))

    @property
    def origin(self) -> Array:
        """The constant in ``params = origin + gradients @ coef``."""
        if self.jacobian is not None:
            origin: Array = self.params - self.gradients @ self.coef
            return np.where(np.isfinite(origin), origin, 0.0)
        # The subtraction above would lose the digits that shifting the response has saved.
        origin = np.zeros(len(self.params))
        origin[:1] = self.main.basis.shift.response
        return origin

    def covariance_of_params(self, cov: Array) -> Array:
        """Map a covariance of θ to the parameters, with NaN where there is no finite estimate."""
        mapped = self.to_params(self.to_params(cov).T)
        mapped += mapped.T
        mapped /= 2
        lost = ~np.isfinite(self.params)
        if lost.any():
            mapped[lost], mapped[:, lost] = np.nan, np.nan
        return mapped

    @cached
    def cov(self) -> Array:
        """The model's own covariance of the parameters."""
        if not self.has_covariance:
            return self.bread
        return self.covariance_of_params(self.scale * self.bread)

    @cached
    def triangle(self) -> Array:
        """The upper triangle U with U U' = ``bread``."""
        if self.root is not None:
            return self.root
        return np.asarray(np.linalg.cholesky(self.bread[::-1, ::-1])[::-1, ::-1])

    def following(self, params: Array, cov: Array) -> Working:
        """Return the working form of other parameters and covariance, as a wrapper may set."""
        known = np.isfinite(self.params) & np.isfinite(params)
        to_working = np.linalg.pinv(self.gradients[known], rcond=0)
        coef = self.coef + to_working @ (params - self.params)[known]
        if not len(cov):
            return replace(self, coef=coef, bread=cov, params=params, root=None)
        bread = to_working @ cov[np.ix_(known, known)] @ to_working.T / (self.scale or 1.0)
        return replace(self, coef=coef, bread=bread, params=params, root=None)


def aliasing_warnings(predictors: Sequence[LinearPredictor]) -> list[str]:
    """Return a sentence for each set of columns that has aliased ones."""
    return list(dict.fromkeys(filter(None, map(_aliasing_warning, predictors))))


def _aliasing_warning(predictor: LinearPredictor) -> str:
    null = predictor.null
    if null is None:
        return ""
    names, is_absorbed = predictor.basis.layout.names, predictor.absorbs
    reasons = [
        _relation(names, column, vector, is_absorbed)
        for column, vector in zip(null.columns[:_MOST_SHOWN].tolist(), null.raw().T, strict=False)
    ]
    if (more := len(null.columns) - _MOST_SHOWN) > 0:
        reasons.append(f"and {more:,} more")
    where = f" of the {predictor.part} model" if predictor.part else ""
    return f"Aliased columns{where} have no estimate (NaN): {'; '.join(reasons)}."


def _relation(names: Sequence[str], column: int, vector: Array, is_absorbed: bool) -> str:
    """Write a combination of columns that vanishes as an equation for its aliased column."""
    others = [i for i in np.flatnonzero(vector).tolist() if i != column]
    # Absorbed factors span the constant, so it need not be named beside them.
    shown = [i for i in others if not (is_absorbed and names[i] == "Intercept")]
    parts = [_signed_term(-vector[i] / (vector[column] or 1), names[i]) for i in shown]
    if not parts:
        what = "absorbed by the fixed effects" if is_absorbed else "0 in every row"
        return f"{names[column]} is {what}"
    if is_absorbed:
        parts.append("+ fixed effects")
    if len(parts) > _MOST_SHOWN:
        named = listing([names[i] for i in others], 4, quote=False)
        return f"{names[column]} is a combination of {named}"
    sign, rest = parts[0][0], " ".join(parts)[2:]
    return f"{names[column]} = {'-' if sign == '-' else ''}{rest}"


def _signed_term(weight: float, name: str) -> str:
    sign, size = "-" if weight < 0 else "+", f"{abs(weight):.6g}"
    if name == "Intercept":
        return f"{sign} {size}"
    return f"{sign} {name}" if size == "1" else f"{sign} {size}*{name}"
