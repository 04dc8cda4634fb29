"""The estimated variances and the groups' effects, in the formula's own columns."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag

from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.design.rows import Rows
from regformula.errors import listing
from regformula.models.mixed.batches import premultiplied, sandwiched, transposed
from regformula.models.mixed.laplace import LaplacePoint
from regformula.models.mixed.linear import LinearPoint
from regformula.models.mixed.problems import Problem
from regformula.models.mixed.terms import label_of
from regformula.records import record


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
    terms = zip(problem.random.codings, point.system.spreads, strict=True)
    for (coding, spread), unknown in zip(terms, problem.identification.unknown, strict=True):
        root = np.sqrt(scale) * coding.to_raw @ spread.root[:, spread.scales > 0]
        components.append(Component(coding.part, coding.group, coding.names, root, unknown))
    return components


def effects_of(
    problem: Problem, point: LinearPoint | LaplacePoint, scale: float, design: Design
) -> list[LevelEffects]:
    """Return the effects of each group.

    A level that has no row in the fit keeps the distribution of all levels.
    """
    codings, spreads = problem.random.codings, point.system.spreads
    # What turns spherical effects into raw ones, with the scales of zero exactly so.
    pairs = zip(codings, spreads, strict=True)
    roots = [coding.to_raw @ (spread.axes * spread.scales) for coding, spread in pairs]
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
