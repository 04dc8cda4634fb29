"""The records among an estimate's settings: what it says of itself, with nothing to compute."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar

# The headings of predictions in statsmodels' discrete models, such as Logit.
DISCRETE_PREDICTION_COLUMNS = ("predicted", "se", "ci_lower", "ci_upper")


class Setting:
    """The value of a field of `Estimate`. It may also be listed among the ``capabilities``."""

    field: ClassVar[str]

    @property
    def value(self) -> object:
        """What that field is set to."""
        return self


@dataclass(frozen=True)
class Conventions(Setting):
    """How a model's output is named and shaped, and its defaults for covariances.

    Attributes
    ----------
    fittedvalues : str
        Which of the estimate's predictors ``fittedvalues`` is.
    prediction_columns : tuple of str
        The headings of a prediction, its standard error and the two ends of its interval.
    event : str, optional
        The outcome whose probability the mean is, such as "y = 1".
    cov_type : str, optional
        The covariance that ``fit`` gives when none is asked for, if not the estimate's own.
    corrects_clusters : bool
        The default of ``use_correction`` for clustered standard errors.
    mean : str, optional
        In words, what the prediction "mean" is, if it is not the mean of the response.
    likelihood_of : str, optional
        In words, what the likelihood is of. Criteria such as AIC compare only where that agrees.
    left_sides : tuple of str
        What each linear predictor equals in ``equation()``, such as ``log(mu)``.
    has_intercept_on_left : bool
        Whether the intercept is part of the left side, as an ordinal model's cuts are.
    outcomes : tuple of str
        If the parameters are the design's coefficients once for each outcome: those outcomes.
        The parameters are then a table, as in statsmodels' MNLogit.
    is_relative : bool
        Whether the mean is known only up to a factor, so that slopes are of its logarithm.
    """

    fittedvalues: str = "mean"
    prediction_columns: tuple[str, ...] = ("mean", "mean_se", "mean_ci_lower", "mean_ci_upper")
    event: str | None = None
    cov_type: str | None = None
    corrects_clusters: bool = True
    mean: str | None = None
    likelihood_of: str | None = None
    left_sides: tuple[str, ...] = ()
    has_intercept_on_left: bool = False
    outcomes: tuple[str, ...] = ()
    is_relative: bool = False

    field = "conventions"


@dataclass(frozen=True)
class Comparable(Setting):
    """What two fits must share for one to be nested in the other, such as family and link.

    Without it, they must come from equal estimators with equal options.

    Attributes
    ----------
    key : hashable
    special_cases : tuple
        The keys of the distributions that a further parameter of this one can give, as α = 0 makes
        a negative binomial a Poisson.
    """

    key: Hashable
    special_cases: tuple[Hashable, ...] = ()

    field = "comparable"


@dataclass(frozen=True)
class OwnCovariance(Setting):
    """What to call the estimate's own covariance, and its tests' degrees of freedom.

    If the estimate has no covariance, the description is the reason.
    """

    name: str
    description: str
    df: float | None = None

    field = "own_covariance"
