"""The search for the maximum of a GLM with absorbed factors.

It is the search of `irls`, with each level's effect among the coefficients. Two things differ.
Rows that are fitted perfectly are dropped, as in fixest, and not kept at their limit. And since a
linear programme over all levels would be too large, separation is proved in another way.

The proof is a z = Wd + Da that is zero in most rows, and in the others has the sign of the row's
side (see `separated_rows`). On the way to infinity Newton's step is nearly such a z. Subtracting
its regression on the rows that it hardly moves makes it exactly zero there. Rows that then lose
their sign join those, until none does. This is in the spirit of the iterative rectifier of
Correia, Guimarães and Zylkin (2019), "Verifying the existence of maximum likelihood estimates for
generalized linear models".
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from regformula.data.values import Array
from regformula.design.basis import Basis
from regformula.design.design import Design
from regformula.errors import count
from regformula.numerics.absorbed.factors import absorb
from regformula.numerics.absorbed.projection import Dummies, within
from regformula.numerics.factorization import Factorization, NullSpace, factorize
from regformula.numerics.glm.deviance import AbsorbedPoint, GlmLikelihood
from regformula.numerics.glm.irls import GlmOptimum, GlmSearch, is_diverging
from regformula.numerics.glm.separated_rows import cone_of, sides
from regformula.numerics.newton import Point, Run
from regformula.numerics.separation import Separation, column_sizes

# Newton's step moves a separated row's η by about 1, and the others by about the decrement.
_MOVED = 1e-3
# What is left of z where it should vanish, beyond which it proves nothing.
_VANISHED = 1e-7
# Columns are written out up to 128 MB.
_MOST_ENTRIES = 2**24


class AbsorbedSearch(GlmSearch):
    """One maximisation of a likelihood whose design has absorbed factors."""

    def __init__(self, likelihood: GlmLikelihood, maxiter: int, tol: float) -> None:
        super().__init__(likelihood, maxiter, tol)
        self._ends = likelihood.link.limits if self._may_separate else ()
        # The absorption and its columns, as they are at first and after separated rows have gone.
        self._first = self._absorption = first = absorb(likelihood.design, self._ends)
        self._first_factors = self._factors = factorize(first.design, first.floor, first.moments)

    def run(self) -> tuple[GlmLikelihood, Point]:
        """Return the likelihood of the rows that are not dropped, and its maximum."""
        return self._from_cold_start(*self._on_kept_rows(self._of_all_rows))

    def _on_kept_rows(self, likelihood: GlmLikelihood) -> tuple[GlmLikelihood, Factorization]:
        design, dummies = self._factors.design, self._absorption.dummies
        self._of_all_rows = replace(likelihood, design=design, dummies=dummies)
        factors = replace(self._factors, design=_written_out(design))
        return replace(self._of_all_rows, design=factors.design), factors

    def _is_settled(self, likelihood: GlmLikelihood, point: Point) -> bool:
        """Let the effects go on moving, as long as the other coefficients do not.

        A level whose 0s and 1s are far apart has a finite effect, halfway between them. That may be
        hundreds of steps away, while its rows are already fitted to the last digit.
        """
        coef = point.coef[: len(point.root)]
        slopes = Point(coef, point.deviance, point.score, point.information, point.root)
        if self._may_separate and not is_diverging(replace(likelihood, dummies=None), slopes):
            return True
        return super()._is_settled(likelihood, point)

    def _ended_diverging(self, likelihood: GlmLikelihood, run: Run[Point]) -> bool:
        # Even if the run converged, effects that still move may be infinite.
        return is_diverging(likelihood, run.point)

    def _unseparated(
        self, likelihood: GlmLikelihood, point: Point
    ) -> tuple[GlmLikelihood, Factorization] | None:
        design, columns = self._factors.design, self._first_factors.design.basis
        step = likelihood.design.collect(likelihood.columns.predictor(point.step))
        row_sides = sides(likelihood.link, design.response)
        is_separated = _separated(design, self._absorption.dummies, row_sides, step)
        if not is_separated.any():
            return None
        self._absorption = absorb(design, self._ends, leave_out=is_separated)
        # Starting from the first working columns, only what is newly undetermined gets aliased.
        rest = self._absorption.design
        rest = rest.with_basis(replace(columns, effects=rest.basis.effects))
        self._factors = factorize(rest, self._absorption.floor)
        return self._on_kept_rows(likelihood)

    def optimum(self, likelihood: GlmLikelihood, point: Point, observed: bool) -> GlmOptimum:
        """Return the estimate, in columns that are within the factors under its own weights."""
        final, absorbed = self._final(likelihood, point, observed), self._absorption.absorbed
        if not isinstance(final, AbsorbedPoint):
            raise TypeError("The likelihood must be that of this search.")
        design, null = self._factors.design, self._first_factors.null
        slopes, effects = np.split(point.coef + point.step, [len(final.root)])
        diverging = None if self._factors is self._first_factors else self._factors.null
        # W = W̃ + DB, so η = W̃β + D(α + Bβ).
        of_columns = final.regressions @ _to_working(design.basis, [null, diverging])
        of_response = effects + final.regressions @ slopes
        # Each level has an effect on each column and, last, on the response.
        tables = np.vstack(design.basis.effects)
        tables[:, :-1] += of_columns
        tables[:, -1] = of_response
        by_factor = tuple(self._absorption.dummies.by_factor(tables))
        design = design.with_basis(replace(design.basis, effects=by_factor))
        found, notes = None, absorbed.notes
        if dropped := self._first.design.table.tally.rows - design.table.tally.rows:
            if diverging:
                found = self._separation_of(diverging, design.basis, likelihood, dropped)
            note = f"Dropped {count(dropped, 'row')} that separation fits perfectly."
            notes = (notes[0], *self._first.absorbed.notes[1:], note)
        return GlmOptimum(
            design,
            likelihood.family,
            slopes,
            final.root,
            max(final.deviance, 0.0),
            len(slopes) + absorbed.rank,
            self._iterations,
            final.tally,
            null,
            found,
            replace(absorbed, notes=notes),
        )

    def _separation_of(
        self, null: NullSpace, basis: Basis, likelihood: GlmLikelihood, dropped: int
    ) -> Separation:
        """Return where the coefficients go that the remaining rows leave undetermined.

        Only dropped rows whose effects are known can tell, since in the others an effect may move.
        """
        before = self._first_factors.design
        rows, lost = self._absorption.absorbed.locate(before.held("Absorbing factors"))
        known = before.with_rows(rows.select(np.flatnonzero(~lost))).with_basis(basis)
        null = replace(null, sizes=column_sizes(before))
        return Separation(null, cone_of(known, null, likelihood.link), dropped)


def _written_out(design: Design) -> Design:
    """Return the working columns as arrays, which spares each pass their projection, if small."""
    if design.entries > _MOST_ENTRIES or not design.names:
        return design
    columns = {str(i): column for i, column in enumerate(design.dense().T)}
    return Design.of_arrays(columns, design.held("Absorbing factors"), intercept=False)


def _to_working(basis: Basis, nulls: list[NullSpace | None]) -> Array:
    """Return the left inverse of S, where W = ZS, that is zero on the vectors that vanish."""
    width = len(basis.kept)
    vanishing = [null.vectors for null in nulls if null is not None]
    if basis.layout.has_intercept:
        vanishing.append(np.eye(len(basis.layout.names), 1))
    return np.linalg.inv(np.hstack([basis.to_shifted(np.eye(width)), *vanishing]))[:width]


def _separated(design: Design, dummies: Dummies, row_sides: Array, z: Array) -> Array:
    """Return the rows that a combination of columns and dummies near ``z`` proves separated."""
    suspects = row_sides * z > _MOVED
    while suspects.any() and not suspects.all():
        z = _residuals(design, dummies, z, ~suspects)
        if np.abs(z[~suspects]).max() > _VANISHED * max(np.abs(z).max(), 1):
            return np.zeros(len(z), dtype=bool)
        cleared = suspects & (row_sides * z <= _MOVED)
        if not cleared.any():
            break
        suspects &= ~cleared
    return np.asarray(suspects)


def _residuals(design: Design, dummies: Dummies, values: Array, used: Array) -> Array:
    """Return, in every row, what is left of some values by their regression in the used rows."""
    rows = design.held("Absorbing factors")
    rows = replace(rows, response=values, weights=used.astype(float), offset=None)
    projection = within(design.with_rows(rows), dummies.equations(rows.weights))
    factors = factorize(projection.design, projection.floor)
    coef = factors.root @ (factors.moments[-1, :-1] @ factors.root)
    return factors.design.collect(lambda block: block.target - block.dot(coef))
