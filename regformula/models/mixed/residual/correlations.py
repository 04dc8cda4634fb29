"""The residuals' correlations within groups, as functions of parameters φ that have no bounds.

For two rows of a group whose positions are d apart:

    ar1            ρ^d
    arma           the autocorrelation at lag d of a stationary and invertible ARMA(p, q) process
    cs             ρ
    unstructured   a correlation for each pair of positions
    exp            exp(−d/r)
    gauss          exp(−(d/r)²)
    spherical      1 − 1.5 d/r + 0.5 (d/r)³, and 0 past the range r

A nugget n multiplies the last three by 1 − n. Every function of φ here also takes complex numbers,
which gives its derivatives to rounding error.

References
----------
Pinheiro and Bates (2000). Mixed-Effects Models in S and S-PLUS, section 5.3.
Jones (1980). Maximum likelihood fitting of ARMA models to time series with missing observations.
Technometrics 22, 389-395.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from regformula import limits
from regformula.data.values import Array
from regformula.design.design import Design
from regformula.design.groups import WholeGroups
from regformula.errors import DataError
from regformula.formula.terms import term_label
from regformula.models.mixed.residual.terms import SPATIAL, CorrelationTerm, as_text
from regformula.numerics.correlation import (
    Batch,
    Blockwise,
    CorrelationMatrix,
    Exchangeable,
    Identity,
    Markov,
)

# The step along the imaginary axis that gives a derivative.
_COMPLEX_STEP = 1e-30
# A pattern of positions gets its own batch if at least this many groups share it.
_SHARED = 12
# The most entries in the matrices of a batch of rarer patterns.
_BATCH_ENTRIES = 2**15
# The ranges at which a search starts, as quantiles of the distances.
_STARTING_RANGES = (0.0, 0.05, 0.2, 0.5, 0.85)
# The weakest lag-1 correlation at which a search starts.
_WEAKEST_START = 0.1
# The strongest lag-1 correlation at which a search starts.
_STRONGEST_START = 0.99


def derivatives(function: Callable[[Array], Array], at: Array) -> Array:
    """Return a function's derivatives by complex steps, with a line for each parameter."""
    if not len(at):
        return np.empty((0, 0))
    steps = at + 1j * _COMPLEX_STEP * np.eye(len(at))
    return np.array([function(step).imag / _COMPLEX_STEP for step in steps])


@dataclass(frozen=True, eq=False)
class Places:
    """Each row's group and ``positions``, which have a column for each coordinate."""

    term: CorrelationTerm
    groups: WholeGroups
    positions: Array
    labels: list[str]

    @classmethod
    def of(cls, term: CorrelationTerm, design: Design) -> Places:
        """Read the groups and positions from a design.

        Only an unstructured correlation has ``labels``, which name its positions.
        """
        rows, names, labels = design.held("A model of correlated rows"), term.position_names, []
        if rows.frequencies is not None:
            raise DataError(
                f"With {term.text} a row cannot stand for several, so freq_weights= has no "
                "meaning. Give each repeat its own row and position."
            )
        codes = rows.groups[term.text] if term.group else np.zeros(rows.size, dtype=np.intp)
        columns = [{**rows.groups, **rows.columns}[name] for name in names]
        groups = WholeGroups.of(codes, columns[0] if columns else None)
        if groups.largest < 2:
            raise DataError(f"No group of {term.text} has two rows, so no correlation is known.")
        if not columns:
            columns = [np.empty(rows.size)]
            for batch in groups.batches:
                columns[0][batch] = np.arange(batch.shape[1])
        if term.is_unstructured:
            used, columns[0] = np.unique(columns[0].astype(np.intp), return_inverse=True)
            labels = as_text(design.schema.groups[names[0]][used] if names else used + 1)
        places = cls(term, groups, np.column_stack(columns).astype(float), labels)
        if names and not term.nugget and term.kind != "cs" and len(names) == 1:
            places._check_distinct(design, codes)
        return places

    def _check_distinct(self, design: Design, codes: Array) -> None:
        """Raise if two rows of one group have the same position."""
        for batch in self.groups.batches:
            if (repeats := batch[:, 1:][np.diff(self.positions[batch, 0]) == 0]).size:
                value, term = self.positions[repeats[0], 0], self.term
                where = f"{term.positions[0].label} = "
                where += self.labels[int(value)] if self.labels else f"{value:.12g}"
                if term.group:
                    [label] = as_text(design.schema.groups[term.text][codes[repeats[:1]]])
                    where += f" where {term_label(term.group)} is {label}"
                raise DataError(
                    f"Two rows have {where}, so under {term.text} their residuals would be equal. "
                    "Remove or average duplicates, or name finer groups, as in id^period."
                )


