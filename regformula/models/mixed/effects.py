"""What a mixed model says about its groups: their effects, and how much those vary."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple

import numpy as np
import pandas as pd
from scipy import special
from scipy.linalg import block_diag

from regformula.core.capabilities import GroupEffects
from regformula.core.fit import Fit
from regformula.data.threads import own_threads
from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.design.rows import NoRows, Rows
from regformula.errors import ConvergenceError, listing, warn
from regformula.models.mixed.laplace import LaplacePoint
from regformula.models.mixed.linear import LinearPoint
from regformula.models.mixed.optimiser import Criterion, P, Point, Slopes, chained, minimise
from regformula.models.mixed.parameters import Parameters
from regformula.models.mixed.problems import Problem
from regformula.models.mixed.structure import premultiplied, sandwiched, transposed
from regformula.models.mixed.terms import RandomDesign, label_of
from regformula.records import record

# The estimated variances and the groups' effects, in the formula's own columns.


@record(
    "mixed.component",
    names="[effects]",
    root="float[effects, rank]",
    unknown="bool[effects, effects]",
)
@dataclass(frozen=True, eq=False)
class Component:
    """The covariance of one term's effects.

    Attributes
    ----------
    part, group : str
        The names of its part of the formula, such as "(x | g)", and of its levels.
    names : list of str
        Its columns: all of the part's, or with ``||`` one.
    root : ndarray
        A matrix that times its transpose is the covariance. It has as many columns as that has
        rank.
    unknown : ndarray
        Which entries of the covariance are not identified.
    """

    part: str
    group: str
    names: list[str]
    root: Array
    unknown: Array

    @property
    def label(self) -> str:
        """The term as a formula would write it."""
        return label_of(self.part, self.group, self.names)

    def columns(self, design: Design, rows: Rows) -> Array:
        """Return its columns in some rows, with a line for each."""
        part = design.part(self.part)
        own = [part.layout.names.index(name) for name in self.names]
        return np.asarray(Block(rows, part.basis).dense()[own])

    @property
    def covariance(self) -> Array:
        """The covariance, with NaN where it is not identified."""
        return np.where(self.unknown, np.nan, self.root @ self.root.T)

    @property
    def deviations(self) -> Array:
        """The standard deviations."""
        return np.sqrt(self.covariance.diagonal())

    @property
    def correlations(self) -> Array:
        """The correlations: NaN beside a variance of zero, and exactly ±1 at rank one."""
        sizes = np.outer(self.deviations, self.deviations)
        ratios = self.covariance / np.where(sizes > 0, sizes, np.nan)
        return np.asarray(np.sign(ratios) if self.root.shape[1] == 1 else np.clip(ratios, -1, 1))

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The positions of each two effects."""
        return list(itertools.combinations(range(len(self.names)), 2))


@record(
    "mixed.levels", modes="float[effects, levels]", covariances="float[effects, effects, levels]"
)
@dataclass(frozen=True, eq=False)
class LevelEffects:
    """The effects of one group's levels, for the K columns of all its terms in turn.

    Attributes
    ----------
    modes : ndarray
        The conditional modes, with shape (K, levels).
    covariances : ndarray
        Their covariance given the data and the parameters, with shape (K, K, levels).
    """

    group: str
    modes: Array
    covariances: Array


def components_of(
    problem: Problem, point: LinearPoint | LaplacePoint, scale: float
) -> list[Component]:
    """Return each term's covariance at the minimum."""
    components = []
    terms = zip(problem.random.codings, point.system.covariances, strict=True)
    for (coding, cov), unknown in zip(terms, problem.identification.unknown, strict=True):
        root = np.sqrt(scale) * coding.to_raw @ cov.root[:, cov.scales > 0]
        components.append(Component(coding.part, coding.group, coding.names, root, unknown))
    return components


