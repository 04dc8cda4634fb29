"""Generalised estimating equations: a GLM for the mean of rows that are correlated in groups.

The estimate solves Σ D' V⁻¹ (y - μ) = 0 over the groups, where D = ∂μ/∂β and V = A^½ C A^½. A has
the family's variances, and C is the working correlation (Liang and Zeger 1986, "Longitudinal data
analysis using generalized linear models"). Steps of Fisher scoring, from the GLM's estimate,
alternate with estimates of C.

With C = LL', these are the normal equations of the whitened columns L⁻¹ A^-½ D and residuals
L⁻¹ A^-½ (y - μ). So the clustered covariances of least squares apply to those, and hold whether or
not C is right. "cluster" is then Liang and Zeger's sandwich, CR3 is that of Mancl and DeRouen
(2001), and CR2 that of Kauermann and Carroll (2001), with Satterthwaite's degrees of freedom.

All three take C as known. But an unstructured C has so many entries that it fits the noise, and in
30 groups of 10 their 95% intervals cover 86%. So for such a C, CR2 differentiates the equations
through the estimate of C too. Westgate (2013, "A bias correction for covariance estimators to
improve inference with generalized estimating equations that use an unstructured correlation
matrix") takes the first term of that correction.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple, Unpack

import numpy as np
import pandas as pd

from regformula.core.capabilities import (
    Comparable,
    Conventions,
    Deviance,
    Lacks,
    Leverage,
    OwnCovariance,
    Profile,
    Scores,
)
from regformula.core.fit import Estimate, Fit
from regformula.core.losses import HeldOutDeviance
from regformula.core.statistics import Label
from regformula.core.working import Working
from regformula.data.codes import is_nested
from regformula.data.opening import open_source
from regformula.data.threads import own_threads
from regformula.data.values import Array
from regformula.design.basis import Basis
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.design.request import Needs
from regformula.errors import (
    ConvergenceError,
    DataError,
    Error,
    FormulaError,
    SeparationError,
    choose,
    listing,
)
from regformula.formula.terms import Formula, is_call, term_label
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options, as_groups, as_variable
from regformula.models.gee.correlations import (
    AutoregressiveCorrelation,
    ExchangeableCorrelation,
    UnstructuredCorrelation,
    WorkingCorrelation,
)
from regformula.models.glm.capabilities import Distribution, GLMScores, residuals_of
from regformula.models.glm.estimator import GLM, event_of, glm_of
from regformula.models.mixed.residual.correlations import Places
from regformula.models.mixed.residual.terms import CorrelationTerm, ResidualTerms
from regformula.numerics.correlation import CorrelationMatrix
from regformula.numerics.glm.families import FamilyRows
from regformula.records import row_free
from regformula.report.layout import SummaryLayout

# The working correlations, by our names, geepack's and those of statsmodels' classes.
_STRUCTURES = {
    **dict.fromkeys(["independent", "independence"], "independent"),
    "exchangeable": "exchangeable",
    **dict.fromkeys(["ar1", "autoregressive"], "ar1"),
    "unstructured": "unstructured",
}
# With fewer groups than this, the plain sandwich is too small, and the default is CR2.
_FEW_GROUPS = 50
# Under an unstructured correlation, CR2 is also the default below this many groups for each time.
_FEW_GROUPS_PER_TIME = 25
# The step of a difference in the coefficients, in standard errors.
_DIFFERENCE = 1e-4
# The iteration ends when a step is shorter than this many standard errors.
_TOLERANCE = 1e-7
# The information is reused for as long as each step is below this share of the step before.
_FAST = 0.1
_LAYOUT = SummaryLayout(
    "model family_name link response date nobs df_model df_resid correlation rho n_groups "
    "min_group_size max_group_size scale",
    left="response model family_name link correlation rho date cov",
    right="nobs n_groups min_group_size max_group_size df_model iterations scale",
    title="Generalized estimating equations",
    labels={
        "family_name": Label("Model Family", "%s", in_glance=False),
        "correlation": Label("Working correlation", "%s", in_glance=False),
        "rho": Label("Correlation", "%.4f"),
        "n_groups": Label("No. Groups", "%d"),
        "min_group_size": Label("Min. group size", "%d", in_glance=False),
        "max_group_size": Label("Max. group size", "%d", in_glance=False),
    },
)
_NO_LIKELIHOOD = "A GEE has no likelihood. Use anova(), wald_test() and conf_int()."
_NO_LEVERAGE = "The rows of a GEE depend on each other. For their influence, fit rf.glm."
_MODERATED = (
    "The residuals' moments gave no valid {} correlation, so it was shrunk towards 0. The "
    "coefficients and robust standard errors hold, but dep_params is only a working value."
)
# The checks of check_estimator that repeat rows.
_REPEATING_CHECKS = ("weights against repeats", "holding no rows")
row_free("dep_params")


@dataclass(frozen=True)
class GEE:
    """Generalised estimating equations.

    Parameters
    ----------
    glm : GLM
        The model of the mean.
    structure : {"independent", "exchangeable", "ar1", "unstructured"}
    term : CorrelationTerm
        The groups, and any times.
    ar1_method : {"symmetric", "regression", "grid"}
        As in `AutoregressiveCorrelation`.
    clusters_by_group : bool
        Whether the groups are the clusters. If not, a survey has its own.
    """

    glm: GLM
    structure: str
    term: CorrelationTerm
    ar1_method: str = "symmetric"
    clusters_by_group: bool = True

    supports = frozenset(["weights", "offset", "naive"])
    # statsmodels' names for two of our covariances.
    cov_synonyms = MappingProxyType({"robust": "cluster", "bias_reduced": "CR3"})

    def needs(self, formula: Formula) -> Needs:
        """Return the GLM's needs, with the groups and times."""
        if any(is_call(variable, "us") for term in formula.terms for variable in term):
            raise FormulaError('In place of us(), give cov_struct="unstructured" and time=.')
        needs = ResidualTerms(self.term).added_to(self.glm.needs(formula))
        return replace(needs, clusters=(self.term.group,) if self.clusters_by_group else ())

    def fit(
        self, design: Design, maxiter: int = 100, scale: str | None = None, cov_type: str = ""
    ) -> Estimate:
        """Estimate the coefficients. ``scale="X2"`` estimates a dispersion that would be 1."""
        self._check_groups(design)
        start = self.glm.fit(design, scale=scale)
        working = start.working
        assert working is not None
        _check_start(working, start.df_resid)
        [distribution] = [c.distribution for c in start.capabilities if isinstance(c, GLMScores)]
        design = design.with_basis(working.main.basis)
        with own_threads(design.entries):
            correlation = self.correlation(design)
            solution = _Equations(design, distribution, correlation).solve(working.coef, maxiter)
        return self._estimate(design, start, distribution, correlation, solution)

    def _estimate(
        self,
        design: Design,
        start: Estimate,
        distribution: Distribution,
        correlation: WorkingCorrelation,
        solution: _GEESolution,
    ) -> Estimate:
        """Report a solution. ``start`` is the estimate of the GLM with independent rows."""
        assert start.working is not None
        family = distribution.family
        dispersion = solution.squares / start.df_resid if family.has_scale else 1.0
        sizes = np.bincount(design.group(self.term.text))
        sizes = sizes[sizes > 0]
        reported = correlation.reported(solution.params)
        tables = {"Working correlation": reported} if isinstance(reported, pd.DataFrame) else {}
        statistics = {
            "scale": dispersion,
            "family_name": family.title,
            "alpha": family.alpha,
            "correlation": correlation.name,
            "dep_params": reported,
            "rho": None if tables else reported,
            "n_groups": len(sizes),
            "min_group_size": int(sizes.min()),
            "max_group_size": int(sizes.max()),
            "iterations": solution.iterations,
            "converged": True,
        }
        root = solution.root
        return Estimate.of(
            Working.of(start.working.predictors, solution.coef, root @ root.T, dispersion, root),
            start.df_resid,
            link=self.glm.link,
            use_t=False,
            name="GEE",
            statistics=statistics,
            notes=[*start.notes, *self._notes()],
            warnings=[_MODERATED.format(correlation.name)] if solution.is_moderated else [],
            tables=tables,
            capabilities=[
                _LAYOUT,
                _WhitenedScores(self, distribution, solution),
                residuals_of(distribution),
                HeldOutDeviance.of_fit(family, self.glm.link, self.glm.estimates_alpha),
                *(Lacks(kind, _NO_LIKELIHOOD) for kind in (Deviance, Profile)),
                Lacks(Leverage, _NO_LEVERAGE),
            ],
            conventions=Conventions(
                event=event_of(family, design.schema),
                cov_type="CR2" if self._needs_cr2(design, len(sizes), solution) else "cluster",
                corrects_clusters=False,
            ),
            own_covariance=OwnCovariance(
                "naive", "naive: right only if the working correlation is"
            ),
            comparable=Comparable((start.comparable and start.comparable.key, self.structure)),
            exemptions=dict.fromkeys(_REPEATING_CHECKS, "a repeated row is at its own time again"),
        )

    def correlation(self, design: Design) -> WorkingCorrelation:
        """Return the working correlation on a design's rows."""
        if self.structure == "independent":
            return WorkingCorrelation()
        places = Places.of(self.term, design)
        if self.structure == "exchangeable":
            return ExchangeableCorrelation(places, design.held("rf.gee").sampling_weights)
        if self.structure == "ar1":
            return AutoregressiveCorrelation(places, self.ar1_method)
        return UnstructuredCorrelation(places)

    def _check_groups(self, design: Design) -> None:
        """Raise if the rows of one group differ in their cluster or their sampling weight."""
        rows, label = design.held("rf.gee"), term_label(self.term.group)
        groups, inputs = rows.groups[self.term.text], design.schema.inputs
        for item, clusters in zip(inputs.clusters, rows.clusters, strict=True):
            if item.label != label and not is_nested(groups, clusters):
                raise DataError(f"Each {label} must lie within one of the clusters, {item.label}.")
        if self.structure == "independent" or rows.sampling_weights is None:
            return
        if not is_nested(groups, pd.factorize(rows.sampling_weights)[0]):
            raise DataError(
                f"The sampling weights vary within {label}, and a working correlation would then "
                'bias the estimates. Use cov_struct="independent".'
            )

    def _needs_cr2(self, design: Design, groups: int, solution: _GEESolution) -> bool:
        """Return whether the clusters or the groups are too few for the plain sandwich."""
        clusters = design.held("rf.gee").clusters
        if len(clusters) != 1:  # CR2 takes one way of clustering.
            return False
        times = len(solution.params) if self.structure == "unstructured" else 0
        count = np.count_nonzero(np.bincount(clusters[0]))
        return bool(count < _FEW_GROUPS or groups < _FEW_GROUPS_PER_TIME * times)

    def _notes(self) -> list[str]:
        if self.term.positions or self.structure not in ("ar1", "unstructured"):
            return []
        return ["A row's time is its place among its group's fitted rows. For gaps, give time=."]


