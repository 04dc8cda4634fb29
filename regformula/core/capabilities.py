"""What an estimate can do beyond its parameters and covariance.

Each capability is small and optional, and holds no rows: its methods are handed the `Fit`, which
has them. Inference asks for a capability, never for a kind of model. The list is open, and the
tables, plots and the check against statsmodels define their own.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from regformula.core.fit import Capability, Cautions, DegreesOfFreedom, Estimator, Fit, Lacks
from regformula.core.settings import Comparable, Conventions, OwnCovariance, Setting
from regformula.data.values import Array
from regformula.design.basis import Basis
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.errors import Error
from regformula.numerics.newton import Objective

__all__ = [
    "Capability",
    "Cautions",
    "Comparable",
    "Comparisons",
    "Conventions",
    "DegreesOfFreedom",
    "Deviance",
    "Exemptions",
    "Focus",
    "GroupEffects",
    "Lacks",
    "Leverage",
    "NewObservations",
    "OwnCovariance",
    "Penalised",
    "PredictionLoss",
    "Profile",
    "RefittedBy",
    "Residuals",
    "Scores",
    "TermHypotheses",
    "dependent_groups",
    "group_effects",
]


class Scores(Capability, ABC):
    """Each row's term in the estimating equations. Gives robust and clustered errors.

    Row i's score is its columns times a weight, s_i x_i, and with several linear predictors the
    s_ki x_ki joined. The covariance is then B (Σ score score') B', where B is the `bread`
    (Zeileis 2006, "Object-oriented computation of sandwich estimators").

    Attributes
    ----------
    are_whitened : bool
        Whether its `columns` are uncorrelated rows of information 1, so that CR2 and CR3 need no
        `Leverage`.
    """

    are_whitened: bool = False
    defines_estimate = True
    needs_scale = True

    @abstractmethod
    def weights(self, fit: Fit, block: Block) -> Array:
        """Return the s_i at unit dispersion: for least squares, weight times residual.

        There is a row of them for each linear predictor. A row of data counts with its weight,
        which includes its frequency.
        """

    def bread(self, fit: Fit) -> Array:
        """Return what turns a sum of scores into a change of the coefficients."""
        return fit.working.bread

    def columns(self, fit: Fit) -> tuple[Design, Sequence[Basis]]:
        """Return the rows, and the columns that each row of `weights` multiplies."""
        return fit.design, fit.working.bases

    def groups(self, fit: Fit) -> list[str]:
        """Return the names of the groups within which scores are correlated by the model itself."""
        return []


class Leverage(Capability, ABC):
    """Each row's information about its linear predictor. With `Scores`, gives HC2 and influence.

    The leverage of row i is w_i x_i' B x_i, where B is the inverse of Σ w_i x_i x_i'. If the
    `Scores` have other columns z_i, as with instruments, it is w_i x_i' B z_i.

    Attributes
    ----------
    is_exact : bool
        Whether it gives the fit without a row exactly, as in least squares, and not only the
        first step towards it.
    """

    is_exact: bool = False

    @abstractmethod
    def information(self, fit: Fit, block: Block) -> Array | None:
        """Return the w_i, or None if all are 1. For least squares they are the weights."""


class Deviance(Capability):
    """A criterion whose differences, over the scale, are χ². Gives likelihood-ratio tests.

    As it stands, it reads the statistic ``deviance``, or else -2 ``llf``.

    Attributes
    ----------
    is_quadratic : bool
        Whether it is a sum of squares, so that a Wald test gives its rise without a refit.
    """

    is_quadratic: bool = False
    defines_estimate = True

    def of(self, fit: Fit) -> float:
        """Return the deviance of a fit."""
        deviance = fit.statistic("deviance")
        return float(-2 * fit.statistic("llf") if deviance is None else deviance)

    def on_columns(self, fit: Fit, design: Design) -> tuple[float, float]:
        """Return the deviance and the residual degrees of freedom with fewer columns."""
        smaller = fit.refit(design)
        return self.of(smaller), smaller.df_resid

    def gain(self, smaller: Fit, larger: Fit) -> float:
        """Return by how much one fit improves on another that is nested in it."""
        return max(self.of(smaller) - self.of(larger), 0.0)


class Profile(Capability, ABC):
    """The criterion that the fit minimised. Gives profile intervals."""

    @abstractmethod
    def objective(self, fit: Fit) -> Objective:
        """Return the deviance and its derivatives, as a function of the working coefficients."""

    def moved(self, fit: Fit, position: int, change: float) -> float:
        """Return a reported parameter after a change that is linear in the working coefficients.

        That is their sum, unless the parameter is a curved function of them, as exp(θ) is.
        """
        return float(fit.params[position] + change)


@dataclass(frozen=True)
class Residuals(Capability):
    """Residuals by kind, each a function of the fit with one value for each row.

    A kind ``"name"`` becomes ``result.resid_name``. ``"response"`` replaces the response less the
    predicted mean. ``"whitened"`` is that over its standard deviation at unit dispersion, which
    influence and diagnostics use; ``"deviance"`` they use too, if it is there.
    """

    kinds: Mapping[str, Callable[[Fit], Array]]


class PredictionLoss(Capability, ABC):
    """How to score predictions, where neither their squared error nor their log loss will do.

    Attributes
    ----------
    name : str
        The column of ``cross_validate``. For "rmse" that has the root of the mean loss.
    which : str
        The prediction to score.
    """

    name: str
    which: str = "mean"

    @abstractmethod
    def of(self, y: Array, predictions: Array) -> Array:
        """Return each row's loss. ``predictions`` has a column for each outcome."""


class NewObservations(Capability):
    """Symmetric errors around the mean. Gives the interval of a new observation."""

    def variance(self, fit: Fit, weights: Array | float) -> Array | float:
        """Return the variance of observations that have these weights."""
        return fit.scale / weights

    def inputs(self, fit: Fit) -> list[str]:
        """Return the groups and row columns that `relative_variance` reads."""
        return []

    def relative_variance(self, fit: Fit, block: Block, means: Array) -> Array:
        """Return what multiplies that variance in some rows, which have these predictions."""
        return np.ones(block.size)


@dataclass(frozen=True, eq=False)
class Penalised(Capability):
    """The information G and the penalty S, in working columns and at unit dispersion.

    The bread is (G + S)⁻¹. A sandwich adds φS to its meat, so that robust intervals also allow for
    the bias of smoothing (Marra and Wood 2012, "Coverage properties of confidence intervals for
    generalized additive model components").
    """

    information: Array
    penalty: Array


class Comparisons(Capability, ABC):
    """Takes over ``rf.anova`` if any of its fits has this, and adds notes to ``rf.compare``."""

    @abstractmethod
    def table(self, fits: Sequence[Fit]) -> pd.DataFrame:
        """Test each fit against the one before it, or raise if they are not nested."""

    def for_other_terms(self, fit: Fit) -> Fit:
        """Return a fit whose likelihood compares with those of models that have other terms."""
        return fit

    def notes(self, fits: Sequence[Fit]) -> list[str]:
        """Return what a reader must know before setting these fits' measures side by side."""
        return []


class TermHypotheses(Capability, ABC):
    """What it means to test a term while others are left out of the model, in ``anova``.

    Without it, the others are left out under the metric of the fit's covariance.
    """

    @abstractmethod
    def restrictions(self, fit: Fit, term: Array, left_out: Array) -> Array:
        """Return what is 0 under the hypothesis, given the gradients of the terms' coefficients."""


class GroupEffects(Capability, ABC):
    """Random effects, which the first linear predictor leaves out.

    That predictor, and so each prediction, slope, mean and plot, is for the population: for a group
    whose effects are 0. This capability adds the effects of the groups that rows belong to.
    """

    @property
    @abstractmethod
    def inputs(self) -> list[str]:
        """The parts and groups that `linear` reads."""

    @abstractmethod
    def linear(self, fit: Fit, block: Block) -> Array:
        """Return what the effects add to each row's predictor. A new group, coded -1, adds 0."""

    @abstractmethod
    def only(self, names: Sequence[str]) -> GroupEffects:
        """Return the effects of some of the groups or terms alone, or raise for an unknown name."""

    @abstractmethod
    def variance(self, fit: Fit, block: Block) -> Array:
        """Return the variance of what the effects of new groups add. It reads only the parts."""

    def prediction_errors(self, fit: Fit, new: Design, noise: Array) -> tuple[Array, Array]:
        """Return the variances of predictions that include these effects, and their df.

        Each has a line for the rows' means, and one for observations with this ``noise`` variance.
        """
        raise Error(
            f"This {fit.name} fit has intervals only for the population. See predict(groups=True) "
            "and group_effects()."
        )

    @abstractmethod
    def effects(self, fit: Fit) -> pd.DataFrame:
        """Return the columns estimate and std_error, indexed by group, term and level."""

    @abstractmethod
    def variances(self, fit: Fit) -> pd.DataFrame:
        """Return the columns variance, std_dev and correlation, indexed by group and term."""

    @abstractmethod
    def intervals(self, fit: Fit, alpha: float) -> Array:
        """Return the two ends for each row of `variances`: of its std_dev or its correlation."""

    @abstractmethod
    def simulate(self, fit: Fit, random: np.random.Generator) -> Array:
        """Return a new response for the fitted rows, from new effects and new errors."""


def dependent_groups(fit: Fit) -> list[str]:
    """Return the names of the groups whose rows depend on each other under the model."""
    effects, scores = fit.find(GroupEffects), fit.find(Scores)
    names = [*(effects.inputs if effects else ()), *(scores.groups(fit) if scores else ())]
    return [name for name in names if name in fit.schema.inputs.groups]


def group_effects(fit: Fit) -> GroupEffects:
    """Return a fit's random effects, or raise."""
    instead = "Use rf.mixedlm or rf.mixedglm, with a term such as (1 | g)."
    return fit.require(GroupEffects, "random effects", instead)


# Three plain fields of `Estimate`, in the form that may be listed among the capabilities


@dataclass(frozen=True)
class Exemptions(Setting):
    """The checks of ``check_estimator`` that do not apply to this model, each with its reason."""

    reasons: Mapping[str, str]

    field = "exemptions"
    value = property(lambda self: self.reasons)


@dataclass(frozen=True)
class Focus(Setting):
    """The terms or columns of interest."""

    labels: tuple[str, ...]

    field = "focus"
    value = property(lambda self: self.labels)


@dataclass(frozen=True)
class RefittedBy(Setting):
    """The estimator for other rows or codings of the fitted design."""

    estimator: Estimator

    field = "refitted_by"
    value = property(lambda self: self.estimator)
