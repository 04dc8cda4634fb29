"""What a mixed model says about its groups: their effects, and how much those vary."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special
from scipy.linalg import block_diag

from regformula.core.capabilities import GroupEffects
from regformula.core.fit import Fit
from regformula.data.threads import own_threads
from regformula.data.values import Array
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.design.rows import NoRows, Rows
from regformula.errors import Error, choose, listing, warn
from regformula.models.mixed.laplace import LaplacePoint
from regformula.models.mixed.linear import LinearPoint
from regformula.models.mixed.optimiser import Criterion, P, minimise
from regformula.models.mixed.parameters import Parameters
from regformula.models.mixed.prediction import prediction_errors
from regformula.models.mixed.problems import GeneralisedProblem, Problem, point_at
from regformula.models.mixed.profile import Quantity, interval
from regformula.models.mixed.residual.fitted import (
    covariance_in,
    criterion_of,
    draw_residuals,
    row_variances,
)
from regformula.models.mixed.structure import premultiplied, sandwiched, transposed
from regformula.models.mixed.terms import RandomDesign, label_of
from regformula.numerics.glm.families import Family, FamilyRows, negative_binomial
from regformula.records import record

# The variance of the error in the latent-variable form of a binary model.
_LATENT_VARIANCE = {
    "logit": np.pi**2 / 3,
    "probit": 1.0,
    "cloglog": np.pi**2 / 6,
    "loglog": np.pi**2 / 6,
}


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
        """Return each level's covariance of the effects of two terms, given the data."""
        block = inverse[f, g] if (f, g) in inverse else transposed(inverse[g, f])
        return sandwiched(scale * roots[f].T, block, roots[g].T)

    for group, present in problem.random.present.items():
        terms = [f for f, coding in enumerate(codings) if coding.group == group]
        prior = scale * block_diag(*(roots[f] @ roots[f].T for f in terms))
        modes = np.zeros((len(prior), sizes[group]))
        posterior = np.repeat(prior[:, :, None], sizes[group], axis=2)
        by_term = [premultiplied(roots[f], point.spherical[f])[:, 0] for f in terms]
        modes[:, present] = np.concatenate(by_term)
        blocks = [np.concatenate([conditional(f, g) for g in terms], axis=1) for f in terms]
        posterior[:, :, present] = np.concatenate(blocks)
        effects.append(LevelEffects(group, modes, posterior))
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


class VarianceEntry(NamedTuple):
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
    def own_variances(self, fit: Fit) -> list[VarianceEntry]:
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

    def only(self, names: Sequence[str]) -> MixedEffects:
        """Return the effects of some groups, such as "school", or terms, such as "(1 | school)"."""
        known = [name for c in self.components for name in (c.group, c.label, c.part)]
        tight = {name.replace(" ", ""): name for name in known}
        names = [tight.get(str(name).replace(" ", ""), name) for name in names]
        for name in names:
            choose("group or term for groups=", name, dict.fromkeys(known))
        chosen, kept = [c for c in self.components if {c.group, c.label, c.part} & {*names}], []
        for levels in self.levels:
            own = [c in chosen for c in self.of_group(levels.group) for _ in c.names]
            if any(own):
                covariances = levels.covariances[own][:, own]
                kept.append(LevelEffects(levels.group, levels.modes[own], covariances))
        return replace(self, components=chosen, levels=kept)

    def variance(self, fit: Fit, block: Block) -> Array:
        """Return each row's z'Σz."""
        spreads = [c.root.T @ c.columns(fit.design, block.rows) for c in self.components]
        return np.asarray(np.square(np.vstack(spreads)).sum(axis=0))

    def linear(self, fit: Fit, block: Block) -> Array:
        """Return Zb at the conditional modes."""
        effects = self._times_z(fit, block, [levels.modes for levels in self.levels])
        if isinstance(fit.design.table, NoRows) and np.isnan(effects).any():
            warn(
                "Some rows get NaN: their group has one fitted row, which its effects would "
                "reveal, so the saved model left them out. Predict those with groups=False."
            )
        return effects

    def fitted_linear(self, fit: Fit) -> Array:
        """Return offset + Xβ + Zb in the fitted rows."""
        return fit.design.collect(lambda block: fit.linear(block)[0] + self.linear(fit, block))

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

    def entries(self, fit: Fit) -> Iterator[VarianceEntry]:
        """Yield each term's variances and then its covariances, and last the model's own."""
        for term, component in enumerate(self.components):
            group, names, covariance = component.group, component.names, component.covariance
            for a, name in enumerate(names):
                yield VarianceEntry(group, name, covariance[a, a], np.nan, term, (a,))
            for a, b in component.pairs:
                label, correlation = f"{names[a]}, {names[b]}", component.correlations[a, b]
                yield VarianceEntry(group, label, covariance[a, b], correlation, term, (a, b))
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
        """Return the profile intervals of the `entries`, given Z, the deviance and its minimum."""
        to_raw = [coding.to_raw for coding in random.codings]
        rise, has_sigma = float(special.chdtri(1, alpha)), bool(self.own_variances(fit))
        origin = covariance_in(fit).function.origin if has_sigma else 0.0
        found: dict[tuple[int | None, tuple[int, ...]], Array] = {}
        with own_threads(fit.design.entries), np.errstate(all="ignore"):
            for entry in self.entries(fit):
                term, effects = entry.term, entry.effects
                rows = np.empty((0, 0)) if term is None else to_raw[term][list(effects)]
                is_pair = len(effects) == 2
                # The lower ends of a pair's two standard deviations, which came before it.
                lowest = [found[term, (a,)][0] for a in effects] if is_pair else []
                if np.isnan([entry.variance, *lowest]).any():
                    ends = np.full(2, np.nan)
                elif 0 in lowest:
                    # Beside a variance of zero, any correlation gives the same likelihood.
                    ends = np.array([-1.0, 1.0])
                else:
                    quantity = Quantity(term, rows, has_sigma, origin)
                    ends = interval(criterion, best, quantity, rise)
                    if np.isnan(ends).any():
                        warn(f"The profile of {entry.group} {entry.label} could not be followed.")
                found[term, effects] = ends if is_pair else np.sqrt(ends)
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