@dataclass(frozen=True, eq=False)
class Gaps:
    """The distances between successive rows of the groups, in the unit that suits AR(1).

    Attributes
    ----------
    index : ndarray
        For each row in the groups' order, 0 if it is a group's first, and else 1 + its gap's
        position in ``steps``.
    steps : ndarray
        The distinct gaps, in units.
    unit, median : float
        In the positions' own scale. The unit is the shortest gap if ``is_signed``, else the median.
    is_signed : bool
        Whether ρ may be negative. It then has only whole powers, and its sign shows only in odd
        ones, so all gaps must be whole multiples of the shortest, and that must be odd.
    """

    index: Array
    steps: Array
    unit: float
    median: float
    is_signed: bool

    @classmethod
    def of(cls, places: Places) -> Gaps:
        """Measure them."""
        by_group = [places.positions[batch, 0] for batch in places.groups.batches]
        gaps = np.concatenate([np.diff(t, prepend=t[:, :1]) for t in by_group], axis=None)
        index, distinct = pd.factorize(gaps)  # distinct[0] is the 0 of a group's first row.
        shortest, median = distinct[1:].min(), float(np.median(gaps[gaps > 0]))
        is_signed = bool(shortest % 2 == 1 and not (distinct % shortest).any())
        unit = shortest if is_signed else median
        return cls(index, distinct[1:] / unit, unit, median, is_signed)


class Correlation(ABC):
    """C as a function of φ, for the rows in the ``order`` of their groups."""

    order: Array | slice
    names: list[str]

    @abstractmethod
    def starts(self, lag_one: float) -> list[Array]:
        """Return starting values of φ, given the residuals' lag-1 autocorrelation."""

    @abstractmethod
    def natural(self, phi: Array) -> Array:
        """Return the parameters as they are reported, in the order of `names`."""

    def table(self, phi: Array) -> Array:
        """Return the distinct correlations."""
        return self.natural(phi)

    @abstractmethod
    def matrix(self, phi: Array) -> CorrelationMatrix:
        """Return C, factorised."""


class Independent(Correlation):
    """No correlation."""

    def __init__(self) -> None:
        self.order, self.names = slice(None), []

    def starts(self, lag_one: float) -> list[Array]:
        """Return the empty φ."""
        return [np.empty(0)]

    def natural(self, phi: Array) -> Array:
        """Return no parameters."""
        return phi

    def matrix(self, phi: Array) -> CorrelationMatrix:
        """Return I."""
        return Identity()


def _clipped_start(correlation: float) -> float:
    return float(np.clip(correlation, _WEAKEST_START, _STRONGEST_START))


class CompoundSymmetry(Correlation):
    """One ρ for all pairs. φ is the log ratio of C's two eigenvalues in the largest group."""

    def __init__(self, places: Places) -> None:
        self.order, self.names = places.groups.order, ["rho"]
        self._sizes, self._largest = places.groups.sizes, places.groups.largest

    def starts(self, lag_one: float) -> list[Array]:
        """Return one start."""
        rho = _clipped_start(lag_one)
        return [np.log([1 + self._largest * rho / (1 - rho)])]

    def natural(self, phi: Array) -> Array:
        """Return ρ."""
        return np.asarray((np.exp(phi) - 1) / (np.exp(phi) + self._largest - 1))

    def matrix(self, phi: Array) -> CorrelationMatrix:
        """Return C."""
        return Exchangeable(self.table(phi), self._sizes)


