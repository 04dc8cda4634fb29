"""A GLM with penalties: Newton's method for the coefficients, choosing λ anew at each step.

A pass over the rows gives the quadratic model of the deviance from which `smoothness` chooses λ,
and with it the step. For a normal response with the identity link that model is exact.

Otherwise the information w of each row changes with its η. So the pass also gives the tilt
v = Σ hᵢ (∂wᵢ/∂η) xᵢ, where hᵢ is what a unit of wᵢ adds to the criterion. With it, the iteration
ends at the optimum of Laplace's approximation to REML, or of GCV, as mgcv's ``gam`` does.

Each new λ changes the objective, so the loop is not `newton.iterate`, which holds it fixed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from regformula.data.values import Array
from regformula.design.basis import Basis, Shift
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.design.smooths import Penalty, smooth_functions
from regformula.errors import ConvergenceError, DataError, SeparationError, count, listing
from regformula.numerics.factorization import (
    NullSpace,
    factorize,
    is_above_noise,
    is_well_conditioned,
)
from regformula.numerics.glm.families import Family, FamilyRows, negative_binomial
from regformula.numerics.glm.irls import ResponseSummary, no_valid_start, starting_mean
from regformula.numerics.linear_algebra import inverse_root
from regformula.numerics.links import Link
from regformula.numerics.newton import halvings
from regformula.numerics.smoothness import Penalties, Quadratic, Solution, root_of

# The iteration ends when a step would lower the deviance by less than this, at unit scale.
_TOLERANCE = 1e-7
# Once a step gains less than this, λ is near its optimum.
_NEAR = 1e-2
# The tilt v is left out while a step lowers the deviance by more than this for each coefficient.
_FAR = 3.0
# After this many steps, each change of λ is damped, which ends any cycle.
_UNDAMPED_STEPS = 15
# The step of the differences in η, and in the logarithms of the scale and of α.
_DIFFERENCE = 1e-4
# Cross-products give the deviance accurately if it is at least this share of its starting value.
_CANCELLATION = 1e-5
# If the deviance has converged but a step still moves a row's η by this much, that η is diverging.
_DRIFT = 0.02
# Diverging rows are looked for only if some coefficient moves by this share of the largest.
_STILL = 1e-5
# Rows are taken to be separated if they still move when a step gains less than this.
_TOLERANCE_OF_SEPARATION = 1e-10
# The error of separation names each column that moves by more than this share of the largest move.
_NAMED_MOVE = 0.01
# The starting value of the negative binomial's α.
_FIRST_ALPHA = 0.1
# Below this α the model is in effect a Poisson, and α is lowered no further.
_LEAST_ALPHA = 1e-6
# A perfect fit is given this deviance, so that its scale can be divided by.
_TINY_DEVIANCE = np.finfo(float).tiny ** 0.5
# A smooth's free functions are computed to this share of their size, at worst.
_ROUNDING_OF_SMOOTHS = 1e-8
# With fewer residual degrees of freedom than this, a fit interpolates its rows.
_FEWEST_DF = 0.5


@dataclass(frozen=True, eq=False)
class PenalisedOptimum:
    """A penalised estimate in the working columns of ``design``.

    Attributes
    ----------
    information, penalty : ndarray
        The expected information G at unit dispersion, and S.
    root : ndarray
        The upper triangle U with UU' = (G + S)⁻¹.
    """

    design: Design
    family: Family
    null: NullSpace | None
    coef: Array
    deviance: float
    information: Array
    penalty: Array
    root: Array
    iterations: int


@dataclass(frozen=True, eq=False)
class PenalisedSearch:
    """The search for the coefficients and smoothing parameters of one family and link."""

    family: Family
    link: Link
    is_reml: bool
    estimates_alpha: bool
    maxiter: int

    @property
    def is_linear(self) -> bool:
        """Whether the deviance is a sum of squares in the coefficients."""
        return self.family.name == "gaussian" and self.link.name == "identity"

    def run(self, design: Design, given: Sequence[Penalty]) -> PenalisedOptimum:
        """Return the coefficients at the best smoothing parameters."""
        mean = ResponseSummary.of(design, self.family).mean
        design, moments, null = _identified(design, given, shifts_response=self.is_linear)
        penalties = _in_working_columns(design.basis, given)
        if given and design.nobs <= penalties.free:
            raise DataError(
                f"{count(int(design.nobs), 'row')} cannot tell how smooth the terms are, beside "
                f"{penalties.free} coefficients that have no penalty. Use fewer terms."
            )
        search = self
        if self.estimates_alpha:
            search = replace(self, family=negative_binomial(_FIRST_ALPHA))
        if self.is_linear:
            first = Quadratic.of_least_squares(penalties, self.is_reml, moments, design.nobs)
        else:
            first = search._start(design, penalties, moments[:-1, :-1], mean)
        search, best, steps = search._iterate(design, first)
        model = best.model
        effective_df = np.sum(best.root * (model.expected @ best.root))
        if given and model.rows and design.nobs - effective_df < _FEWEST_DF:
            raise DataError(
                f"The smooths pass through all {design.nobs:,.0f} rows, which leaves none to "
                "measure the noise. Lower k, or use fewer terms."
            )
        return PenalisedOptimum(
            design,
            search.family,
            null,
            model.coef + best.step,
            max(best.deviance, 0.0),
            model.expected,
            best.penalty,
            best.expected_root,
            steps,
        )

    def _start(self, design: Design, penalties: Penalties, gram: Array, mean: float) -> Quadratic:
        """Return the model at the smooth fit that is nearest to a constant mean."""
        level = self.link.forward(starting_mean(self.family, mean))

        def products(block: Block) -> Array:
            offset = block.rows.offset
            return block.tdot(block.weights * (level if offset is None else level - offset))

        coef = np.zeros(len(gram))
        if design.layout.has_intercept and not design.schema.inputs.offsets:
            coef[0] = level
        else:
            # Regress that level, less the offset, on the columns under a moderate penalty.
            roots = penalties.scaled(penalties.balance(gram).median)
            coef = np.linalg.solve(gram + roots @ roots.T, design.reduce(products))
        model = self._expand(design, penalties, coef, None)
        if model is None:
            raise no_valid_start(self.link)
        return model

    def _iterate(self, design: Design, model: Quadratic) -> tuple[PenalisedSearch, Solution, int]:
        """Return the search with its final α, the last solution, and the number of steps."""
        search, best, width = self, None, len(model.coef)
        # The fall in the deviance that the next step promises, at unit scale.
        gain = np.inf
        # The last step in log α.
        alpha_step = np.inf if self.estimates_alpha else 0.0
        is_tilted = False
        for steps in range(1, self.maxiter + 1):
            best = _next_solution(model, best, steps, is_near=max(gain, abs(alpha_step)) < _NEAR)
            if best is None:
                break
            unit = model.deviance / design.nobs if self.family.has_scale else 1.0
            gain = best.decrement / unit if unit else 0.0
            if self.is_linear:
                # One step is exact. A second only recovers the digits that a close fit cancels.
                if steps > 1 or best.decrement < (1 - _CANCELLATION) * model.deviance:
                    return search, best, steps
            elif is_tilted and gain < _TOLERANCE and abs(alpha_step) < _DIFFERENCE:
                if not (rows := self._diverging_rows(design, best)):
                    return search, best, steps
                if gain < _TOLERANCE_OF_SEPARATION:
                    raise _separation(design, best, rows)
            is_close = not self.is_linear and gain < _FAR * width
            if self.estimates_alpha and is_close:
                alpha_step = search._alpha_step(design, best)
                family = negative_binomial(np.exp(alpha_step) * (search.family.alpha or 0))
                search = replace(search, family=family)
            # The tilt is costly, and a step changes it by a share of about width / rows.
            is_stale = not is_tilted or gain * (width / design.nobs) ** 2 > _TOLERANCE / 10
            # A step that was made for the last α need not lower the deviance at the new one.
            is_trusted = gain < _NEAR or (self.estimates_alpha and is_close)
            moved = search._step(design, best, is_close and is_stale, is_trusted)
            if moved is None:
                break
            model, is_tilted = moved, is_close
        raise ConvergenceError(
            f"The fit did not converge in {count(steps, 'iteration')}. A smooth may predict some "
            "rows perfectly, or a mean may leave its range. Lower k, or use another link."
        )

    def _diverging_rows(self, design: Design, best: Solution) -> int:
        """Return the number of rows whose η the last step still moves by more than `_DRIFT`."""
        is_still = np.abs(best.step).max() < _STILL * np.abs(best.model.coef).max()
        if is_still or self.link.power is not None:
            return 0
        return int(design.reduce(lambda b: np.count_nonzero(np.abs(b.dot(best.step)) > _DRIFT)))

    def _step(
        self, design: Design, best: Solution, renews_tilt: bool, is_trusted: bool
    ) -> Quadratic | None:
        """Return the model after Newton's step, halved until the penalised deviance falls."""
        model = best.model
        before = model.deviance + np.sum((model.coef @ best.roots) ** 2)
        tilted_by = best if renews_tilt else None
        for step in halvings(best.step):
            moved = self._expand(design, model.penalties, model.coef + step, tilted_by)
            if moved is not None:
                after = moved.deviance + np.sum((moved.coef @ best.roots) ** 2)
                if is_trusted or after <= before or self.is_linear:
                    tilt = moved.tilt if renews_tilt else model.tilt
                    return replace(moved, tilt=tilt, rows=self._rows(design, after, model))
        return None

    def _at(self, block: Block, linear: Array) -> FamilyRows:
        """Return the family in a block, given the columns' part of η."""
        rows, eta = block.rows, linear + block.basis.shift.response
        eta = eta if rows.offset is None else eta + rows.offset
        return FamilyRows(self.family, self.link, block.response, eta, rows.weights)

    def _expand(
        self, design: Design, penalties: Penalties, coef: Array, last: Solution | None
    ) -> Quadratic | None:
        """Return the quadratic model about some coefficients, or None if they are not valid.

        The tilt uses the leverages of the ``last`` solution. Without one, the tilt is zero.
        """
        # The expected information, and then the observed one if that differs.
        are_observed = [False] if self.family.is_natural(self.link) else [False, True]

        def sums(block: Block) -> tuple[Any, ...]:
            with np.errstate(all="ignore"):
                at = self._at(block, block.dot(coef))
                is_valid = not self.link.needs_positive or at.eta.min() > 0
                tilt = np.zeros(len(coef))
                if last is not None:
                    tilt = block.tdot(_leverages(block, last) * self._information_slope(at))
                moments = [block.moments(at.information(observed)) for observed in are_observed]
                deviance = at.deviance.sum() if is_valid else np.inf
                return deviance, block.tdot(at.score), tilt, *moments

        deviance, score, tilt, *moments = design.reduce(sums)
        grams = [item.matrix(design.basis.slots)[:-1, :-1] for item in moments]
        expected, observed = grams[0], grams[-1]
        if not np.isfinite(deviance + observed.trace() + tilt.sum()):
            return None
        rows = design.nobs if self.family.has_scale else None
        return Quadratic(
            penalties, self.is_reml, coef, float(deviance), score, observed, expected, tilt, rows
        )

    def _information_slope(self, at: FamilyRows) -> Array:
        """Return ∂w/∂η, of the observed information for REML and the expected for GCV."""
        if self.family.is_natural(self.link):
            return np.asarray(times(at.information(), self.family.variance_slope(at.mean)))
        step = _DIFFERENCE * (1.0 if self.link.power is None else np.abs(at.eta) + 1e-300)
        up, down = (
            FamilyRows(self.family, self.link, at.y, eta, at.weights).information(self.is_reml)
            for eta in (at.eta + step, at.eta - step)
        )
        return np.asarray((up - down) / (2 * step))

    def _rows(self, design: Design, penalised_deviance: float, last: Quadratic) -> float | None:
        """Return the n of the criterion. For REML that is -2 ∂ℓ(saturated)/∂log φ."""
        saturated = self.family.saturated
        if last.rows is None or saturated is None or self.is_linear or not self.is_reml:
            return last.rows
        scale = max(penalised_deviance, _TINY_DEVIANCE) / (last.rows - last.penalties.free)

        def fall(block: Block) -> float:
            repeats = block.rows.frequencies
            weights = block.weights if repeats is None else block.weights / repeats
            low, high = (
                saturated(block.response, weights, None, scale * np.exp(step))
                for step in (-_DIFFERENCE, _DIFFERENCE)
            )
            return float(np.sum(times(repeats, low - high)))

        return float(design.reduce(fall) / _DIFFERENCE)

    def _alpha_step(self, design: Design, best: Solution) -> float:
        """Return Newton's step for REML in log α, in which α also moves log|H| through w and β."""
        alpha, model = self.family.alpha or 0.0, best.model
        # H⁻¹v. Its product with a change of the score is what that adds to log|H| through β.
        through_coef = best.root @ (model.tilt @ best.root)
        # A second difference needs a wider step than a first.
        width = np.sqrt(_DIFFERENCE)
        families = [negative_binomial(alpha * np.exp(step)) for step in (-width, 0, width)]

        def criteria(block: Block) -> Array:
            linear, leverages = block.dot(model.coef + best.step), _leverages(block, best)
            pulls, values = block.dot(through_coef), []
            for family in families:
                assert family.saturated is not None
                at = replace(self, family=family)._at(block, linear)
                terms = at.deviance - 2 * family.saturated(at.y, block.weights, None, 1.0)
                values.append(np.sum(terms + leverages * at.information(True) + pulls * at.score))
            return np.array(values)

        below, here, above = design.reduce(criteria)
        slope = (above - below) / (2 * width)
        curvature = (above - 2 * here + below) / width**2
        if slope > 0 and (alpha < _LEAST_ALPHA or slope < _NEAR**2):
            return 0.0
        return float(np.clip(-slope / curvature, -1, 1) if curvature > 0 else -np.sign(slope))


