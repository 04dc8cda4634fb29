"""Maximum likelihood for any model whose log-likelihood is a sum over rows.

A model gives each row's log-likelihood as a function of some linear predictors. `maximize` adds
weights, offsets, aliasing, chunks and separation, and `Maximum.estimate` all that robust errors,
likelihood-ratio tests and profile intervals need.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from regformula.core.capabilities import Deviance, Profile, Scores
from regformula.core.derived import constant
from regformula.core.fit import Estimate, Fit
from regformula.core.working import LinearPredictor, Working
from regformula.data.threads import own_threads
from regformula.data.values import Array
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.errors import Error, FormulaError, choose, listing
from regformula.numerics.likelihood import Equation, Likelihood, RowLikelihood, Start
from regformula.numerics.multistart import LikelihoodSearch
from regformula.numerics.newton import Objective, Point, safe_root
from regformula.numerics.recession import separations
from regformula.numerics.separation import separation_warning

MAXITER = 200
# statsmodels' optimisers all aim at the same maximum, so their names all mean ours.
METHODS = ["newton", "bfgs", "lbfgs", "nm", "powell", "cg", "ncg"]


def maximize(
    likelihood: RowLikelihood,
    design: Design,
    equations: Sequence[Equation] = (Equation(),),
    starts: Sequence[Start] = (),
    maxiter: int | None = None,
    restarts: int = 0,
) -> Maximum:
    """Maximise a log-likelihood that is a weighted sum over the rows of a design.

    Parameters
    ----------
    likelihood : RowLikelihood
        The log-likelihood of a row, given its linear predictors.
    design : Design
        What the estimator's ``fit`` was handed.
    equations : sequence of Equation
        The linear predictors, in the order of the lines of ``eta``. By default there is one.
    starts : sequence of mappings, optional
        Each gives starting values of the linear predictors by name, as numbers or as functions
        of the response; 0 for those that it leaves out. The highest maximum is returned. By
        default the search starts from the fit with no terms.
    maxiter : int, default 200
        The most steps from each start.
    restarts : int, default 0
        How many more starts to scatter around those, unless all lead to the same finite maximum.

    Returns
    -------
    Maximum
        Its method ``estimate`` gives what ``fit`` must return.

    Raises
    ------
    SeparationError
        If every row can be predicted perfectly.
    ConvergenceError
        If no start leads to a maximum or to a limit.
    """
    if not isinstance(likelihood, RowLikelihood):
        raise Error(f"maximize takes an instance of rf.RowLikelihood, not {likelihood!r}.")
    names = [equation.name for equation in equations]
    if len(set(names)) < len(names) or not names:
        raise Error(f"The equations need distinct names, not [{listing(names)}].")
    maxiter = MAXITER if maxiter is None else maxiter
    with own_threads(design.entries):
        search = LikelihoodSearch(likelihood, design, equations, maxiter)
        found = search.run(starts, restarts)
        parts = zip(equations, search.factors, separations(found), strict=True)
    predictors = [
        LinearPredictor(f.design.basis, e.name, e.part, e.has_offset, f.null, separation)
        for e, f, separation in parts
    ]
    root = found.root
    working = Working.of(predictors, found.coef, root @ root.T)
    flat = found.coordinates.axes @ found.supremum.flat
    derivatives = RowDerivatives(search.likelihood, tuple(starts), root if flat.size else None)
    return Maximum(working, derivatives, found.loglik, design.nobs, found.supremum.iterations)


def check_method(method: str, tol: float) -> None:
    """Accept statsmodels' options. The search ends at rounding error, so it meets any tol."""
    choose("method", str(method).lower(), METHODS)
    if not tol > 0:
        raise Error(f"tol must be above 0, not {tol}.")