def _check_start(working: Working, df_resid: float) -> None:
    """Raise if the GLM's fit leaves no finite estimate, or no residuals."""
    if working.is_separated:
        lost = np.array(working.main.names)[np.isinf(working.params)]
        raise SeparationError(
            f"Some rows can be predicted perfectly, so {listing(lost.tolist(), quote=False)} "
            "has no finite estimate. Merge rare levels, or leave those rows out with subset=."
        )
    if not working.scale > 0 or df_resid <= 0:
        raise DataError("The model fits every row exactly, so there is nothing to correlate.")


class _GEESolution(NamedTuple):
    """The coefficients and the correlation's ``params``.

    Attributes
    ----------
    root : ndarray
        The triangle R for which RR' is the inverse of the information Σ D'V⁻¹D.
    squares : float
        Pearson's χ².
    """

    coef: Array
    params: Array
    is_moderated: bool
    root: Array
    squares: float
    iterations: int


class _Equations:
    """The estimating equations of a design, with its rows in the order of their groups."""

    def __init__(
        self, design: Design, distribution: Distribution, correlation: WorkingCorrelation
    ) -> None:
        rows = design.held("rf.gee")
        order = np.arange(rows.size)[correlation.order]
        is_sorted = (np.diff(order) == 1).all()
        self.rows = rows if is_sorted else rows.select(order).gathered()
        self._columns = Block(self.rows, design.basis).dense()
        self._offset: Array | float = design.basis.shift.response
        if self.rows.offset is not None:
            self._offset += self.rows.offset
        self._distribution, self._correlation = distribution, correlation

    def _standardised(self, coef: Array) -> tuple[Array, Array]:
        """Return the Pearson residuals, and each row's factor that turns X into A^-½ D."""
        family, link, rows = self._distribution.family, self._distribution.link, self.rows
        eta = coef @ self._columns + self._offset
        at = FamilyRows(family, link, rows.response, eta)
        precision = np.sqrt(at.over_variance(1.0 if rows.weights is None else rows.weights))
        slope = at.variance if at.gain is None else link.slope(eta)
        return at.residual * precision, precision if slope is None else slope * precision

    def whitened(self, coef: Array, params: Array) -> tuple[Array, Array]:
        """Return the whitened columns, each in a line, and the whitened residuals."""
        residuals, slopes = self._standardised(coef)
        matrix = self._correlation.matrix(params)
        return matrix.whiten(self._columns * slopes), matrix.whiten(residuals[None])[0]

    def _params(self, residuals: Array, moderate: bool) -> Array:
        params = self._correlation.estimate(residuals, len(self._columns))
        return self._correlation.moderated(params) if moderate else params

    def _score(self, residuals: Array, slopes: Array, matrix: CorrelationMatrix) -> Array:
        return np.asarray(self._columns @ (slopes * matrix.solve(residuals[None])[0]))

    def _root(self, slopes: Array, matrix: CorrelationMatrix) -> Array:
        columns = matrix.whiten(self._columns * slopes)
        return np.linalg.inv(np.linalg.cholesky(columns @ columns.T).T)

    def solve(self, coef: Array, maxiter: int) -> _GEESolution:
        """Iterate from some coefficients. If that fails, try again with moderated correlations."""
        for moderate in (False, True):
            with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
                if solution := self._iterate(coef, maxiter, moderate):
                    return solution
        raise ConvergenceError(
            f"The GEE did not converge in {maxiter} iterations. Raise maxiter=, or use a simpler "
            'cov_struct, such as "independent". The standard errors hold under any.'
        )

    def _iterate(self, coef: Array, maxiter: int, moderate: bool) -> _GEESolution | None:
        """Return the solution by Fisher scoring, or None if that does not converge."""
        root, previous, dispersion = None, np.inf, np.inf
        for iteration in range(maxiter + 1):
            residuals, slopes = self._standardised(coef)
            if not 0 < (squares := float(residuals @ residuals)) < np.inf:
                break
            # Diverging steps inflate the dispersion, and would seem short if measured against it.
            dispersion = min(dispersion, squares / len(residuals))
            params = self._params(residuals, moderate)
            matrix = self._correlation.matrix(params)
            if root is None:
                root = self._root(slopes, matrix)
            whitened_score = self._score(residuals, slopes, matrix) @ root
            coef = coef + root @ whitened_score
            length = np.linalg.norm(whitened_score) / np.sqrt(dispersion)
            if length < _TOLERANCE:
                moderate = moderate and not np.array_equal(params, self._params(residuals, False))
                root = self._root(slopes, matrix)
                return _GEESolution(coef, params, moderate, root, squares, iteration)
            if length > _FAST * previous:
                root = None
            previous = length
        return None

    def bread_with_correlation(self, solution: _GEESolution) -> Array:
        """Return the inverse of −∂(score)/∂β, where C is estimated anew at each β."""
        coef, root = solution.coef, solution.root
        residuals, slopes = self._standardised(coef)

        def score_with_correlation_at(other: Array) -> Array:
            params = self._params(self._standardised(other)[0], solution.is_moderated)
            return self._score(residuals, slopes, self._correlation.matrix(params)) @ root

        size = _DIFFERENCE * np.sqrt(solution.squares / len(residuals))
        changes = np.array([score_with_correlation_at(coef + size * step) for step in root.T])
        feedback = (changes - score_with_correlation_at(coef)).T / size
        return np.asarray(root @ np.linalg.solve(np.eye(len(root)) - feedback, root.T))


