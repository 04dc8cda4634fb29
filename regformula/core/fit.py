"""An estimator's `Estimate`, a `Covariance`, and the `Fit` that joins both to the rows.

All inference starts from a fit. An estimate holds no rows, so what it cannot compute at once it
gives as a function of the fit, or as a `Capability` whose methods are handed the fit. These classes
therefore refer to each other. The capabilities that a fit itself never asks for are in
`regformula.core.capabilities`.

A test takes its degrees of freedom from the first of these that gives any:

1. ``covariance.shares``, if few clusters bear on what is tested.
2. ``covariance.degrees``, which gives each test its own, as Satterthwaite's method does.
3. ``covariance.df``.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from numbers import Real
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from regformula.caching import cached
from regformula.core.covariance import (
    CovarianceMatrix,
    WaldStatistic,
    root_of_variances,
    with_nan_for,
)
from regformula.core.derived import DERIVED
from regformula.core.effective_clusters import ClusterShares
from regformula.core.predictor import Predictor, ThroughLink
from regformula.core.quantities import Quantities, Wald
from regformula.core.settings import Comparable, Conventions, OwnCovariance, Setting
from regformula.core.working import LinearPredictor, Working, aliasing_warnings
from regformula.data.values import Array
from regformula.design.block import Block, Stack
from regformula.design.design import Design
from regformula.design.schema import Schema
from regformula.errors import Error, choose, count, warn
from regformula.numerics.links import Link, link_of

C = TypeVar("C", bound="Capability")
T = TypeVar("T")

# The dtype that pandas would infer for names, which it finds slowly.
_TEXT = pd.Index([""]).dtype
# How far rounding may leave a sum of frequencies, less the residual df, from the rank.
_DF_ROUNDING = 1e-6
_USUAL_CONVENTIONS = Conventions()
# What an estimator that treats its rows as ours do names in its ``supports``.
ROW_OPTIONS = frozenset(["weights", "freq_weights", "offset"])


@dataclass(frozen=True, eq=False)
class Estimate:
    """What an estimator returns. The first three arguments are enough.

    Parameters
    ----------
    params : array_like
        One coefficient for each column of the design; NaN where there is none.
    cov : array_like or None
        Their covariance matrix. With None, tables have the estimates alone, and tests are refused.
        ``own_covariance`` can say why.
    df_resid : float
        The residual degrees of freedom.
    link : str, default "identity"
        The link between the mean and the linear predictor, such as "log" or "logit".
    use_t : bool, default True
        Whether tests and intervals use the t distribution rather than the normal.
    name : str, optional
        The model's name in tables. By default, the estimator's class name.
    statistics : mapping, optional
        Attributes of the result, such as ``llf`` or ``scale``, which the summary prints. Each is
        a value, or a function of the `Fit` that is called when it is first wanted.
    notes : sequence of str, optional
        Sentences to print under the summary.
    warnings : sequence of str, optional
        Notes that are also raised as a `RegressionWarning`.
    tables : mapping, optional
        Further tables for the summary, by heading: DataFrames, or functions of the `Fit`.
    capabilities : sequence of Capability, optional
        What else the estimate can do, such as `Scores` or `Deviance`.
    predictors : mapping, optional
        What it predicts, by the value of ``which=``. "mean" is by default the inverse link of the
        first linear predictor, and "linear" is that predictor.
    names : sequence of str, optional
        The names of the parameters, if not those of the columns.
    shown : sequence of int, optional
        The positions of the parameters to report, if not all.
    working : Working, optional
        The linear predictors behind the parameters. `Estimate.of` sets it.
    fitted_on : Design, optional
        The design, if the estimator left out rows or changed the formula. The fit takes it over,
        so the estimate that it keeps holds no rows.
    effective_df : array_like, optional
        For a penalised fit, how much of a degree of freedom each parameter takes: the diagonal of
        (X'WX + S)⁻¹X'WX for a penalty matrix S, or in a lasso 1 for each that is not zero. AIC,
        BIC and ``df_model`` count their sum. Without it, they count the rows less ``df_resid`` if
        that is fewer than the columns.
    conventions : Conventions, optional
        How its output is named and shaped, and its defaults for covariances.
    own_covariance : OwnCovariance, optional
        What to call ``cov``, if not "nonrobust", and its tests' degrees of freedom.
    comparable : Comparable, optional
        What two fits must share for one to be nested in the other, such as family and link.
        By default, they must come from equal estimators with equal options.
    positive, correlations : sequence of str, optional
        The names of the parameters that must be above zero, such as a dispersion, and of those
        that lie between -1 and 1. Their intervals stay in that range.
    focus : sequence of str, optional
        The terms or columns of interest, if the others are controls that tables leave out.
    refitted_by : Estimator, optional
        The estimator for other rows or codings of the fitted design, if not this one. One that
        builds its own terms, as a polynomial does, must not build them a second time.
    exemptions : mapping, optional
        The checks of ``check_estimator`` that do not apply to this model, each with its reason.
    """

    params: ArrayLike
    cov: ArrayLike | None
    df_resid: float
    link: Any = "identity"
    use_t: bool = True
    name: str | None = None
    statistics: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    tables: Mapping[str, pd.DataFrame | Callable[[Fit], pd.DataFrame]] = field(default_factory=dict)
    capabilities: Sequence[Capability] = ()
    predictors: Mapping[str, Predictor] = field(default_factory=dict)
    names: Sequence[str] | None = None
    shown: Sequence[int] | None = None
    working: Working | None = field(default=None, repr=False)
    fitted_on: Design | None = field(default=None, repr=False)
    effective_df: ArrayLike | None = None
    conventions: Conventions = _USUAL_CONVENTIONS
    own_covariance: OwnCovariance | None = None
    comparable: Comparable | None = None
    positive: Sequence[str] = ()
    correlations: Sequence[str] = ()
    focus: Sequence[str] = ()
    refitted_by: Estimator | None = None
    exemptions: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if settings := [item for item in self.capabilities if isinstance(item, Setting)]:
            # Of two of a kind the first counts, as it does among capabilities.
            vars(self).update({item.field: item.value for item in reversed(settings)})
            vars(self)["capabilities"] = [
                c for c in self.capabilities if not isinstance(c, Setting)
            ]
        if self.effective_df is not None:
            self._check_effective_df(np.asarray(self.effective_df))

    def _check_effective_df(self, effective_df: Array) -> None:
        if effective_df.shape != np.shape(self.params):
            raise Error(
                f"effective_df needs a number for each of the {np.size(self.params)} parameters. "
                "If only their sum is known, leave it out, and take that from the rows in df_resid."
            )
        if not np.isfinite(effective_df).all():
            raise Error("effective_df must be finite. A parameter with no estimate takes 0.")

    @classmethod
    def of(
        cls, working: Working, df_resid: float, warnings: Sequence[str] = (), **fields: Any
    ) -> Estimate:
        """Return the estimate of a model in working columns, or with several linear predictors.

        It warns of aliased columns. It notes any absorbed factors, and hides the intercept that
        they replace. ``fields`` are the other arguments of `Estimate`.
        """
        if absorbed := working.main.absorbed:
            fields["notes"] = [*absorbed.notes, *fields.get("notes", ())]
            fields.setdefault("shown", range(absorbed.constant, len(working.params)))
        warnings = (*warnings, *aliasing_warnings(working.predictors))
        return cls(
            working.params, working.cov, df_resid, warnings=warnings, working=working, **fields
        )


class Estimator(Protocol):
    """Anything that turns a design into an estimate.

    An optional attribute ``supports`` names what else it handles: any of "weights",
    "freq_weights", "offset", "absorbed" and "penalties", and covariance types of its own, such as
    "HC3", which then reach ``fit`` as ``cov_type=``. What it does not name is refused.
    """

    def fit(self, design: Design) -> Estimate:
        """Estimate the parameters."""


class Capability:
    """The base of all that may stand in an estimate's ``capabilities``.

    Attributes
    ----------
    defines_estimate : bool
        Whether it is the equations that the estimate solves, or the criterion that it minimises.
    needs_scale : bool
        Whether it is at unit dispersion, and so needs the covariance apart from the scale.
    describes_model : bool
        Whether it holds nothing that was estimated, and so also suits a fit that pools several.
    """

    defines_estimate: ClassVar[bool] = False
    needs_scale: ClassVar[bool] = False
    describes_model: ClassVar[bool] = False

    def without_rows(self, fit: Fit) -> Capability | None:
        """Return what a saved fit keeps of this, if it is a record. It must reveal no row."""
        return self


@dataclass(frozen=True)
class Lacks(Capability):
    """Why a model lacks a capability, and what to use instead. It becomes the error's text."""

    kind: type[Capability]
    reason: str

    describes_model = True


class DegreesOfFreedom(Capability, ABC):
    """Degrees of freedom that differ from one test to the next, as Satterthwaite's do.

    Attributes
    ----------
    name : str
        Whose they are, for the summary's note.
    """

    name: str = "Satterthwaite's"

    @abstractmethod
    def each(self, fit: Fit, gradients: Array) -> Array:
        """Return those of t, for the quantities with these gradients in the working columns."""

    @abstractmethod
    def joint(self, fit: Fit, gradients: Array) -> float:
        """Return those of the denominator of F, for independent restrictions."""

    def wald(
        self, fit: Fit, rows: Array, targets: Array | float, given: Array | None
    ) -> WaldStatistic:
        """Return the statistic that `joint` goes with. It is usually Wald's own."""
        return fit.covariance.wald(fit.working, rows, targets, given)

    def without_rows(self, fit: Fit) -> DegreesOfFreedom | None:
        """Return what gives the same in a saved fit, or None if only the rows can."""
        return self


@dataclass(frozen=True)
class Cautions(Capability):
    """Warnings that depend on the covariance: a function of the fit that returns them."""

    of: Callable[[Fit], Sequence[str]]


class BreadDegrees(DegreesOfFreedom, ABC):
    """The degrees of freedom of a bread that is itself a noisy estimate, as a quantile's is.

    They hold for every sandwich around that bread. Where they are NaN, so is the standard error.

    Attributes
    ----------
    reason : str
        Why they may be NaN, and the way out.
    """

    reason: str


@dataclass(frozen=True, eq=False)
class Covariance(CovarianceMatrix):
    """A covariance matrix, with its name and the distribution of its tests.

    Attributes
    ----------
    df : float
        The degrees of freedom of t and F tests, unless ``degrees`` gives each test its own.
    name, description : str
        Its ``cov_type``, and the words that follow "Standard errors are".
    is_own : bool
        Whether it is the one that the estimator returned.
    options : mapping
        The arguments that ask for it again.
    is_wishart : bool
        Whether ``degrees`` takes it for a Wishart matrix, which makes joint tests Hotelling's T².
    reason : str
        Why a variance may be zero.
    clusters : mapping
        For each way of clustering, by its label, the number of clusters.
    shares : tuple of ClusterShares
        For each way of clustering, what tells whether few clusters bear on a quantity.
    draws : ndarray, optional
        After the bootstrap, the parameters of each resample, one in each row. They are not saved.
    """

    df: float
    use_t: bool
    name: str
    description: str
    is_own: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)
    degrees: DegreesOfFreedom | None = None
    warnings: tuple[str, ...] = ()
    is_wishart: bool = False
    reason: str = "the residuals that would estimate it are zero, as in a level with one row"
    clusters: Mapping[str, int] = field(default_factory=dict)
    shares: tuple[ClusterShares, ...] = ()
    draws: Array | None = None

    @property
    def t_df(self) -> float:
        """``df``, or infinity for the normal distribution."""
        return self.df if self.use_t else np.inf

    @property
    def bread_degrees(self) -> BreadDegrees | None:
        """``degrees``, if they are those of the bread."""
        return self.degrees if isinstance(self.degrees, BreadDegrees) else None

    @property
    def may_lack_variances(self) -> bool:
        """Whether some quantities may have no variance, for the reason that `explain` gives."""
        return self.floor is not None or bool(self.shares or self.bread_degrees)

    @property
    def is_robust(self) -> bool:
        """Whether it does without the model's own variances, as likelihood ratios cannot."""
        return not self.is_own or self.name.lower().startswith(("hc", "cluster", "hac"))

    def plus(self, added: Array) -> Covariance:
        """Return it with a further variance, which its reserve has too."""
        reserve = None if self.reserve is None else self.reserve + added
        return replace(self, matrix=self.matrix + added, reserve=reserve)

    def few_clusters_df(self, gradients: Array) -> Array:
        """Return each quantity's own df: inf if the usual test holds, and NaN if none does."""
        each = [way.each(gradients) for way in self.shares]
        return np.asarray(np.min(each, axis=0)) if each else np.full(len(gradients), np.inf)

    def explain(self, lost: str | None, replaced: str | None = None) -> list[str]:
        """Return the warnings for quantities that have no variance, or that of the reserve."""
        warnings, reasons = [], [self.reason]
        if degrees := self.bread_degrees:
            has_own_reason = self.floor is not None or self.shares
            reasons = [degrees.reason, self.reason] if has_own_reason else [degrees.reason]
        if lost:
            warnings.append(
                f"The variance of {lost} cannot be estimated, so errors and tests are NaN: "
                f"{'. Or '.join(filter(None, reasons))}."
            )
        if replaced:
            warnings.append(
                f"The two-way variance of {replaced} is not positive, so the sum of the one-way "
                "variances is used, which is conservative."
            )
        return warnings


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
        estimator = self.estimate.refitted_by or self.estimator
        return Fit.of(estimator, design.in_raw_columns(), **self.options)

    @property
    def estimation_options(self) -> dict[str, Any]:
        """The ``options`` that bear on the coefficients, and not only on their covariance."""
        return {k: v for k, v in self.options.items() if k not in ("cov_type", "cov_kwds")}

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
    def df_taken(self) -> list[float]:
        """The degrees of freedom of each linear predictor: its rank, unless it is penalised."""
        predictors, effective = self.working.predictors, self.estimate.effective_df
        ranks: list[float] = [predictor.rank for predictor in predictors]
        if effective is not None:
            ends = np.cumsum([len(predictor.names) for predictor in predictors])
            totals = [float(own.sum()) for own in np.split(np.asarray(effective), ends[:-1])]
            if absorbed := self.working.main.absorbed:
                totals[0] += absorbed.rank
            return totals
        if len(ranks) > 1 or "k_params" in self.estimate.statistics:
            # The residual df may then leave out parameters for other reasons than a penalty.
            return ranks
        implied = self.design.nobs - self.df_resid
        return [implied] if 0 < implied < ranks[0] - _DF_ROUNDING else ranks

    @property
    def scale(self) -> float:
        """The dispersion: 0 in a perfect fit, and NaN with no residual degrees of freedom."""
        return self.working.scale

    @property
    def is_perfect(self) -> bool:
        """Whether there is no residual variation to base standard errors on."""
        return not self.working.scale > 0

    @property
    def absorbs(self) -> bool:
        """Whether some factors are absorbed, and so have effects but no columns."""
        return self.working.main.absorbs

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
        """How the model's output is named and shaped."""
        return self.estimate.conventions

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
        return _index_of(tuple(self.plain_names))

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
        cov = covariance.judged(working, cov)
        if covariance.shares or covariance.bread_degrees:
            cov = with_nan_for(np.isnan(self._small_sample_df_of_params), cov)
        return np.asarray(cov[self.shown][:, self.shown])

    @cached
    def bse(self) -> Array:
        """Their standard errors."""
        if not self.has_covariance:
            return np.full(len(self.params), np.nan)
        return root_of_variances(self.cov_params.diagonal())

    @cached
    def coefficients(self) -> Quantities:
        """Their tests and intervals."""
        if not self.has_covariance:
            return Quantities(self.params, self.bse, np.inf, use_t=False)
        covariance = self.covariance
        if covariance.shares or covariance.bread_degrees or covariance.degrees:
            own_df = self._small_sample_df_of_params[self.shown]
            own_df = np.where(np.isfinite(self.params), own_df, np.inf)
            found = self._quantities(self.params, self.bse, self.gradients, own_df)
        else:
            # All have the same degrees of freedom, so their gradients are not needed.
            found = Quantities(self.params, self.bse, covariance.df, covariance.use_t)
        if positive := self.estimate.positive:
            found = replace(found, are_positive=self.names.isin(positive))
        if correlations := self.estimate.correlations:
            found = replace(found, are_correlations=self.names.isin(correlations))
        if "curvatures" in self.estimate.statistics:
            found = replace(found, curvatures=self.statistic("curvatures"))
        return found

    # The two routines that all other inference goes through

    def infer(self, values: Array, gradients: Array) -> Quantities:
        """Return estimates with standard errors by the delta method, given their gradients."""
        if not self.has_covariance:
            return Quantities(values, np.full(len(values), np.nan), np.inf, use_t=False)
        variances, failed = self.covariance.variances(gradients)
        own_df = self._small_sample_df(gradients)
        if (has_no_test := np.isnan(own_df)).any():
            variances, failed = np.where(has_no_test, np.nan, variances), failed | has_no_test
        if failed.any():
            lost = np.count_nonzero(np.isnan(variances[failed]))
            replaced = np.count_nonzero(failed) - lost
            counts = [count(int(n), "estimate") if n else None for n in (lost, replaced)]
            for warning in self.covariance.explain(*counts):
                warn(warning)
        errors = self.covariance.standard_errors(self.working, gradients, variances)
        return self._quantities(values, errors, gradients, own_df)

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
        if cov is None and covariance.degrees:
            statistic = covariance.degrees.wald(self, rows, targets, given)
        else:
            matrix = covariance if cov is None else CovarianceMatrix(cov)
            statistic = matrix.wald(self.working, rows, targets, given)
        has_own_df = cov is None and (covariance.degrees or covariance.shares)
        if statistic.cov is None or not has_own_df:
            return Wald(statistic.chi2, statistic.rank, covariance.df)
        # Satterthwaite's df depend a little on how restrictions are written, so prefer those.
        is_as_written = len(rows) == statistic.rank == len(statistic.basis)
        return self._small_sample_test(
            statistic.chi2, rows if is_as_written else statistic.tested()
        )

    def explain(self, tests: Sequence[Wald]) -> None:
        """Warn if the covariance was too singular for any of some tests."""
        lost = [test for test in tests if test.rank and np.isnan(test.chi2)]
        if lost and self.covariance.may_lack_variances:
            warn(self.covariance.explain(f"the restrictions in {count(len(lost), 'test')}")[0])

    # Their degrees of freedom

    def _small_sample_df(self, gradients: Array) -> Array:
        """Return each quantity's df if few clusters bear on it; else inf, or NaN for no test.

        A bread with degrees of freedom of its own lowers those that are finite.
        """
        df, bread = self.covariance.few_clusters_df(gradients), self.covariance.bread_degrees
        if bread is None:
            return df
        bread_df = bread.each(self, gradients)
        return np.where(np.isfinite(df) | np.isnan(bread_df), np.minimum(df, bread_df), df)

    @cached
    def _small_sample_df_of_params(self) -> Array:
        return self._small_sample_df(self.working.gradients)

    def _quantities(
        self, values: Array, errors: Array, gradients: Array, own_df: Array
    ) -> Quantities:
        """Return estimates with their tests' distribution, given their `_small_sample_df`."""
        covariance = self.covariance
        df = covariance.degrees.each(self, gradients) if covariance.degrees else covariance.df
        has_own_df = np.isfinite(own_df)
        if not has_own_df.any():
            return Quantities(values, errors, df, covariance.use_t)
        # The normal distribution is t with infinitely many degrees of freedom.
        usual_df = df if covariance.use_t else np.inf
        return Quantities(values, errors, np.where(has_own_df, own_df, usual_df), use_t=True)

    def _small_sample_test(self, chi2: float, restrictions: Array) -> Wald:
        """Return the test of independent restrictions, with the df that they have of their own."""
        covariance, rank, bread = self.covariance, len(restrictions), self.covariance.bread_degrees
        cluster_df = np.min([way.joint(restrictions) for way in covariance.shares], initial=np.inf)
        df = np.minimum(cluster_df, bread.joint(self, restrictions) if bread else np.inf)
        if np.isnan(df):
            return Wald(np.nan, rank, covariance.df)
        if np.isfinite(cluster_df):
            return Wald(chi2, rank, float(df), needs_f=True)
        if covariance.degrees is None:
            return Wald(chi2, rank, covariance.df)
        df = covariance.degrees.joint(self, restrictions)
        factor = df / (df + rank - 1) if covariance.is_wishart else 1.0
        return Wald(chi2 * factor, rank, df, factor=factor)


