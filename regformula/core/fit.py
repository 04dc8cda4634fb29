"""The Fit: an estimate with its rows and a covariance. All inference starts from one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
from scipy import special

from regformula.caching import cached
from regformula.core.capabilities import (
    Capability,
    Cautions,
    Conventions,
    DegreesOfFreedom,
    Deviance,
    Lacks,
    OwnCovariance,
    RefittedBy,
    Scores,
)
from regformula.core.covariance import Covariance, PositiveParameters, Quantities
from regformula.core.derived import DERIVED
from regformula.core.estimate import Estimate, Estimator
from regformula.core.predictor import Predictor, ThroughLink
from regformula.core.working import LinearPredictor, Working
from regformula.data.values import Array, quotient
from regformula.design.block import Block, Stack
from regformula.design.design import Design
from regformula.design.schema import Schema
from regformula.errors import Error, choose, count, warn
from regformula.numerics.linear_algebra import orthonormal, quadratic_forms, standardised
from regformula.numerics.links import Link, link_of

C = TypeVar("C", bound=Capability)
T = TypeVar("T")

# The cosine with a direction of unknown variance below which a quantity does not depend on it.
_ORTHOGONAL = 1e-7
# The dtype that pandas would infer for names, which it finds slowly.
_TEXT = pd.Index([""]).dtype


class Wald(NamedTuple):
    """A test of several restrictions.

    Attributes
    ----------
    chi2 : float
        The statistic, on the scale of χ².
    rank, df
        The number of restrictions, and the degrees of freedom if it is used as F.
    needs_f : bool
        Whether too few clusters bear on it for χ², even in a model whose other tests use that.
    factor : float
        What ``chi2`` has been multiplied by, to make Hotelling's T² an F.
    """

    chi2: float
    rank: int
    df: float
    needs_f: bool = False
    factor: float = 1.0

    def p_value(self, use_f: bool) -> float:
        """Return the p-value of F = χ² / rank, or of χ² itself."""
        if not self.rank:
            return np.nan
        if (use_f or self.needs_f) and not np.isinf(self.df):
            return float(special.fdtrc(self.rank, self.df, self.chi2 / self.rank))
        return float(special.chdtrc(self.rank, self.chi2))

    def as_f(self, use_f: bool) -> Wald:
        """Return it for a table of F tests. Where it would use χ², that is F with infinite df."""
        return self if use_f or self.needs_f else self._replace(df=np.inf)


@dataclass(frozen=True, eq=False)
class Fit:
    """What an estimate's statistics and capabilities are handed.

    Attributes
    ----------
    estimate : Estimate
    working : Working
        The estimate in working columns. For one that gives none, those are the design's own.
    design : Design
        The fitted rows, in the working columns of the first linear predictor.
    covariance : Covariance
    estimator, options
        What made the estimate, and the keywords that its ``fit`` was given.
    """

    estimate: Estimate
    working: Working
    design: Design
    covariance: Covariance
    estimator: Estimator
    options: Mapping[str, Any]
    _known: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, estimator: Estimator, design: Design, **options: Any) -> Fit:
        """Run an estimator, and return its estimate under its own covariance."""
        estimate, name = estimator.fit(design, **options), type(estimator).__name__
        if not isinstance(estimate, Estimate):
            raise Error(f"{name}.fit() must return an rf.Estimate, not {type(estimate).__name__}.")
        if estimate.fitted_on is not None:
            design, estimate = estimate.fitted_on, replace(estimate, fitted_on=None)
        working = estimate.working
        if working is None:
            working = _in_raw_columns(estimate, design, name)
        elif estimate.params is not working.params or estimate.cov is not working.cov:
            estimate, working = _as_changed(estimate, working, name)
        if design.basis is not working.main.basis:
            design = design.with_basis(working.main.basis)
        covariance = _own_covariance(estimate, working)
        return cls(estimate, working, design, covariance, estimator, options)

    def refit(self, design: Design) -> Fit:
        """Fit other rows or other columns in the same way, under the estimator's covariance."""
        other = self.find(RefittedBy)
        estimator = other.estimator if other else self.estimator
        return Fit.of(estimator, design.with_layout(design.layout), **self.options)

    def own_covariance(self) -> Covariance:
        """Return the covariance that the estimator gave."""
        if self.covariance.is_own and not self.covariance.options:
            return self.covariance
        return _own_covariance(self.estimate, self.working)

    # What the estimate says of itself

    @property
    def name(self) -> str:
        """The model's name in tables."""
        return self.estimate.name or type(self.estimator).__name__

    @property
    def schema(self) -> Schema:
        """What was learned from the data."""
        return self.design.schema

    @property
    def df_resid(self) -> float:
        """The residual degrees of freedom."""
        return float(self.estimate.df_resid)

    @property
    def scale(self) -> float:
        """The dispersion: 0 in a perfect fit, and NaN with no residual degrees of freedom."""
        return self.working.scale

    @property
    def is_perfect(self) -> bool:
        """Whether there is no residual variation to base errors on."""
        return not self.working.scale > 0

    @cached
    def link(self) -> Link:
        """The link of the first linear predictor."""
        return link_of(self.estimate.link)

    @cached
    def predictors(self) -> dict[str, Predictor]:
        """What the model predicts, by the value of ``which=``."""
        usual = {"mean": ThroughLink(self.link), "linear": ThroughLink()}
        return {**usual, **self.estimate.predictors}

    def predictor(self, which: str = "mean") -> Predictor:
        """Return one of the `predictors`, or raise."""
        choose("value for which=", which, self.predictors)
        return self.predictors[which]

    @property
    def conventions(self) -> Conventions:
        """What statsmodels' names mean in this model."""
        return self.find(Conventions) or Conventions()

    @property
    def warnings(self) -> list[str]:
        """All that needs the user's attention."""
        cautions = self.find(Cautions)
        own = self.once(cautions.of) if cautions else ()
        return [*self.estimate.warnings, *own, *self.covariance.warnings]

    def find(self, kind: type[C]) -> C | None:
        """Return the estimate's capability of some kind, or None."""
        return _find(self.estimate, kind)

    def require(self, kind: type[C], need: str, instead: str = "") -> C:
        """Return a capability, or raise: with the model's own reason, if it gives one.

        ``need`` says what was asked for, as in "HC1 errors", and ``instead`` is the way out.
        """
        if (found := self.find(kind)) is not None:
            return found
        for capability in self.estimate.capabilities:
            if isinstance(capability, Lacks) and capability.kind is kind:
                raise Error(capability.reason)
        raise Error(
            f"This {self.name} fit has no {need}, since its estimate lacks the capability "
            f"{kind.__name__}. {instead}".rstrip()
        )

    @property
    def has_covariance(self) -> bool:
        """Whether the estimate has one. If not, every standard error is NaN."""
        return self.working.has_covariance

    def lack_of(self, need: str) -> str:
        """Return the sentence that says why a fit with no covariance lacks something."""
        return f"This {self.name} fit has no {need}: {self.covariance.description}."

    def require_covariance(self, need: str) -> None:
        """Raise if there is none. ``need`` says what was asked for, as in "tests"."""
        if not self.has_covariance:
            raise Error(self.lack_of(need))

    def statistic(self, name: str) -> Any:
        """Return a statistic that the estimate gives or implies, or None if it has none."""
        value = self.estimate.statistics.get(name, DERIVED.get(name))
        return self.once(value) if callable(value) else value

    def once(self, function: Callable[[Fit], T]) -> T:
        """Return a function of this fit, computed only the first time."""
        if function not in self._known:
            self._known[function] = function(self)
        value: T = self._known[function]
        return value

    def stack(self, block: Block) -> Stack:
        """Return a block of rows in the columns of every linear predictor."""
        return Stack(block, self.working.bases)

    def linear(self, block: Block) -> Array:
        """Return the linear predictors of a block of rows, with a row for each predictor."""
        return self.working.linear(self.stack(block))

    # The reported parameters

    @cached
    def shown(self) -> slice | list[int]:
        """An index for those of the estimate's parameters that are reported."""
        return slice(None) if self.estimate.shown is None else list(self.estimate.shown)

    @cached
    def names(self) -> pd.Index:
        """Their names."""
        return pd.Index(self.plain_names, _TEXT)

    @property
    def plain_names(self) -> Sequence[str]:
        """`names` without the cost of an Index."""
        names = self.estimate.names
        if names is None:
            names = [name for predictor in self.working.predictors for name in predictor.names]
        shown = self.estimate.shown
        return names if shown is None else [names[i] for i in shown]

    @property
    def params(self) -> Array:
        """Their values."""
        return np.asarray(self.working.params[self.shown])

    @property
    def gradients(self) -> Array:
        """Their gradients in the working coefficients, one in each row."""
        self.require_covariance("tests")
        return np.asarray(self.working.gradients[self.shown])

    @cached
    def cov_params(self) -> Array:
        """Their covariance."""
        self.require_covariance("covariance")
        working, covariance = self.working, self.covariance
        cov = working.cov if covariance.is_own else working.covariance_of_params(covariance.matrix)
        if covariance.floor is not None:
            cov = self._with_judged_variances(cov)
        if covariance.unknown is not None or covariance.shares or covariance.bread_degrees:
            lost = self._is_unknown(working.gradients) | np.isnan(self._limited_df_of_params)
            cov = np.where(lost | lost[:, None], np.nan, cov)
        return np.asarray(cov[self.shown][:, self.shown])

    @cached
    def _limited_df_of_params(self) -> Array:
        return self._limited_df(self.working.gradients)

    def _limited_df(self, gradients: Array) -> Array:
        """Return the df of few clusters, lowered to the bread's; NaN if either gives no test."""
        few, bread = self.covariance.few_clusters_df(gradients), self.covariance.bread_degrees
        if bread is None:
            return few
        own = bread.each(self, gradients)
        return np.where(np.isfinite(few) | np.isnan(own), np.minimum(few, own), few)

    def _with_judged_variances(self, cov: Array) -> Array:
        """Return the parameters' covariance, with the variances that `infer` would give."""
        working, covariance = self.working, self.covariance
        variances, failed = covariance.variances(working.gradients)
        if covariance.reserve is not None and np.isfinite(variances[failed]).any():
            # With the reserve's correlations, the matrix is one that a distribution can have.
            cov = working.covariance_of_params(covariance.reserve)
            factors = _root(quotient(variances, cov.diagonal(), 0.0))
            cov = cov * factors * factors[:, None]
        lost = np.isnan(variances)
        return np.where(lost | lost[:, None], np.nan, cov)

    @cached
    def bse(self) -> Array:
        """Their standard errors."""
        if not self.has_covariance:
            return np.full(len(self.params), np.nan)
        return _root(self.cov_params.diagonal())

    @cached
    def coefficients(self) -> Quantities:
        """Their tests and intervals."""
        if not self.has_covariance:
            return Quantities(self.params, self.bse, np.inf, use_t=False)
        few = np.where(np.isfinite(self.params), self._limited_df_of_params[self.shown], np.inf)
        found = self._quantities(self.params, self.bse, self.gradients, few)
        if positive := self.find(PositiveParameters):
            return replace(found, are_positive=self.names.isin(positive.names))
        return found

    def _quantities(self, values: Array, errors: Array, gradients: Array, few: Array) -> Quantities:
        """Return estimates with their tests' distribution. ``few`` has the df of few clusters."""
        covariance = self.covariance
        df = covariance.degrees.each(self, gradients) if covariance.degrees else covariance.df
        if not np.isfinite(few).any():
            return Quantities(values, errors, df, covariance.use_t)
        # The normal distribution is t with infinitely many degrees of freedom.
        usual = df if covariance.use_t else np.inf
        return Quantities(values, errors, np.where(np.isfinite(few), few, usual), use_t=True)

    # The two routines that all other inference goes through

    def infer(self, values: Array, gradients: Array) -> Quantities:
        """Return estimates with errors by the delta method, given a gradient in each row."""
        if not self.has_covariance:
            return Quantities(values, np.full(len(values), np.nan), np.inf, use_t=False)
        covariance = self.covariance
        variances, failed = covariance.variances(gradients)
        few = self._limited_df(gradients)
        if (is_lost := np.isnan(few)).any():
            variances, failed = np.where(is_lost, np.nan, variances), failed | is_lost
        if failed.any():
            lost = np.count_nonzero(np.isnan(variances[failed]))
            counts = [count(n, "estimate") if n else None for n in (lost, failed.sum() - lost)]
            for warning in covariance.explain(*counts):
                warn(warning)
        errors = _root(np.where(self._is_unknown(gradients), np.nan, variances))
        return self._quantities(values, errors, gradients, few)

    def wald(
        self,
        rows: Array,
        targets: Array | float = 0.0,
        given: Array | None = None,
        cov: Array | None = None,
    ) -> Wald:
        """Test the hypothesis ``rows @ coef = targets``.

        With ``given``, the test is of the part that goes beyond ``given @ coef = 0``. ``cov``
        replaces the fit's covariance: the bread, for one, gives a sum of squares.
        """
        self.require_covariance("tests")
        covariance = self.covariance
        # Measured in standard errors, the coefficients weigh the same whatever their units.
        units = np.sqrt(self.working.bread.diagonal())
        units = np.where(units > 0, units, 1)
        known = None if given is None else orthonormal(given * units, np.zeros(len(given)))
        start = 0 if known is None else len(known[0])
        basis, values = orthonormal(rows * units, targets + np.zeros(len(rows)), known)
        basis, rank = basis / units, len(basis) - start
        if not rank or (cov is None and self._is_unknown(basis).any()):
            return Wald(np.nan, rank, covariance.df)
        matrix = covariance.jointly(basis) if cov is None else basis @ cov @ basis.T
        if matrix is None:
            return Wald(np.nan, rank, covariance.df)
        effects = standardised(basis @ self.working.coef - values, matrix)[start:]
        chi2 = float(effects @ effects)
        if cov is not None or not (covariance.degrees or covariance.shares):
            return Wald(chi2, rank, covariance.df)
        # The restrictions that are tested, less their regression on those that are given.
        slopes = np.linalg.solve(matrix[:start, :start], matrix[:start, start:])
        tested = basis[start:] - slopes.T @ basis[:start]
        # Satterthwaite's df depend a little on how restrictions are written, so prefer those.
        return self._small_sample_test(chi2, tested if start or len(rows) > rank else rows)

    def _small_sample_test(self, chi2: float, restrictions: Array) -> Wald:
        """Return the test of independent restrictions, with the df that they have of their own."""
        covariance, rank = self.covariance, len(restrictions)
        few = covariance.few_clusters_joint_df(restrictions)
        bread = covariance.bread_degrees
        fewest = np.minimum(few, bread.joint(self, restrictions)) if bread else few
        if np.isnan(fewest):
            return Wald(np.nan, rank, covariance.df)
        if np.isfinite(few):
            return Wald(chi2, rank, float(fewest), needs_f=True)
        if covariance.degrees is None:
            return Wald(chi2, rank, covariance.df)
        df = covariance.degrees.joint(self, restrictions)
        factor = df / (df + rank - 1) if covariance.is_wishart else 1.0
        return Wald(chi2 * factor, rank, df, factor=factor)

    def explain(self, tests: Sequence[Wald]) -> None:
        """Warn if the covariance was too singular for any of some tests."""
        lost = [test for test in tests if test.rank and np.isnan(test.chi2)]
        if lost and self.covariance.may_lack_variances:
            warn(self.covariance.explain(f"the restrictions in {count(len(lost), 'test')}")[0])

    def _is_unknown(self, gradients: Array) -> Array:
        unknown = self.covariance.unknown
        if unknown is None:
            return np.zeros(len(gradients), dtype=bool)
        lengths = np.sqrt(quadratic_forms(self.working.bread, gradients))
        return np.asarray(np.abs(gradients @ unknown).max(axis=1) > _ORTHOGONAL * lengths)