def effects_of(
    problem: Problem, point: LinearPoint | LaplacePoint, scale: float, design: Design
) -> list[LevelEffects]:
    """Return the effects of each group.

    A level that has no row in the fit keeps the distribution of all levels.
    """
    codings, covariances = problem.random.codings, point.system.covariances
    # What turns spherical effects into raw ones, with the scales of zero exactly so.
    pairs = zip(codings, covariances, strict=True)
    roots = [coding.to_raw @ (cov.axes * cov.scales) for coding, cov in pairs]
    sizes = {group: len(labels) for group, labels in design.schema.groups.items()}
    inverse, effects = point.system.factors.inverse, []

    def conditional(f: int, g: int) -> Array:
        block = inverse[f, g] if (f, g) in inverse else transposed(inverse[g, f])
        return sandwiched(scale * roots[f].T, block, roots[g].T)

    for group, present in problem.random.present.items():
        terms = [f for f, coding in enumerate(codings) if coding.group == group]
        modes = np.concatenate([premultiplied(roots[f], point.spherical[f]) for f in terms])[:, 0]
        rows = [np.concatenate([conditional(f, g) for g in terms], axis=1) for f in terms]
        found = LevelEffects(group, modes, np.concatenate(rows))
        if len(present) < sizes[group]:
            prior = scale * block_diag(*(roots[f] @ roots[f].T for f in terms))
            whole = np.repeat(prior[:, :, None], sizes[group], axis=2)
            padded = LevelEffects(group, np.zeros((len(modes), sizes[group])), whole)
            padded.modes[:, present], padded.covariances[:, :, present] = modes, found.covariances
            found = padded
        effects.append(found)
    return effects


def warnings_of(problem: Problem, components: Sequence[Component]) -> list[str]:
    """Name the variances that are not identified, and those on the boundary."""
    warnings, tied = [], []
    for component, coding in zip(components, problem.random.codings, strict=True):
        if coding.aliased.any():
            names = listing(itertools.compress(coding.names, coding.aliased), quote=False)
            warnings.append(f"Aliased columns of {coding.label} have no variance (NaN): {names}.")
        if component.unknown[~coding.aliased][:, ~coding.aliased].any():
            tied.append(component.label)
        elif component.root.shape[1] < coding.to_raw.shape[1]:
            warnings.append(f"The fit is singular: {_boundary(component)}.")
    if tied:
        warnings.append(
            f"Some variances or correlations in {' + '.join(tied)} are not identified (NaN): many "
            "values give the same likelihood, as when two terms repeat an effect, or a slope's "
            "variable is constant within the levels. The fixed effects are not affected."
        )
    return warnings


def _boundary(component: Component) -> str:
    part, names, rank = component.label, component.names, component.root.shape[1]
    if rank == 0:
        what = "the variance of" if len(names) == 1 else "every variance in"
        return f"{what} {part} is exactly 0, as if the term were left out"
    if len(names) == 2:
        sign = component.correlations[0, 1]
        return f"the correlation of {names[0]} and {names[1]} in {part} is exactly {sign:+.0f}"
    if rank == 1:
        return f"every correlation in {part} is exactly +1 or -1"
    return f"the {len(names)} effects in {part} vary in only {rank} dimensions"


# Profile-likelihood intervals for standard deviations and correlations.
#
# The profile of a quantity ψ at a value is the least deviance among all parameters that give ψ that
# value. The interval ends where the profile has risen by the χ²₁ quantile, or where ψ's range does.
#
# No constraint has to be solved for ψ. Whatever minimises the deviance plus K(ψ − t)² has the least
# deviance for its own ψ, so it lies exactly on the profile. The search is over the target t.

# Staying at the estimate costs so many times the rise sought, so ψ ends up near its target.
_STIFFNESS = 25.0
# The relative accuracy of the distance from the estimate to an end.
_ACCURACY = 1e-7
_DOUBLINGS = 40