def _index_of(names: tuple[str, ...]) -> pd.Index:
    """Return names as an Index. From pandas 3 on that is slow to make, but cannot be edited."""
    return pd.Index(names, object) if np.dtype(object) == _TEXT else _kept_index(names).view()


@lru_cache(maxsize=128)
def _kept_index(names: tuple[str, ...]) -> pd.Index:
    index = pd.Index(names, _TEXT)
    # A lookup fills the hash table that the views share, which two threads must not do at once.
    _ = "" in index
    return index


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
    if callable(scale) and any(item.needs_scale for item in estimate.capabilities):
        raise Error(f'{name}.fit() must give "scale" as a number, since robust errors rest on it.')
    scale = float(scale) if isinstance(scale, Real) and float(scale) > 0 else 1.0
    return Working((LinearPredictor(design.basis),), params, cov / scale, params, scale)


def _as_changed(estimate: Estimate, working: Working, name: str) -> tuple[Estimate, Working]:
    """Follow a wrapper that has replaced another estimate's parameters or covariance.

    The inner estimate's scores and deviance would contradict the change, so they are dropped.
    """
    working = working.following(*_checked(estimate, len(working.params), name))
    kept = [item for item in estimate.capabilities if not item.defines_estimate]
    return replace(estimate, capabilities=kept), working


def _own_covariance(estimate: Estimate, working: Working) -> Covariance:
    own = estimate.own_covariance
    if own is None and not working.has_covariance:
        own = OwnCovariance("none", "its estimator gives no covariance")
    if own is None:
        is_classical = any(item.defines_estimate for item in estimate.capabilities)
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