def _leverages(block: Block, solution: Solution) -> Array:
    """Return each row's hᵢ."""
    whitened = block.dot(solution.tilt_root)
    return np.asarray(np.einsum("ij,ij->j", whitened, whitened))


def _next_solution(
    model: Quadratic, last: Solution | None, steps: int, is_near: bool
) -> Solution | None:
    """Return the solution at the best λ, or after many steps at one between that and the last."""
    is_damped = steps > _UNDAMPED_STEPS
    # The first, rough models must not decide which local optimum of λ is found.
    best = model.choose(last.rho if last and (is_near or is_damped) else None)
    # Far from the optimum only the expected information is sure to be positive.
    best = best or replace(model, information=model.expected).choose(None)
    if best and last and is_damped:
        return best.model.at(last.rho + (best.rho - last.rho) * _UNDAMPED_STEPS / (2 * steps))
    return best


def _separation(design: Design, best: Solution, rows: int) -> SeparationError:
    """Return the error that names the columns, or the smooths, that go to infinity."""
    sizes = np.sqrt(design.in_raw_columns().gram().diagonal())
    moves = np.abs(design.basis.to_raw(best.step)) * sizes
    names = np.array(design.layout.names, dtype=object)
    for function in smooth_functions(design.schema, design.layout):
        names[function.columns] = function.label
    diverging = listing(dict.fromkeys(names[moves > _NAMED_MOVE * moves.max()]), quote=False)
    return SeparationError(
        f"Separation: {count(rows, 'row')} can be predicted perfectly, so there is no finite "
        f"estimate for {diverging}. Leave those rows out with subset=, shrink a factor's effects "
        'with s(g, bs="re"), or use rf.glm, which gives the limits.'
    )


