"""The uncertainty of predictions for groups that a linear mixed model has seen.

At given variances, the error of x'β + z'b as a prediction has the variance (Henderson 1975)

    v = σ² [z'ΛH⁻¹Λ'z + (x − B'z)'(X'V⁻¹X)⁻¹(x − B'z)],    where B = ΛH⁻¹Λ'Z'WX.

A level that was not fitted adds its own σ²z'Σz. The standard error is √v. It takes the variances as
known, which with few groups leaves it too small. So they are moved by a standard error each way, in
each of their uncorrelated directions. The changes of v give Satterthwaite's degrees of freedom, and
those of the prediction and of v's mean give what v falls short by (Kackar and Harville 1984). An
interval has the degrees of freedom for which t allows for both at 95%.

References
----------
Henderson (1975). Best linear unbiased estimation and prediction under a selection model.
Biometrics 31, 423-447.
Kackar and Harville (1984). Approximations for standard errors of estimators of fixed and random
effects in mixed linear models. Journal of the American Statistical Association 79, 853-862.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.design.design import Design
from regformula.models.mixed.degrees_of_freedom import allowing_for_shortfall
from regformula.models.mixed.optimiser import curved_directions, hessian
from regformula.models.mixed.residual.criterion import ResidualPoint
from regformula.models.mixed.residual.fitted import minimum_of
from regformula.models.mixed.system import System
from regformula.numerics.linear_algebra import quadratic_forms

# The most numbers in the right sides of one solve.
_SOLVED_AT_ONCE = 2**22


def prediction_errors(
    fit: Fit, new: Design, columns: Sequence[Array], is_used: Sequence[bool], noise: Array
) -> tuple[Array, Array]:
    """Return the variances and the degrees of freedom: of each row's mean, then of an observation.

    ``columns`` and ``is_used`` have each term's raw columns, and whether its effects are predicted.
    ``noise`` is the variance of each row's residual.
    """
    problem, best = fit.once(minimum_of)
    random, rows = problem.plain.random, new.held("Predicting")
    x = new.collect(lambda block: block.dot(problem.plain.root), wide=True)
    z = [coding.to_raw.T @ raw for coding, raw in zip(random.codings, columns, strict=True)]
    levels = {
        f: pd.Index(random.present[coding.group]).get_indexer(pd.Index(rows.groups[coding.group]))
        for f, coding in enumerate(random.codings)
        if is_used[f]
    }

    def at(point: ResidualPoint) -> tuple[Array, Array, Array]:
        """Return the predictions less a constant, their two variances, and R'(x − B'z)."""
        system, known = point.system, {f: z[f] * (codes >= 0) for f, codes in levels.items()}
        left, effects = point.combinations[:-1].T @ x, system.effects(point.solved)
        for f, codes in levels.items():
            left -= np.einsum("an,arn->rn", known[f], effects[f][:, :, codes])
        of_mean = np.square(left[:-1]).sum(axis=0) + _given_data(system, known, levels)
        of_row = noise / best.scale
        for f, cov in enumerate(system.covariances):
            prior = np.square(cov.root.T @ z[f]).sum(axis=0)
            if f in levels:
                of_mean += prior * (levels[f] < 0)
            else:
                of_row = of_row + prior
        return -left[-1], point.scale * np.array([of_mean, of_mean + of_row]), left[:-1]

    means, variances, left = at(best)
    shortfall, squares = np.zeros(variances.shape), 2 * variances**2 / best.criterion.df
    units = best.parameters.units
    for step in np.sqrt(2) * curved_directions(hessian(problem.criterion, best), units).T:
        step = step / max(np.abs(step / units).max(), 1)
        points = [problem.criterion(best.parameters.moved(side * step)) for side in (1, -1)]
        above, below = (at(point or best) for point in points)
        shortfall += (np.square(above[0] - means) + np.square(below[0] - means)) / 2
        shortfall += np.maximum((above[1] + below[1]) / 2 - variances, 0)
        squares += np.square(above[1] - below[1]) / 4
    df = allowing_for_shortfall(2 * variances**2 / squares, shortfall / variances)
    if not fit.covariance.is_own:
        # The part that is due to β follows the fit's covariance, such as a clustered one.
        gradients = np.linalg.solve((problem.plain.root @ best.root).T, left).T
        variances += quadratic_forms(
            fit.covariance.matrix - fit.scale * fit.working.bread, gradients
        )
    return variances, df


def _given_data(system: System, z: dict[int, Array], levels: dict[int, Array]) -> Array:
    """Return z'ΛH⁻¹Λ'z for rows with these levels of some terms. z is 0 where a level is new."""
    total, covariance = np.zeros(len(next(iter(levels.values())))), system.covariance()
    for f, g in itertools.product(levels, repeat=2):
        if (f, g) not in covariance:
            continue
        cells, size = system.structure.cells[f, g], system.structure.terms[g].levels.size
        keys = pd.Index(cells.left.labels.astype(np.int64) * size + cells.right.labels)
        found = keys.get_indexer(pd.Index(levels[f].astype(np.int64) * size + levels[g]))
        blocks = covariance[f, g][:, :, found]
        if (apart := (found < 0) & (levels[f] >= 0) & (levels[g] >= 0)).any():
            blocks[:, :, apart] = _between(system, f, g, levels[f][apart], levels[g][apart])
        total += (1 if f == g else 2) * np.einsum("an,abn,bn->n", z[f], blocks, z[g])
    return total


def _between(system: System, f: int, g: int, of_f: Array, of_g: Array) -> Array:
    """Return the blocks of ΛH⁻¹Λ' for pairs of levels that no fitted row has together."""
    terms = system.structure.terms
    blocks = np.empty((terms[f].width, terms[g].width, len(of_f)))
    distinct, places = np.unique(of_g, return_inverse=True)
    step = max(_SOLVED_AT_ONCE // sum(term.size for term in terms), 1)
    for start, b in itertools.product(range(0, len(distinct), step), range(terms[g].width)):
        chosen, rows = distinct[start : start + step], (places >= start) & (places < start + step)
        units = [np.zeros((term.width, len(chosen), term.levels.size)) for term in terms]
        units[g][b, np.arange(len(chosen)), chosen] = 1
        solved = system.effects(system.solve(units))[f]
        blocks[:, b, rows] = solved[:, places[rows] - start, of_f[rows]]
    return blocks
