"""What a mixed model says about its groups: their effects, and how much those vary."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special
from scipy.linalg import block_diag

from regformula.core.fit import Fit
from regformula.core.grouped import GroupEffects
from regformula.data.threads import own_threads
from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.rows import NoRows
from regformula.errors import warn
from regformula.models.mixed import profile
from regformula.models.mixed.components import Component, LevelEffects
from regformula.models.mixed.optimiser import Criterion, P
from regformula.models.mixed.parameters import Parameters
from regformula.models.mixed.terms import RandomDesign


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
                    quantity = profile.Quantity(term, rows, has_sigma)
                    ends = profile.interval(criterion, best, quantity, rise)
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
