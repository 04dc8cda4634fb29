"""What a Result says about rows: predictions, survival curves and influence."""

from __future__ import annotations

from numbers import Real
from typing import Any

import pandas as pd
from numpy.typing import ArrayLike

from regformula.compat.methods import StatsmodelsInfluence, predict_from_matrix
from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.errors import Error
from regformula.inference import evaluation, prediction, survival
from regformula.interface.new_files import opened


class PredictionMethods:
    """The methods of a `Result` that predict, or describe single rows."""

    _fit: Fit

    def predict(
        self,
        exog: Any = None,
        which: str = "mean",
        *,
        offset: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
        transform: bool = True,
        groups: prediction.Groups = False,
        unseen: str = "raise",
    ) -> pd.Series:
        """Predict one value for each row, NaN where an input is missing.

        Parameters
        ----------
        exog : table, dict or path, optional
            The new rows. By default, the fitted ones.
        which : {"mean", "linear"}
            The mean, or the linear predictor. Some models predict other things too. With several
            outcomes, the result is a DataFrame with a column for each.
        offset, exposure : array_like, optional
            For the new rows, if the fit was given them as arrays.
        groups : bool, str or list of str
            In a mixed model, add the effects of each row's groups: of all, or of those that are
            named, as ``"school"`` or ``"(1 | school)"``. By default the prediction is for the
            population, and so it is for a group that was not fitted.
        unseen : {"raise", "nan"}
            What to do with a level that was not fitted. "nan" counts such rows in a warning.
        transform : bool
            If False, ``exog`` is a design matrix rather than data.
        """
        if not transform and exog is not None:
            return predict_from_matrix(self._fit, exog, which, offset, exposure)
        exog, arrays = opened(self._fit, exog, which, groups), self._arrays(offset, exposure)
        if survival.has_stepped_medians(self._fit, which):
            if groups or unseen != "raise":
                raise Error("A median that is read off a curve takes no groups= or unseen=.")
            return survival.MedianTimes(self._fit, exog, arrays).series()
        return prediction.predict(self._fit, exog, which, arrays, groups, unseen)

    def get_prediction(
        self,
        exog: Any = None,
        *,
        which: str = "mean",
        weights: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
        groups: prediction.Groups = False,
    ) -> prediction.Prediction | survival.MedianTimes:
        """Return predictions with errors and intervals; see its ``summary_frame()``.

        ``weights`` are the new rows' own, for the interval of an observation; by default 1.
        In a linear mixed model that observation is in a new group, unless ``groups`` names it.
        `predict` describes the other arguments.
        """
        exog = opened(self._fit, exog, which, groups)
        if survival.has_stepped_medians(self._fit, which):
            if weights is not None:
                raise Error("A median that is read off a curve takes no weights=.")
            return survival.MedianTimes(self._fit, exog, self._arrays(offset, exposure))
        return prediction.Prediction(
            self._fit, exog, self._arrays(offset, exposure), weights, which, groups
        )

    def survival(
        self,
        exog: Any = None,
        times: ArrayLike | None = None,
        alpha: float = 0.05,
        *,
        offset: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
        interval: str = "auto",
        over: str | None = None,
    ) -> pd.DataFrame:
        """Return the chance of no event so far, with its error and interval, in a survival model.

        Parameters
        ----------
        exog : table, dict or path, optional
            The new rows. Their curves come one under another, indexed by the rows' labels. By
            default, each group of ``rf.survfit``.
        times : float or list of float, optional
            By default the event times, or for a parametric model a hundred along the curve.
        alpha : float
            0.05 gives 95% intervals.
        offset, exposure : array_like, optional
            For the new rows, if the fit was given them as arrays.
        interval : {"auto", "wald"}
            For a stepped curve, "wald" is always symmetric in log S, as in R. The default changes
            to log(-log S) where few events bear on the curve.
        over : {"rows"}, optional
            In a Cox model, standardise: give the mean curve of the fitted rows, with the columns
            that ``exog`` has set to the values in each of its rows.
        """
        exog, arrays = opened(self._fit, exog), self._arrays(offset, exposure)
        request = survival.CurveRequest(exog, times, alpha, arrays, interval, over)
        return survival.survival_curves(self._fit, request)

    def incidence(
        self,
        exog: Any = None,
        times: ArrayLike | None = None,
        alpha: float = 0.05,
        *,
        offset: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
        interval: str = "auto",
        over: str | None = None,
    ) -> pd.DataFrame:
        """Return the chance of each of competing events so far, with its error and interval.

        It is for ``rf.survfit`` and ``rf.finegray``, and takes the arguments of `survival`.
        """
        exog, arrays = opened(self._fit, exog), self._arrays(offset, exposure)
        request = survival.CurveRequest(exog, times, alpha, arrays, interval, over)
        return survival.incidence_curves(self._fit, request)

    @staticmethod
    def _arrays(offset: ArrayLike | None, exposure: ArrayLike | None) -> dict[str, ArrayLike]:
        given = {"offset=": offset, "exposure=": exposure}
        return {name: values for name, values in given.items() if values is not None}

    def get_influence(self) -> StatsmodelsInfluence:
        """Return leverages, studentised residuals, Cook's distances, DFFITS and DFBETAS."""
        return StatsmodelsInfluence(self._fit)

    def evaluate(
        self,
        exog: Any,
        *,
        offset: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
        groups: bool = False,
        unseen: str = "raise",
    ) -> pd.Series:
        """Score the predictions of new rows, by the measures of `cross_validate`.

        ``exog`` has the response too, and any weights that the fit had. Rows with no response or
        no prediction are left out, with a warning. `predict` describes the other arguments.

        Returns
        -------
        Series
            ``rmse``, or ``log_loss`` where the model gives probabilities; for a GLM the mean
            ``deviance``; ``auc`` and ``brier`` for an event, or ``accuracy`` for labels; and
            ``nobs``.
        """
        exog, arrays = opened(self._fit, exog), self._arrays(offset, exposure)
        new = evaluation.NewRows(exog, arrays, groups, unseen)
        return evaluation.evaluate(self._fit, new)

    def pred_table(
        self,
        exog: Any = None,
        threshold: float = 0.5,
        *,
        offset: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
        unseen: str = "raise",
    ) -> Array:
        """Return the counts of observed (rows) against predicted (columns) outcomes.

        They are of the fitted rows, or of new ones as in `evaluate`. An event is predicted where
        its probability is above ``threshold``, which may come first, as in statsmodels.
        """
        if isinstance(exog, Real):
            exog, threshold = None, float(exog)
        exog, arrays = opened(self._fit, exog), self._arrays(offset, exposure)
        new = evaluation.NewRows(exog, arrays, unseen=unseen)
        return evaluation.pred_table(self._fit, threshold, new)