@record("mixedlm.effects", left_out=("parameters",))
@dataclass(frozen=True, eq=False)
class NormalEffects(MixedEffects):
    """The random side of a linear mixed model."""

    def own_variances(self, fit: Fit) -> list[VarianceEntry]:
        """Return σ²."""
        return [VarianceEntry("Residual", "", fit.statistic("scale"))]

    def row_variance(self, fit: Fit) -> float:
        """Return the mean of the residuals' variances."""
        return fit.scale * mean_over_rows(fit, lambda block: row_variances(fit, block))

    def draw(self, fit: Fit, eta: Array, random: np.random.Generator) -> Array:
        """Add normal errors."""
        return np.asarray(eta + draw_residuals(fit, random))

    def intervals(self, fit: Fit, alpha: float) -> Array:
        """Return the ends by the profile of the ML deviance, as lme4 does even after REML."""
        problem, criterion = criterion_of(fit, reml=False)
        best = minimise(criterion, point_at(criterion, self.parameters))
        free = np.append(np.log(best.scale) / 2, best.parameters.free)
        with_sigma = replace(best.parameters, free=free)
        return self.profiled(fit, problem.random, criterion, point_at(criterion, with_sigma), alpha)

    def prediction_errors(self, fit: Fit, new: Design, noise: Array) -> tuple[Array, Array]:
        """Return Henderson's variances, with degrees of freedom that allow for estimated Σ."""
        rows, every = new.held("Predicting"), effects_in(fit).components
        fit.design.held("An interval for a known group")
        columns = [component.columns(fit.design, rows) for component in every]
        with np.errstate(all="ignore"):
            return prediction_errors(
                fit, new, columns, [c in self.components for c in every], noise
            )


@record("mixedglm.effects", left_out=("parameters", "family", "effective_df"))
@dataclass(frozen=True, eq=False)
class GeneralisedEffects(MixedEffects):
    """The random side of a generalised linear mixed model.

    Attributes
    ----------
    family : Family
        With the estimate of α, if the model ``has_alpha``.
    effective_df : float
        How many degrees of freedom the groups' effects take from the residuals.
    """

    family: Family
    has_alpha: bool
    effective_df: float

    def own_variances(self, fit: Fit) -> list[VarianceEntry]:
        """Return none: the family gives the rows' variance."""
        return []

    def row_variance(self, fit: Fit) -> float | None:
        """Return the latent error's variance, or for counts that of a lognormal like them."""
        if self.family.is_binomial:
            return _LATENT_VARIANCE.get(fit.link.name)
        if fit.link.name != "log":
            return None
        mean = mean_over_rows(fit, lambda block: block.response)
        return float(np.log(1 + 1 / mean + (self.family.alpha or 0.0)))

    def draw(self, fit: Fit, eta: Array, random: np.random.Generator) -> Array:
        """Draw from the family. A binomial response's weights are its trials."""
        mean, weights = fit.link.inverse(eta), fit.design.weights
        if self.family.is_binomial:
            if (fit.schema.inputs.trials and fit.schema.inputs.weights) or (weights % 1).any():
                raise Error("Responses can be simulated only if the weights are the trials.")
            return np.asarray(random.binomial(weights.astype(int), mean.clip(0, 1)) / weights)
        if (weights != 1).any():
            raise Error("Weighted counts cannot be simulated. Use exposure= in place of weights.")
        if alpha := self.family.alpha:
            mean = mean * random.gamma(1 / alpha, alpha, len(mean))
        return np.asarray(random.poisson(np.maximum(mean, 0)), dtype=float)

    def intervals(self, fit: Fit, alpha: float) -> Array:
        """Return the ends by the profile of the deviance."""
        family = negative_binomial(0.0) if self.has_alpha else self.family
        points = fit.statistic("points")
        problem = GeneralisedProblem.of(fit.design, family, fit.link, self.has_alpha, points)
        with np.errstate(all="ignore"):
            best = point_at(problem.criterion, self.parameters)
        return self.profiled(fit, problem.random, problem.criterion, best, alpha)

    def residuals(self, kind: str, fit: Fit) -> Array:
        """Return the family's response, deviance or Pearson residuals, within groups."""
        rows, eta = fit.design.held("A mixed model"), self.fitted_linear(fit)
        with np.errstate(all="ignore"):
            weights = np.broadcast_to(rows.unit_weights, rows.size)
            at = FamilyRows(self.family, fit.link, rows.response, eta, weights)
            if kind == "deviance":
                return np.asarray(np.sign(at.residual) * np.sqrt(np.maximum(at.deviance, 0)))
            return np.asarray(at.residual if kind == "response" else at.pearson)


def mean_over_rows(fit: Fit, function: Callable[[Block], Array | float]) -> float:
    """Return the mean of one value for each row, with the rows counted by their frequencies."""

    def total(block: Block) -> float:
        return float(times(block.rows.frequencies, function(block) + np.zeros(block.size)).sum())

    return float(fit.design.reduce(total) / fit.design.nobs)
