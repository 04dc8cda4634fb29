"""The tests of a Result: of hypotheses, of terms, and of the model's assumptions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import pandas as pd
from numpy.typing import ArrayLike

from regformula.compat.methods import with_given_covariance
from regformula.core.fit import Fit
from regformula.inference import intervals, parameters, survival
from regformula.inference.diagnostics import assumptions
from regformula.inference.diagnostics.vif import vif
from regformula.inference.hypotheses import anova, wald, wild
from regformula.inference.smooth_tests import smooths
from regformula.report.boxcox import BoxCox

# Restrictions as text, as a matrix R, or as a pair (R, q).
Hypothesis: TypeAlias = str | Sequence[str] | ArrayLike | tuple[ArrayLike, ArrayLike]


class TestingMethods:
    """The methods of a `Result` that test hypotheses and assumptions."""

    _fit: Fit

    def t_test(self, r_matrix: Hypothesis, cov_p: ArrayLike | None = None) -> wald.TTest:
        """Test restrictions one at a time.

        Parameters
        ----------
        r_matrix : str, list of str, array_like or tuple
            Such as ``"x1 = x2, C(g)[T.b] = 0"``; a matrix R; or a pair (R, q). A nonlinear
            restriction, such as ``"b / a = 1"``, is tested by the delta method.
        cov_p : array_like, optional
            Another covariance of the coefficients.
        """
        return wald.t_test(with_given_covariance(self._fit, cov_p), r_matrix)

    def f_test(self, r_matrix: Hypothesis, cov_p: ArrayLike | None = None) -> wald.JointTest:
        """Test restrictions jointly by F. They are written as for `t_test`."""
        return self.wald_test(r_matrix, use_f=True, cov_p=cov_p)

    def wald_test(
        self,
        r_matrix: Hypothesis,
        use_f: bool | None = None,
        scalar: bool = True,
        cov_p: ArrayLike | None = None,
    ) -> wald.JointTest:
        """Test restrictions jointly: by F if the fit uses t, else by χ², unless ``use_f`` says.

        The statistic is always a scalar; ``scalar`` is accepted for statsmodels' sake.
        """
        return wald.wald_test(
            with_given_covariance(self._fit, cov_p),
            r_matrix,
            self._fit.covariance.use_t if use_f is None else use_f,
        )

    def wild_test(
        self, r_matrix: Hypothesis, reps: int = 9999, seed: int = 0, weights: str = "rademacher"
    ) -> wild.WildTest:
        """Test linear restrictions by the wild cluster bootstrap, with the null imposed.

        The fit must be least squares, clustered one way.

        Parameters
        ----------
        r_matrix : str, list of str, array_like or tuple
            As for `t_test`. Several restrictions are tested jointly.
        reps : int
            The number of draws. If no more than that are possible, each is made once.
        seed : int
        weights : {"rademacher", "webb"}
            What multiplies a cluster's residuals: ±1, or Webb's six values, which give finer
            p-values with about ten clusters or fewer.
        """
        return wild.wild_test(self._fit, r_matrix, reps, seed, weights)

    def anova(self, type: int | str = 2) -> pd.DataFrame:
        """Test each term: by sums of squares, or for a GLM by deviance.

        Parameters
        ----------
        type : {1, 2, 3}
            1 adds the terms in order. 2 tests each after all that do not contain it. 3 tests each
            after all others, as under sum coding, with covariates at 0.
        """
        return anova.anova(self._fit, type)

    def smooths(self) -> pd.DataFrame:
        """Return each smooth term's effective degrees of freedom, and Wood's test that it is zero.

        ``edf`` is 1 for a straight line, and at most ``max_df``. ``ref_df`` belongs to the test.
        """
        return smooths(self._fit)

    def vif(self) -> pd.DataFrame:
        """Return each term's generalised variance inflation factor, its df, and GVIF^(1/(2 df))."""
        return vif(self._fit)

    def diagnostics(self, lags: int = 1) -> pd.DataFrame:
        """Return the checks that suit this model. ``lags`` is the order of Breusch-Godfrey's."""
        return assumptions.diagnostics(self._fit, lags)

    def proportional_hazards(self, transform: str = "km") -> pd.DataFrame:
        """Test that each term of a Cox model, and all together, has one effect at all times.

        Parameters
        ----------
        transform : {"km", "rank", "identity", "log"}
            The function of time that the effect might follow, as in R's ``cox.zph``.
        """
        return survival.proportional_hazards(self._fit, transform)

    def logrank(
        self, strata: str | Sequence[str] | None = None, rho: float = 0
    ) -> survival.LogRankTest:
        """Test that the groups of ``rf.survfit`` have one curve, as R's ``survdiff`` does.

        With clusters or sampling weights, the test is robust.

        Parameters
        ----------
        strata : str or list of str, optional
            Columns to compare within, beside any ``strata()`` of the formula.
        rho : float
            Weight each time by this power of the pooled survival. 1 gives Peto and Peto's test.
        """
        return survival.logrank(self._fit, rho, strata)

    def conf_int(self, alpha: float = 0.05, method: str = "auto") -> pd.DataFrame:
        """Return confidence intervals, in the columns 0 and 1.

        Parameters
        ----------
        alpha : float
            0.05 gives 95% intervals.
        method : {"auto", "wald", "profile", "percentile"}
            From the standard errors, the profile likelihood or the bootstrap's `draws`. Some
            models have others.
            "auto" is "wald", but on the log scale for an imprecise dispersion such as ``alpha``.
        """
        return parameters.labelled_ends(self._fit, intervals.intervals(self._fit, alpha, method))

    def cov_params(self) -> pd.DataFrame:
        """Return the covariance matrix of the coefficients."""
        labels = parameters.index_of(self._fit)
        return pd.DataFrame(self._fit.cov_params, labels, labels, copy=True)

    def boxcox(self) -> BoxCox:
        """Return the power of the response that best suits a linear model, with its interval."""
        return BoxCox(self._fit)