@dataclass(frozen=True, eq=False)
class _WhitenedScores(Scores):
    """The whitened columns times the whitened residuals, which are a group's score when summed."""

    model: GEE
    distribution: Distribution
    solution: _GEESolution

    are_whitened = True

    def columns(self, fit: Fit) -> tuple[Design, Sequence[Basis]]:
        """Return the whitened columns, with the whitened residuals as their response."""
        design = fit.once(self._whitened)
        return design, [design.basis]

    def weights(self, fit: Fit, block: Block) -> Array:
        """Return the whitened residuals."""
        return block.response

    def bread(self, fit: Fit) -> Array:
        """Return the inverse information or, for CR2, one that allows for an unstructured C."""
        if fit.covariance.name != "CR2" or self.model.structure != "unstructured":
            return fit.working.bread
        equations = _Equations(fit.design, self.distribution, self.model.correlation(fit.design))
        return equations.bread_with_correlation(self.solution)

    def _whitened(self, fit: Fit) -> Design:
        correlation = self.model.correlation(fit.design)
        equations = _Equations(fit.design, self.distribution, correlation)
        columns, residuals = equations.whitened(fit.working.coef, self.solution.params)
        rows = fit.design.held("rf.gee")
        if equations.rows is not rows and not isinstance(correlation.order, slice):
            # The clusters' codes are in the data's order, so put the rows back in that order.
            places = np.empty(rows.size, dtype=np.intp)
            places[correlation.order] = np.arange(rows.size)
            columns, residuals = columns[:, places], residuals[places]
        like = replace(rows, response=residuals, weights=None, offset=None)
        named = {str(j): column for j, column in enumerate(columns)}
        return Design.of_arrays(named, like, intercept=False)


