"""What a Result's coefficients mean: slopes, adjusted means and the effects of groups."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd
from numpy.typing import ArrayLike

from regformula.compat.columns import check_positions
from regformula.core.fit import Fit
from regformula.errors import Error
from regformula.inference import random_effects
from regformula.inference.effects import means, slopes, staggered
from regformula.report.effect_table import EffectTable
from regformula.report.margins import Margins


class EffectMethods:
    """The methods of a `Result` that give effects on the scale of the data."""

    _fit: Fit

    def slopes(
        self,
        variable: str | Sequence[str] | Mapping[str, Any] | None = None,
        at: Mapping[str, Any] | None = None,
        by: str | Sequence[str] | None = None,
        alpha: float = 0.05,
        *,
        comparison: str = "difference",
        weights: str | ArrayLike | None = None,
        which: str | None = None,
        interval: str = "auto",
        pairwise: bool = False,
        adjust: str | None = None,
    ) -> EffectTable:
        """Return what a change in a column does to the mean, averaged over the fitted rows.

        Parameters
        ----------
        variable : str, list of str or dict, optional
            Columns of the data; by default all that the terms use. A factor gets each level's
            change from the reference, a column with two values the change from the lower to the
            higher, and any other number its derivative. A dict chooses the change: ``{"age": 10}``
            raises each row's age by 10, and ``{"lwt": [100, 150]}`` goes from 100 to 150. None
            gives a column its usual change.
        at : dict, optional
            Columns to set in every row first, each to a value or to each of a list.
        by : str or list of str, optional
            Average within the groups of these columns.
        alpha : float
            0.05 gives 95% intervals.
        comparison : {"difference", "ratio", "odds_ratio"}
            How two averages are compared. For a ratio, a number is raised by 1, and a response
            such as ``log(y)`` is transformed back first.
        weights : str or array_like, optional
            Further weights for the average. Frequencies, trials and sampling weights always
            count, and count once even if they are given here again.
        which : str, optional
            The prediction, as in `predict`. By default the mean, or a Cox model's log hazard.
        interval : {"auto", "wald"}
            By default, a change between imprecise probabilities or positive means is tested on the
            logit or log scale. "wald" always gives the symmetric interval of the delta method.
        pairwise : bool
            Return instead the difference between the slopes of each pair of ``by`` groups, or
            without those, of each pair of values in ``at``. Ratios are compared by their ratio.
        adjust : {"tukey", "holm", "bonferroni", "none"}, optional
            For the pairs of each slope. By default Tukey's, as in `means`.
        """
        compute = partial(
            partial(slopes.slopes, self._fit, variable, at, by),
            comparison=comparison,
            weights=weights,
            which=which,
            interval=interval,
            pairwise=bool(pairwise),
            adjust=adjust,
        )
        return EffectTable.computed(self._fit, compute, alpha)

    def att(self, by: str | None = None, alpha: float = 0.05) -> EffectTable:
        """Return the average effect on the treated, from a model with a ``sunab()`` term.

        It is on the scale of the linear predictor, so in a Poisson model a log rate ratio.

        Parameters
        ----------
        by : {"period", "cohort"}, optional
            Average within each period since adoption, the earlier ones included, or within each
            cohort from its adoption on. By default, over all treated rows.
        alpha : float
            0.05 gives 95% intervals.
        """
        return EffectTable.computed(self._fit, partial(staggered.att, self._fit, by), alpha)

    def get_margeff(
        self,
        at: str = "overall",
        method: str = "dydx",
        atexog: Mapping[int | str, Any] | None = None,
        dummy: bool = False,
        count: bool = False,
    ) -> Margins:
        """Return `slopes` under statsmodels' names and defaults.

        Parameters
        ----------
        at : {"overall", "mean", "median", "zero", "all"}
            Averaged over the rows, at one typical row, or in each row.
        method : {"dydx", "eyex", "dyex", "eydx"}
            An "e" takes the logarithm of the mean or of the column, for an elasticity.
        atexog : dict, optional
            Values for some columns, by name. A position will do where statsmodels has the same
            column there.
        dummy : bool
            Give a 0/1 column its change instead of its derivative.
        count : bool
            Give a column of counts half the change from one less to one more.
        """
        if isinstance(atexog, Mapping):
            check_positions(self._fit, atexog)
        return Margins(self._fit, at, method, atexog, dummy, count)

    def means(
        self,
        factor: str | Sequence[str],
        at: Mapping[str, Any] | None = None,
        *,
        over: str = "grid",
        by: str | Sequence[str] | None = None,
        weights: str | ArrayLike | None = None,
        pairwise: bool = False,
        contrasts: str | Mapping[str, Sequence[float]] | None = None,
        adjust: str | None = None,
        which: str = "mean",
        alpha: float = 0.05,
        interval: str = "auto",
        exponentiate: bool = False,
    ) -> EffectTable:
        """Return the adjusted mean at each level of a factor, or contrasts between those.

        Parameters
        ----------
        factor : str or list of str
            The column, or columns, whose levels get a mean each.
        at : dict, optional
            Other values for any column.
        over : {"grid", "rows"}
            On the grid, other factors count equally and covariates are at their means, as in
            emmeans. Over the rows, each fitted row is given each level: a standardised mean.
        by : str or list of str, optional
            Give the means, and compare them, within each level of these columns.
        weights : str or array_like, optional
            Further weights for the average over the rows, as in `slopes`.
        pairwise : bool
            Return the difference of each pair of means instead.
        contrasts : "control" or dict, optional
            Return instead each mean less the first, or named weights on the means. On the grid,
            contrasts are on the scale of the linear predictor.
        adjust : {"tukey", "dunnett", "holm", "bonferroni", "none"}, optional
            By default Tukey's for pairs, Dunnett's against a control, and otherwise none.
        which : str
            The prediction, as in `predict`. "linear" undoes neither a link nor a logged response.
        alpha : float
            0.05 gives 95% intervals.
        interval : {"auto", "wald"}
            As in `slopes`, for the means and for differences of two.
        exponentiate : bool
            Give the contrasts as ratios. On the grid, a logit link makes them odds ratios. All
            others are ratios of the means, and so over the rows a logit gives risk ratios.
        """
        if pairwise and contrasts is not None:
            raise Error("Give pairwise=True or contrasts=, not both.")
        wanted = "pairwise" if pairwise else contrasts
        compute = partial(
            partial(means.means, self._fit, factor, at, which),
            over=over,
            by=by,
            weights=weights,
            contrasts=wanted,
            adjust=adjust,
            interval=interval,
            exponentiate=exponentiate,
        )
        return EffectTable.computed(self._fit, compute, alpha)

    def variances(self, method: str | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """Return a mixed model's variances, standard deviations and correlations.

        There is a row for each random effect, for each correlated pair, whose ``variance`` is its
        covariance, and for the residuals.

        Parameters
        ----------
        method : {"profile"}, optional
            Add an interval for each standard deviation and correlation, by the profile likelihood.
        alpha : float
            0.05 gives 95% intervals.
        """
        return random_effects.variances(self._fit, method, alpha)

    def group_effects(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return a mixed model's random effects, with their conditional errors and intervals."""
        return random_effects.effects(self._fit, alpha)

    def parametric_bootstrap(
        self, reps: int = 999, seed: int = 0, progress: bool = True
    ) -> pd.DataFrame:
        """Fit a mixed model again to responses simulated from it, with new random effects.

        Each row has one sample's coefficients, standard deviations and correlations. Their
        ``quantile([0.025, 0.975])`` are percentile intervals.
        """
        return random_effects.parametric_bootstrap(self._fit, reps, seed, progress)