def _identified(
    design: Design, penalties: Sequence[Penalty], shifts_response: bool
) -> tuple[Design, Array, NullSpace | None]:
    """Return the design in working columns, its cross-products, and its aliased columns.

    A penalty identifies the columns that it restrains, so only the others can be aliased.
    """
    layout = design.layout
    is_free = np.ones(len(layout.names), dtype=bool)
    for penalty in penalties:
        is_free[np.array(penalty.columns)[penalty.matrix.diagonal() > 0]] = False
    shift = Shift.of(layout, response=shifts_response and is_free[0])
    # Shifting an atom changes the coefficients of its lower terms, and so would a penalty on them.
    lower = {
        i: below
        for i, below in shift.lower.items()
        if all(is_free[g.positions].all() for g in below)
    }
    design = design.with_basis(Basis.of(replace(shift, lower=lower)))
    moments, free = design.moments(), np.flatnonzero(is_free)
    gram = moments[np.ix_(free, free)]
    norms = np.sqrt(moments.diagonal()[:-1])
    floor = np.zeros(len(layout.names))
    for function in smooth_functions(design.schema, layout):
        floor[function.columns] = _ROUNDING_OF_SMOOTHS * norms[function.columns]
    root, noise = inverse_root(gram), design.basis.shift.noise(norms) + floor
    if root is not None and is_above_noise(noise[free], root) and is_well_conditioned(gram, root):
        return design, moments, None
    factors = factorize(design.with_basis(replace(design.basis, kept=free)), floor)
    basis = factors.design.basis
    kept = np.union1d(basis.kept, np.flatnonzero(~is_free))
    replaced = np.searchsorted(kept, basis.kept[basis.replaced])
    design = design.with_basis(replace(basis, kept=kept, replaced=replaced))
    return design, design.moments(), factors.null


def _in_working_columns(basis: Basis, penalties: Sequence[Penalty]) -> Penalties:
    """Return the penalties' roots, with a row for each working column."""
    roots = []
    for penalty in penalties:
        own = root_of(penalty.matrix)
        root = np.zeros((len(basis.layout.names), own.shape[1]))
        root[list(penalty.columns)] = own
        roots.append(root[basis.kept])
    return Penalties.of(roots, len(basis.kept))