class Autoregression(Correlation):
    """AR(1). ρ is the correlation across one unit of the positions.

    The search measures distances as `Gaps` does, so it does not depend on the positions' unit.
    """

    def __init__(self, places: Places) -> None:
        self.order, self.names, self._gaps = places.groups.order, ["rho"], Gaps.of(places)

    def starts(self, lag_one: float) -> list[Array]:
        """Return one start, or one of each sign if the typical gap is several steps."""
        typical_steps = self._gaps.median / self._gaps.unit
        rho = _clipped_start(abs(lag_one)) ** (1 / typical_steps)
        if not self._gaps.is_signed:
            return [np.log([-1 / np.log(rho)])]
        signs = [np.copysign(1, lag_one)] if typical_steps == 1 else [1, -1]
        return [np.arctanh([sign * rho]) for sign in signs]

    def _power(self, phi: Array, steps: Array) -> Array:
        """Return the correlation across each number of ``steps``."""
        if not self._gaps.is_signed:
            return np.asarray(np.exp(-steps / np.exp(phi)))
        sign = np.copysign(1, phi.real)
        return np.asarray((sign * np.tanh(phi)) ** steps * np.where(steps % 2 == 0, 1, sign))

    def natural(self, phi: Array) -> Array:
        """Return ρ."""
        return self._power(phi, np.array([1 / self._gaps.unit]))

    def table(self, phi: Array) -> Array:
        """Return the correlation across each gap."""
        return np.append(0, self._power(phi, self._gaps.steps))

    def matrix(self, phi: Array) -> CorrelationMatrix:
        """Return C."""
        return Markov(self.table(phi), self._gaps.index)


class _Dense(Correlation):
    """A structure with a dense matrix for each pattern of positions.

    Attributes
    ----------
    keys : ndarray
        The distinct values of `between` among the pairs of rows, sorted. Each has a correlation.
    """

    def __init__(self, places: Places, positions: list[Array]) -> None:
        """Index the pairs. ``positions`` has an array (group, row, coordinate) for each batch."""
        term, parts = places.term, []
        if places.groups.largest > limits.CORRELATED_ROWS:
            raise DataError(
                f"{term.text} has a group of {places.groups.largest:,} rows, and the limit for its "
                f"dense correlation matrix is {limits.CORRELATED_ROWS:,}. Name smaller groups "
                "after the bar, or use ar1() or cs(), which take any number."
            )
        for rows, own in zip(places.groups.batches, positions, strict=True):
            parts += _by_pattern(rows, own)
        entries = sum(len(own) * own.shape[1] ** 2 for _, own in parts)
        if entries > limits.CORRELATIONS:
            raise DataError(
                f"The groups' matrices in {term.text} have {entries:,} entries, and the limit is "
                f"{limits.CORRELATIONS:,}. Use ar1() or cs(), or round the positions so that "
                "groups share them."
            )
        pairs = [self.between(own[:, :, None], own[:, None]) for _, own in parts]
        for batch in pairs:
            batch[:, np.eye(batch.shape[1], dtype=bool)] = -1  # Sorts first, where `table` has 1.
        codes, keys = pd.factorize(np.concatenate(pairs, axis=None), sort=True)
        indices = np.split(codes, np.cumsum([batch.size for batch in pairs])[:-1])
        ends = np.cumsum([rows.size for rows, _ in parts]).tolist()
        spans = [slice(start, end) for start, end in itertools.pairwise([0, *ends])]
        self.order = np.concatenate([rows for rows, _ in parts], axis=None)
        self.keys = keys[1:]
        self._batches = [
            Batch(span, index.reshape(batch.shape))
            for span, index, batch in zip(spans, indices, pairs, strict=True)
        ]

    def between(self, first: Array, second: Array) -> Array:
        """Return what the correlation of two positions depends on: by default, their distance."""
        return np.asarray(np.sqrt(np.square(first - second).sum(axis=-1)))

    @abstractmethod
    def at_keys(self, phi: Array) -> Array:
        """Return the correlation for each of the `keys`."""

    def table(self, phi: Array) -> Array:
        """Return the diagonal's 1, and then the correlation for each of the `keys`."""
        return np.append(1, self.at_keys(phi))

    def matrix(self, phi: Array) -> CorrelationMatrix:
        """Return C."""
        return self.matrix_of(self.at_keys(phi))

    def matrix_of(self, correlations: Array) -> CorrelationMatrix:
        """Return C, given the correlation for each of the `keys`."""
        return Blockwise(np.append(1, correlations), self._batches)