def _structure_of(cov_struct: Any) -> tuple[str, str]:
    """Return the name of a working correlation, and the method for an AR(1)."""
    cov_struct = "independent" if cov_struct is None else cov_struct
    is_class = isinstance(cov_struct, type)
    kind = cov_struct if is_class else type(cov_struct)
    name = (cov_struct if isinstance(cov_struct, str) else kind.__name__).lower()
    choose("working correlation", name, _STRUCTURES)
    distance = getattr(cov_struct, "dist_func", None)
    if distance and not getattr(distance, "__module__", "").startswith("statsmodels."):
        raise Error("The distance of two rows is that of their times, so leave out dist_func.")
    of_statsmodels = "grid" if getattr(cov_struct, "grid", False) else "regression"
    return _STRUCTURES[name], "symmetric" if isinstance(cov_struct, str) else of_statsmodels


@model_function
def gee(
    formula: str,
    groups: Any,
    data: object,
    *,
    family: object = "gaussian",
    cov_struct: object = "independent",
    time: Any = None,
    link: object = None,
    alpha: float | None = None,
    var_power: float | None = None,
    **options: Unpack[Options],
) -> Model:
    """Make a model of the average response in a population, for rows that are correlated in groups.

    The standard errors are clustered by group, so they hold even if the working correlation is
    wrong. With fewer than 50 groups, or 25 for each time of an unstructured correlation, they are
    CR2. ``fit`` also takes statsmodels' ``cov_type``: "robust", "bias_reduced" or "naive".

    Parameters
    ----------
    formula, data
    groups : str or array_like
        Who or what each row belongs to, such as a patient.
    family, link, alpha, var_power
        As for `glm`.
    cov_struct : str or statsmodels cov_struct
        The working correlation: "independent", "exchangeable", "ar1" or "unstructured".
    time : str or array_like, optional
        Each row's position in its group: a number or a date for "ar1", and any label for
        "unstructured". By default the rows count in their order.
    **options

    Examples
    --------
    >>> import regformula as rf
    >>> data = {"y": [1, 5, 2, 6, 6, 10], "id": [1, 1, 2, 2, 3, 3]}
    >>> res = rf.gee("y ~ 1", "id", data, cov_struct="exchangeable").fit()
    >>> print(f"{res.params['Intercept']:.1f} ({res.bse['Intercept']:.2f})")
    5.0 (1.53)
    """
    if isinstance(groups, pd.DataFrame) and not isinstance(data, pd.DataFrame):
        raise TypeError('The groups come before the data, as in rf.gee("y ~ x", "id", data).')
    structure, ar1_method = _structure_of(cov_struct)
    terms, source = as_groups("groups", groups, open_source(data, formula))
    if len(terms) > 1:
        raise Error(f"groups takes one grouping, not {groups!r}. Cross several as a^b.")
    positions = []
    if time is not None:
        position, source = as_variable("time", time, source)
        positions.append(position)
    kind = structure if structure in ("ar1", "unstructured") else "cs"
    term = CorrelationTerm(f'cov_struct="{structure}"', kind, tuple(positions), terms[0])
    survey = options.get("survey")
    has_units = any(getattr(survey, part, None) is not None for part in ("clusters", "replicates"))
    glm = glm_of(family, link, alpha, var_power)
    estimator = GEE(glm, structure, term, ar1_method, clusters_by_group=not has_units)
    return make_model(formula, source, estimator, options)