@dataclass(frozen=True, eq=False)
class Quantity:
    """The variance of a combination of a term's effects, or with two of them their correlation.

    Without a ``term`` it is σ². If the model ``has_sigma``, log σ is its one free parameter.
    """

    term: int | None
    combinations: Array
    has_sigma: bool

    @property
    def is_correlation(self) -> bool:
        """Whether it is a correlation."""
        return len(self.combinations) == 2

    def at(self, parameters: Parameters) -> tuple[float, list[Array], Array]:
        """Return ψ, and its derivatives in each Σ and in the free parameters."""
        slopes = [np.zeros(cov.axes.shape) for cov in parameters.covariances]
        in_free = np.zeros(len(parameters.free))
        value = np.exp(2 * parameters.free[0]) if self.has_sigma else 1.0
        if self.term is not None:
            rows = self.combinations
            halves = rows @ parameters.covariances[self.term].root
            if self.is_correlation:
                sizes = np.linalg.norm(halves, axis=1)
                value, rows = halves[0] @ halves[1] / sizes.prod(), rows / sizes[:, None]
                slopes[self.term] = rows.T @ np.array([[-value, 1], [1, -value]]) @ rows / 2
                return float(value), slopes, in_free
            slopes[self.term] = value * rows.T @ rows
            value *= halves[0] @ halves[0]
        if self.has_sigma:
            in_free[0] = 2 * value
        return float(value), slopes, in_free


class _Pulled(Point, Generic[P]):
    """The deviance plus K(ψ − t)²."""

    def __init__(self, inner: P, quantity: Quantity, target: float, stiffness: float) -> None:
        self.inner, self.parameters, self._stiffness = inner, inner.parameters, stiffness
        self.reached, self._in_covariances, self._in_free = quantity.at(inner.parameters)
        self.value = inner.value + stiffness * (self.reached - target) ** 2
        self.noise = inner.noise
        self._force = 2 * stiffness * (self.reached - target)

    def derivatives(self) -> Slopes:
        in_covariances, in_free = self.inner.slopes
        pairs = zip(in_covariances, self._in_covariances, strict=True)
        slopes = [slope + self._force * own for slope, own in pairs]
        return slopes, in_free + self._force * self._in_free

    def average_information(self) -> Array:
        gradient = chained(self.parameters, (self._in_covariances, self._in_free))
        of_penalty = 2 * self._stiffness * np.outer(gradient, gradient)
        return np.asarray(self.inner.information + of_penalty)


def interval(criterion: Criterion[P], best: P, quantity: Quantity, rise: float) -> Array:
    """Return the ends of a quantity's interval: NaN where the profile cannot be followed."""
    ends = np.full(2, np.nan)
    for side, bound in enumerate((-1.0, 1.0) if quantity.is_correlation else (0.0, np.inf)):
        try:
            ends[side] = _end(criterion, best, quantity, rise, bound)
        except ConvergenceError:
            continue
    return ends


def _end(criterion: Criterion[P], best: P, quantity: Quantity, rise: float, bound: float) -> float:
    """Return where the profile has risen enough on the way to a bound of ψ's range."""
    from scipy.optimize import brentq

    estimate = quantity.at(best.parameters)[0]
    room, direction = abs(bound - estimate), 1.0 if bound > 0 else -1.0
    step = _first_step(best.parameters, quantity)
    if room < _ACCURACY * step:
        return bound
    # The points found on the profile and their ψ, by the target's distance from the estimate.
    found = {0.0: (best, estimate)}

    def excess(distance: float) -> float:
        if distance not in found:
            target = estimate + direction * distance
            stiffness = _STIFFNESS * rise / min(distance, room) ** 2
            start = found[min(found, key=lambda other: abs(other - distance))][0]
            pulled = _pulled_minimum(criterion, start, quantity, target, stiffness)
            found[distance] = pulled.inner, pulled.reached
        return float(np.sqrt(max(found[distance][0].value - best.value, 0)) - np.sqrt(rise))

    inside, outside = 0.0, min(step, room / 2)
    for _ in range(_DOUBLINGS):
        if excess(outside) > 0:
            distance = brentq(excess, inside, outside, xtol=_ACCURACY * outside)
            excess(distance)
            return found[distance][1]
        if abs(found[outside][1] - bound) < _ACCURACY * room:
            break
        inside, outside = outside, 2 * outside
    return bound


def _first_step(parameters: Parameters, quantity: Quantity) -> float:
    """Return a modest change of ψ."""
    estimate = quantity.at(parameters)[0]
    if quantity.is_correlation:
        nearest = 1 - abs(estimate)
        return nearest / 4 if nearest > _ACCURACY**2 else 0.05
    widths = [len(cov.scales) for cov in parameters.covariances]
    small = quantity.at(Parameters.start(widths, parameters.free, scale=0.05))[0]
    return estimate / 4 if estimate > _ACCURACY * small else small