def _root(variances: Array) -> Array:
    return np.sqrt(np.where(variances < 0, np.nan, variances))


def _find(estimate: Estimate, kind: type[C]) -> C | None:
    for capability in estimate.capabilities:
        if isinstance(capability, kind):
            return capability
    return None


def _checked(estimate: Estimate, width: int, name: str) -> tuple[Array, Array]:
    params = np.array(estimate.params, dtype=float)
    cov = np.empty((0, 0)) if estimate.cov is None else np.array(estimate.cov, dtype=float)
    if params.shape != (width,) or (estimate.cov is not None and cov.shape != (width, width)):
        raise Error(
            f"{name}.fit() returned params of shape {params.shape} and cov of shape "
            f"{cov.shape}, but the design has {width} columns."
        )
    return params, cov


def _in_raw_columns(estimate: Estimate, design: Design, name: str) -> Working:
    """Return the working form of an estimate that has one coefficient for each column."""
    params, cov = _checked(estimate, len(design.names), name)
    scale = estimate.statistics.get("scale")
    if callable(scale) and _find(estimate, Scores):
        raise Error(f'{name}.fit() must give "scale" as a number, since robust errors rest on it.')
    scale = float(scale) if isinstance(scale, Real) and float(scale) > 0 else 1.0
    return Working((LinearPredictor(design.basis),), params, cov / scale, params, scale)


def _as_changed(estimate: Estimate, working: Working, name: str) -> tuple[Estimate, Working]:
    """Follow a wrapper that has replaced another estimate's parameters or covariance.

    The inner estimate's scores and deviance would contradict the change, so they are dropped.
    """
    working = working.following(*_checked(estimate, len(working.params), name))
    kept = [item for item in estimate.capabilities if not isinstance(item, (Scores, Deviance))]
    return replace(estimate, capabilities=kept), working


def _own_covariance(estimate: Estimate, working: Working) -> Covariance:
    own = _find(estimate, OwnCovariance)
    if own is None and not working.has_covariance:
        own = OwnCovariance("none", "its estimator gives no covariance")
    if own is None:
        is_classical = _find(estimate, Scores) or _find(estimate, Deviance)
        words = "classical (nonrobust)" if is_classical else "the estimator's own"
        own = OwnCovariance("nonrobust", words)
    return Covariance(
        working.scale * working.bread,
        estimate.df_resid if own.df is None else own.df,
        estimate.use_t,
        own.name,
        own.description,
        is_own=True,
        degrees=_find(estimate, DegreesOfFreedom),
    )