def _by_pattern(rows: Array, positions: Array) -> list[tuple[Array, Array]]:
    """Split groups of one size into batches, and return each batch's rows and positions.

    A batch has either one pattern of positions that its groups share, or one for each group.
    """
    lines = np.ascontiguousarray(positions).reshape(len(rows), -1)
    patterns = np.unique(lines.view(f"V{lines[0].nbytes}").ravel(), return_inverse=True)[1]
    counts, parts = np.bincount(patterns), []
    for pattern in np.flatnonzero(counts >= _SHARED):
        members = np.flatnonzero(patterns == pattern)
        parts.append((rows[members], positions[members[:1]]))
    rare = np.flatnonzero(counts[patterns] < _SHARED)
    step = max(_BATCH_ENTRIES // rows.shape[1] ** 2, 1)
    pieces = [rare[start : start + step] for start in range(0, len(rare), step)]
    return parts + [(rows[members], positions[members]) for members in pieces]


def _from_first(places: Places) -> list[Array]:
    """Return the positions less each group's first, so that more groups share a pattern."""
    positions = places.positions
    return [positions[batch] - positions[batch[:, :1]] for batch in places.groups.batches]


class Unstructured(_Dense):
    """C = LL', where L is a unit triangle filled with φ whose rows are then scaled to length 1."""

    def __init__(self, places: Places) -> None:
        self.labels, self._size = places.labels, len(places.labels)
        if self._size > limits.UNSTRUCTURED_POSITIONS:
            raise DataError(
                f"{places.term.text} has {self._size:,} distinct positions, and the limit is "
                f"{limits.UNSTRUCTURED_POSITIONS}. Use the planned visits, or ar1() or exp()."
            )
        super().__init__(places, [places.positions[batch] for batch in places.groups.batches])
        fewest_groups = np.bincount(places.positions[:, 0].astype(np.intp)).min()
        self.groups_per_position = float(fewest_groups / self._size)
        self._pairs, self._entries = np.triu_indices(self._size, 1), self.keys.astype(np.intp)
        self.names = [f"{a}, {b}" for a, b in itertools.combinations(self.labels, 2)]

    def between(self, first: Array, second: Array) -> Array:
        """Return the place of a pair in the flattened upper triangle."""
        low, high = np.minimum(first, second)[..., 0], np.maximum(first, second)[..., 0]
        return np.asarray(low * self._size + high)

    def starts(self, lag_one: float) -> list[Array]:
        """Return a start between compound symmetry and AR(1)."""
        rho, visits = _clipped_start(lag_one), np.arange(self._size)
        root = np.linalg.cholesky(rho ** np.sqrt(np.abs(visits - visits[:, None])))
        return [(root.T / root.diagonal())[self._pairs]]

    def _full_matrix(self, phi: Array) -> Array:
        upper = np.eye(self._size, dtype=phi.dtype)
        upper[self._pairs] = phi
        upper /= np.sqrt((upper * upper).sum(axis=0))
        return np.asarray(upper.T @ upper)

    def natural(self, phi: Array) -> Array:
        """Return the correlation of each pair."""
        return np.asarray(self._full_matrix(phi)[self._pairs])

    def at_keys(self, phi: Array) -> Array:
        """Return the correlations of the pairs of positions that occur in some group."""
        return np.asarray(self._full_matrix(phi).take(self._entries))


class Arma(_Dense):
    """ARMA(p, q): eₜ = Σ aᵢeₜ₋ᵢ + uₜ + Σ bⱼuₜ₋ⱼ.

    tanh φ gives the partial autocorrelations of the AR part, and then those of the MA part.
    """

    def __init__(self, places: Places) -> None:
        super().__init__(places, _from_first(places))
        term = places.term
        if (self.keys % 1).any() or self.keys[-1] > limits.ARMA_LAG:
            raise DataError(
                f"{term.text} needs positions that are whole steps apart, and at most "
                f"{limits.ARMA_LAG:,} steps. Number the periods, or use ar1() or exp()."
            )
        self._p, self._q, self._lags = term.p, term.q, self.keys.astype(np.intp)
        if np.gcd.reduce(self._lags) > 1:
            raise DataError(
                f"The positions in {term.text} are all multiples of {np.gcd.reduce(self._lags)} "
                "apart, but its lags are steps of 1. Divide them by that."
            )
        self.names = [f"ar{i + 1}" for i in range(term.p)] + [f"ma{j + 1}" for j in range(term.q)]

    def starts(self, lag_one: float) -> list[Array]:
        """Return a start with only a first lag, and two at which the AR and MA parts compete."""
        starts = np.zeros((3 if self._p and self._q else 1, len(self.names)))
        starts[0, 0] = np.copysign(np.arctanh(_clipped_start(abs(lag_one))), lag_one)
        if len(starts) > 1:
            starts[1:, [0, self._p]] = [[1.3, -0.6], [-1.0, 0.6]]
        return list(starts)

    def natural(self, phi: Array) -> Array:
        """Return the AR coefficients a, and then the MA coefficients b."""
        return np.append(_from_partial(phi[: self._p]), -_from_partial(-phi[self._p :]))

    def at_keys(self, phi: Array) -> Array:
        """Return the autocorrelations: those of the AR part, filtered twice by the MA part."""
        p, q = self._p, self._q
        ar, ma = np.split(self.natural(phi), [p])
        # The Yule-Walker equations give the first p, and the recursion the rest.
        equations = np.eye(p + 1, dtype=phi.dtype)
        for lag, i in itertools.product(range(1, p + 1), range(p)):
            equations[lag, abs(lag - i - 1)] -= ar[i]
        of_ar = np.zeros(self._lags[-1] + p + q + 1, dtype=phi.dtype)
        of_ar[: p + 1] = np.linalg.solve(equations, np.eye(p + 1)[0])
        for lag in range(p + 1, len(of_ar) if p else 0):
            of_ar[lag] = ar @ of_ar[lag - 1 : lag - p - 1 : -1]
        ma = np.append(1, ma)
        lags = np.abs(np.append(0, self._lags)[:, None] + np.arange(-q, q + 1))
        covariances = of_ar[lags] @ np.convolve(ma, ma[::-1])
        return np.asarray(covariances[1:] / covariances[0])


def _from_partial(phi: Array) -> Array:
    """Return the coefficients of a stationary autoregression, by Durbin and Levinson."""
    coefficients = phi[:0]
    for partial in np.tanh(phi):
        coefficients = np.append(coefficients - partial * coefficients[::-1], partial)
    return coefficients


class Spatial(_Dense):
    """A correlation that decays with distance.

    φ is the log of the range, and then the square root of the nugget's odds, which lets the search
    reach a nugget of 0.
    """

    def __init__(self, places: Places) -> None:
        super().__init__(places, _from_first(places))
        term = places.term
        if self.keys[-1] == 0 or (self.keys[0] == 0 and not term.nugget):
            raise DataError(
                f"In {term.text} some rows of a group have the same position, so their residuals "
                "would be equal. Average them or, if others lie apart, add nugget=True."
            )
        self._kind, self.names = term.kind, ["range", "nugget"][: 1 + term.nugget]

    def starts(self, lag_one: float) -> list[Array]:
        """Return starts at several ranges, since the likelihood may have several peaks."""
        ranges = np.quantile(self.keys[self.keys > 0], _STARTING_RANGES)
        # Up to the shortest distance, a spherical correlation is 0 and has no slope.
        ranges *= 1.5 if self._kind == "spherical" else 1
        return [np.array([np.log(r), 0.5][: len(self.names)]) for r in np.unique(ranges)]

    def natural(self, phi: Array) -> Array:
        """Return the range, and the nugget."""
        return np.append(np.exp(phi[0]), phi[1:] ** 2 / (1 + phi[1:] ** 2))

    def at_keys(self, phi: Array) -> Array:
        """Return the correlation at each distance."""
        d = self.keys * np.exp(-phi[0])
        if self._kind == "spherical":
            correlations = np.where(d.real < 1, 1 - 1.5 * d + 0.5 * d**3, 0)
        else:
            correlations = np.exp(-d * d if self._kind == "gauss" else -d)
        return np.asarray(correlations / (1 + np.sum(phi[1:] ** 2)))


_STRUCTURES: dict[str, Callable[[Places], Correlation]] = {
    "ar1": Autoregression,
    "arma": Arma,
    "cs": CompoundSymmetry,
    **dict.fromkeys(["unstructured", "us"], Unstructured),
    **dict.fromkeys(SPATIAL, Spatial),
}


def correlation_of(term: CorrelationTerm | None, design: Design) -> Correlation:
    """Return a term's structure on the rows of a design."""
    return Independent() if term is None else _STRUCTURES[term.kind](Places.of(term, design))