def _pulled_minimum(
    criterion: Criterion[P], start: P, quantity: Quantity, target: float, stiffness: float
) -> _Pulled[P]:
    def pulled(parameters: Parameters, near: _Pulled[P] | None) -> _Pulled[P] | None:
        inner = criterion(parameters, None if near is None else near.inner)
        return None if inner is None else _Pulled(inner, quantity, target, stiffness)

    return minimise(pulled, _Pulled(start, quantity, target, stiffness))


# What a mixed model says about its groups: their effects, and how much those vary.


class Entry(NamedTuple):
    """A row of the table of variances: of one of a term's effects, or of a pair of them.

    The residual variance is no term's, and has no ``effects``.
    """

    group: str
    label: str
    variance: float
    correlation: float = np.nan
    term: int | None = None
    effects: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class MixedEffects(GroupEffects):
    """The random side of a fit.

    Attributes
    ----------
    parameters : Parameters
        The minimum in the criterion's own terms, from which further questions start.
    """

    components: Sequence[Component]
    levels: Sequence[LevelEffects]
    parameters: Parameters

    @abstractmethod
    def own_variances(self, fit: Fit) -> list[Entry]:
        """Return the variances that are not a term's."""

    @abstractmethod
    def row_variance(self, fit: Fit) -> float | None:
        """Return the variance of a row given its groups, on the scale of the linear predictor."""

    @abstractmethod
    def draw(self, fit: Fit, eta: Array, random: np.random.Generator) -> Array:
        """Return responses for the fitted rows, given their linear predictors."""

    @property
    def inputs(self) -> list[str]:
        """The parts and groups that `linear` reads."""
        parts = dict.fromkeys(component.part for component in self.components)
        return [*parts, *(levels.group for levels in self.levels)]

    def of_group(self, group: str) -> list[Component]:
        """Return the terms of one group."""
        return [component for component in self.components if component.group == group]

    def linear(self, fit: Fit, block: Block) -> Array:
        """Return Zb at the conditional modes."""
        effects = self._times_z(fit, block, [levels.modes for levels in self.levels])
        if isinstance(fit.design.table, NoRows) and np.isnan(effects).any():
            warn(
                "Some rows get NaN: their group has one fitted row, which its effects would "
                "reveal, so the saved model left them out. Predict those with groups=False."
            )
        return effects

    def without_rows(self, fit: Fit) -> MixedEffects:
        """Return the same with NaN for what would give a small level's rows away.

        With random slopes, a level's covariance gives its Z'Z, and so its columns z if it has no
        more rows than effects. The modes of a level with one row are D z times its residual.
        """
        if isinstance(fit.design.table, NoRows):
            return self
        groups, kept = fit.design.held("Saving").groups, []
        for levels in self.levels:
            effects, size = levels.modes.shape
            if effects > 1:
                rows = np.bincount(groups[levels.group], minlength=size)
                modes = np.where(rows == 1, np.nan, levels.modes)
                covariances = np.where((rows > 0) & (rows <= effects), np.nan, levels.covariances)
                levels = replace(levels, modes=modes, covariances=covariances)
            kept.append(levels)
        return replace(self, levels=kept)

    def _times_z(self, fit: Fit, block: Block, effects: list[Array]) -> Array:
        total = np.zeros(block.size)
        for levels, by_level in zip(self.levels, effects, strict=True):
            codes = block.rows.groups[levels.group]
            components = self.of_group(levels.group)
            columns = np.vstack([c.columns(fit.design, block.rows) for c in components])
            total += np.where(codes >= 0, (columns * by_level[:, codes]).sum(axis=0), 0.0)
        return total

    def simulate(self, fit: Fit, random: np.random.Generator) -> Array:
        """Return a new response for the fitted rows, from new effects and new errors."""
        effects = []
        for levels in self.levels:
            root = block_diag(*(component.root for component in self.of_group(levels.group)))
            effects.append(root @ random.standard_normal((root.shape[1], levels.modes.shape[1])))
        eta = fit.design.collect(lambda b: fit.linear(b)[0] + self._times_z(fit, b, effects))
        return self.draw(fit, eta, random)

    def effects(self, fit: Fit) -> pd.DataFrame:
        """Return each level's conditional modes, with their conditional standard deviations."""
        keys: list[tuple[Hashable, ...]] = []
        values = []
        for levels in self.levels:
            labels = fit.schema.groups[levels.group]
            if isinstance(labels, pd.MultiIndex):
                labels = pd.Index([":".join(map(str, label)) for label in labels])
            names = [name for c in self.of_group(levels.group) for name in c.names]
            keys += itertools.product([levels.group], names, labels)
            errors = np.sqrt(np.maximum(levels.covariances.diagonal().T, 0))
            values.append(np.column_stack([levels.modes.ravel(), errors.ravel()]))
        return pd.DataFrame(
            np.vstack(values), _index(keys, ["group", "term", "level"]), ["estimate", "std_error"]
        )

    def entries(self, fit: Fit) -> Iterator[Entry]:
        """Yield each term's variances and then its covariances, and last the model's own."""
        for term, component in enumerate(self.components):
            group, names, covariance = component.group, component.names, component.covariance
            for a, name in enumerate(names):
                yield Entry(group, name, covariance[a, a], np.nan, term, (a,))
            for a, b in component.pairs:
                label, correlation = f"{names[a]}, {names[b]}", component.correlations[a, b]
                yield Entry(group, label, covariance[a, b], correlation, term, (a, b))
        yield from self.own_variances(fit)

    def variances(self, fit: Fit) -> pd.DataFrame:
        """Return the `entries` as a table. A pair's variance is its covariance."""
        keys, rows = [], []
        for entry in self.entries(fit):
            deviation = np.nan if len(entry.effects) == 2 else np.sqrt(entry.variance)
            keys.append((entry.group, entry.label))
            rows.append((entry.variance, deviation, entry.correlation))
        index = _index(keys, ["group", "term"])
        return pd.DataFrame(rows, index, ["variance", "std_dev", "correlation"])

    def profiled(
        self, fit: Fit, random: RandomDesign, criterion: Criterion[P], best: P, alpha: float
    ) -> Array:
        """Return `intervals`, given Z, the deviance and its minimum."""
        to_raw = [coding.to_raw for coding in random.codings]
        rise, has_sigma = float(special.chdtri(1, alpha)), bool(self.own_variances(fit))
        found: dict[tuple[int | None, tuple[int, ...]], Array] = {}
        with own_threads(fit.design.entries), np.errstate(all="ignore"):
            for entry in self.entries(fit):
                term, effects = entry.term, entry.effects
                rows = np.empty((0, 0)) if term is None else to_raw[term][list(effects)]
                singles = [found[term, (a,)][0] for a in effects if len(effects) == 2]
                if np.isnan([entry.variance, *singles]).any():
                    ends = np.full(2, np.nan)
                elif 0 in singles:
                    # Beside a variance of zero, any correlation gives the same likelihood.
                    ends = np.array([-1.0, 1.0])
                else:
                    quantity = Quantity(term, rows, has_sigma)
                    ends = interval(criterion, best, quantity, rise)
                    if np.isnan(ends).any():
                        warn(f"The profile of {entry.group} {entry.label} could not be followed.")
                found[term, effects] = ends if singles else np.sqrt(ends)
        return np.array(list(found.values()))


def _index(keys: Sequence[tuple[Hashable, ...]], names: list[str]) -> pd.MultiIndex:
    """Return an index whose levels are in order of appearance, so that it counts as sorted."""
    parts = [pd.factorize(pd.Series(column, dtype=object)) for column in zip(*keys, strict=True)]
    return pd.MultiIndex(
        [levels for _, levels in parts], [codes for codes, _ in parts], names=names
    )


def effects_in(fit: Fit) -> MixedEffects:
    """Return the random side of a mixed model's fit."""
    return fit.require(MixedEffects, "random effects")