@dataclass(frozen=True, eq=False)
class RowDerivatives(Scores, Profile):
    """The capabilities that follow from the derivatives of each row's log-likelihood.

    Attributes
    ----------
    free : ndarray, optional
        Under separation, the directions in which the likelihood is not flat.
    """

    likelihood: Likelihood
    starts: Sequence[Start]
    free: Array | None

    def weights(self, fit: Fit, block: Block) -> Array:
        """Return each row's weighted score in each linear predictor."""
        score = self.likelihood.derivatives(fit.stack(block), fit.working.coef).score
        return np.asarray(times(block.rows.weights, np.asarray(score)))

    def objective(self, fit: Fit) -> Objective:
        """Return -2ℓ and its derivatives, as a function of the working coefficients."""
        free = fit.working.triangle if self.free is None else self.free

        def at(coef: Array) -> Point | None:
            sums = self.likelihood.sums(fit.design, coef)
            if sums is None:
                return None
            root = free @ safe_root(sums.score @ free, free.T @ sums.information @ free, np.inf)
            return Point(coef, -2 * sums.loglik, sums.score, sums.information, root)

        return at

    def moved(self, fit: Fit, position: int, change: float) -> float:
        """Return a parameter after a change, which for a positive one is of its logarithm."""
        value, working = float(fit.params[position]), fit.working
        if working.jacobian is None or not self.are_logarithms(working)[position]:
            return value + change
        return float(value * np.exp(change / value))

    def are_logarithms(self, working: Working) -> Array:
        """Return which of the parameters were estimated as logarithms."""
        widths = [len(predictor.names) for predictor in working.predictors]
        raw = np.repeat([equation.is_logarithm for equation in self.likelihood.equations], widths)
        if working.jacobian is None:
            return raw
        return np.asarray(working.jacobian[:, raw].any(axis=1))

    def llnull(self, fit: Fit) -> float:
        """Return the log-likelihood with an intercept and the offset in each linear predictor."""
        equations = [replace(equation, is_constant=True) for equation in self.likelihood.equations]
        with own_threads(fit.design.entries):
            search = LikelihoodSearch(self.likelihood.of_rows, fit.design, equations, MAXITER)
            return search.run(self.starts).loglik


@dataclass(frozen=True, eq=False)
class Maximum:
    """The maximum of a likelihood, or its limit if some estimates are infinite.

    Attributes
    ----------
    working : Working
        The linear predictors, and as ``params`` their coefficients.
    llf : float
        The log-likelihood.
    """

    working: Working
    derivatives: RowDerivatives
    llf: float
    nobs: float
    iterations: int

    def combined(self, matrix: Array) -> Maximum:
        """Return the same maximum with ``matrix @ coefficients`` as its parameters."""
        params = self.working.combined_coefficients(matrix)
        return replace(self, working=self.working.reported_as(params, matrix))

    def estimate(self, **fields: Any) -> Estimate:
        """Return the estimate. ``fields`` are arguments of `Estimate`, such as ``link``.

        Any ``statistics``, ``capabilities`` and ``warnings`` join those of the likelihood.
        """
        working = self._exponentiated()
        names = fields.get("names") or [name for p in working.predictors for name in p.names]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise FormulaError(f"Two parameters would be named {twice!r}. Write I({twice}).")
        statistics = {
            "llf": self.llf,
            "llnull": self.derivatives.llnull,
            "df_model": _df_model,
            "iterations": self.iterations,
            "converged": True,
        }
        capabilities = [*fields.pop("capabilities", ()), self.derivatives, Deviance()]
        is_positive = self.derivatives.are_logarithms(self.working)
        return Estimate.of(
            working,
            fields.pop("df_resid", self.nobs - working.rank),
            [*fields.pop("warnings", ()), *self._warnings(working, names)],
            use_t=fields.pop("use_t", False),
            statistics=statistics | fields.pop("statistics", {}),
            capabilities=capabilities,
            positive=tuple(itertools.compress(names, is_positive)),
            **fields,
        )

    def _exponentiated(self) -> Working:
        """Return the estimate with the positive parameters themselves, not their logarithms."""
        working, is_logarithm = self.working, self.derivatives.are_logarithms(self.working)
        if not is_logarithm.any():
            return working
        params = working.params.copy()
        jacobian = np.eye(len(params)) if working.jacobian is None else working.jacobian.copy()
        for i in np.flatnonzero(is_logarithm):
            is_finite, params[i] = np.isfinite(params[i]), np.exp(params[i])
            jacobian[i] *= params[i] if is_finite else np.nan
        return working.reported_as(params, jacobian)

    def _warnings(self, working: Working, names: Sequence[str]) -> list[str]:
        if not working.is_separated:
            return []
        is_lost = ~np.isfinite(self.working.params)
        if self.working.jacobian is None:
            is_lost[working.aliased] = False
        else:
            is_lost[self.working.jacobian[:, working.aliased].any(axis=1)] = False
        warnings = [
            f"{names[i]} is 0, the edge of its range, so it has no standard error."
            for i in np.flatnonzero(is_lost & (working.params == 0)).tolist()
        ]
        if lost := [names[i] for i in np.flatnonzero(is_lost & (working.params != 0)).tolist()]:
            warnings.append(separation_warning("the likelihood peaks only at infinity", lost))
        return warnings


def _df_model(fit: Fit) -> float:
    """Return how many more coefficients the model has than one constant in each predictor."""
    total = 0
    for predictor in fit.working.predictors:
        on_its_columns = replace(fit, design=fit.design.with_basis(predictor.basis))
        total += predictor.rank if constant(on_its_columns) is None else predictor.rank - 1
    return float(total)
