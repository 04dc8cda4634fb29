"""The Result: labelled statistics of a fit. Each method hands over to a layer below."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime
from os import PathLike
from typing import TYPE_CHECKING, Any

import pandas as pd
from numpy.typing import ArrayLike

from regformula import saving
from regformula.compat import validation
from regformula.compat.columns import labels_from
from regformula.compat.methods import StatsmodelsMethods, predict_from_matrix, with_given_covariance
from regformula.core.capabilities import Focus
from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.errors import Error
from regformula.inference import (
    anova,
    coefficients,
    diagnostics,
    hypotheses,
    inflation,
    influence,
    intervals,
    means,
    partial,
    prediction,
    random_effects,
    shapes,
    slopes,
    survival,
    wild,
)
from regformula.interface import cross_validation, stepwise
from regformula.interface.attributes import Attributes
from regformula.report import layout, summary
from regformula.report.boxcox import BoxCox
from regformula.report.equation import Equation, equation
from regformula.report.formats import Style
from regformula.report.margins import Margins
from regformula.report.report import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from regformula.interface.model import Model


class Result(Attributes, StatsmodelsMethods):
    """A fitted model, whatever its estimator. It never changes.

    A statistic that a model lacks raises an `AttributeError` that names the nearest one it has.

    Attributes
    ----------
    model : Model
        What was fitted.
    """

    model: Model
    _options: dict[str, Any]
    _date: datetime

    def __init__(
        self, model: Model, fit: Fit, options: dict[str, Any], date: datetime | None = None
    ) -> None:
        vars(self).update(model=model, _fit=fit, _options=options, _date=date or datetime.now())

    # Coefficients

    @property
    def first_stage(self) -> dict[str, Result]:
        """With instruments: each endogenous regressor's regression on them, by name."""
        fits = self._statistic("first_stage")
        return {name: Result(self.model.showing(fit), fit, {}) for name, fit in fits.items()}

    def conf_int(self, alpha: float = 0.05, method: str = "wald") -> pd.DataFrame:
        """Return confidence intervals, in the columns 0 and 1.

        Parameters
        ----------
        alpha : float
            0.05 gives 95% intervals.
        method : {"wald", "profile"}
            From the standard errors, or from the profile likelihood. Some models have others.
        """
        return shapes.labelled_ends(self._fit, intervals.intervals(self._fit, alpha, method))

    def cov_params(self) -> pd.DataFrame:
        """Return the covariance matrix of the coefficients."""
        labels = shapes.index_of(self._fit)
        return pd.DataFrame(self._fit.cov_params, labels, labels, copy=True)

    def tidy(
        self, alpha: float = 0.05, *, exponentiate: bool = False, standardize: bool = False
    ) -> pd.DataFrame:
        """Return the coefficients with their tests and intervals, under broom's column names.

        Parameters
        ----------
        alpha : float
            0.05 gives 95% intervals.
        exponentiate : bool
            Give odds, rate or hazard ratios. A further parameter, such as alpha or a
            threshold, stays as it is.
        standardize : bool
            Give each coefficient per standard deviation of its column and, in a linear model, in
            standard deviations of the response.
        """
        return coefficients.tidy(self._fit, alpha, exponentiate, standardize)

    def odds_ratios(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return `tidy` for the exponentiated coefficients of a model with the logit link.

        The tests and the ends of the intervals come from the log-odds.
        """
        return hypotheses.odds_ratios(self._fit, alpha)

    def hazard_ratios(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return `tidy` for the exponentiated coefficients of a Cox model."""
        return coefficients.hazard_ratios(self._fit, alpha)

    def glance(self) -> pd.DataFrame:
        """Return the measures of fit as one row."""
        return pd.DataFrame([layout.glance(self._fit)])

    # Rows

    def predict(
        self,
        exog: Any = None,
        which: str = "mean",
        *,
        offset: Any = None,
        exposure: Any = None,
        transform: bool = True,
        groups: bool = False,
        unseen: str = "raise",
    ) -> pd.Series:
        """Predict one value for each row, NaN where an input is missing.

        Parameters
        ----------
        exog : table or dict, optional
            The new rows. By default, the fitted ones.
        which : {"mean", "linear"}
            The mean, or the linear predictor. Some models predict other things too. With several
            outcomes, the result is a DataFrame with a column for each.
        offset, exposure : array_like, optional
            For the new rows, if the fit was given them as arrays.
        groups : bool
            In a mixed model, add the effects of each row's groups. By default the prediction is for
            the population, and so it is for a group that was not fitted.
        unseen : {"raise", "nan"}
            What to do with a level that was not fitted. "nan" counts such rows in a warning.
        transform : bool
            If False, ``exog`` is a design matrix rather than data.
        """
        if not transform and exog is not None:
            return predict_from_matrix(self._fit, exog, which, offset, exposure)
        arrays = self._arrays(offset, exposure)
        return prediction.predict(self._fit, exog, which, arrays, groups, unseen)

    def get_prediction(
        self,
        exog: Any = None,
        *,
        which: str = "mean",
        weights: Any = None,
        offset: Any = None,
        exposure: Any = None,
    ) -> prediction.Prediction:
        """Return predictions with errors and intervals; see its ``summary_frame()``.

        ``weights`` are the new rows' own, for the interval of an observation; by default 1.
        `predict` describes the other arguments.
        """
        return prediction.Prediction(
            self._fit, exog, self._arrays(offset, exposure), weights, which
        )

    def survival(
        self,
        exog: Any,
        times: Any = None,
        alpha: float = 0.05,
        *,
        offset: Any = None,
        exposure: Any = None,
    ) -> pd.DataFrame:
        """Return the chance of no event so far, with its error and interval, in a survival model.

        Parameters
        ----------
        exog : table or dict
            The new rows. Their curves come one under another, indexed by the rows' labels.
        times : float or list of float, optional
            By default the event times, or for a parametric model a hundred along the curve.
        alpha : float
            0.05 gives 95% intervals.
        offset, exposure : array_like, optional
            For the new rows, if the fit was given them as arrays.
        """
        arrays = self._arrays(offset, exposure)
        return survival.survival_curves(self._fit, exog, times, alpha, arrays)

    @staticmethod
    def _arrays(offset: Any, exposure: Any) -> dict[str, Any]:
        given = {"offset=": offset, "exposure=": exposure}
        return {name: values for name, values in given.items() if values is not None}

    def get_influence(self) -> influence.Influence:
        """Return leverages, studentised residuals, Cook's distances, DFFITS and DFBETAS."""
        return influence.Influence(self._fit)

    def pred_table(self, threshold: float = 0.5) -> Array:
        """Return the counts of observed (rows) against predicted (columns) outcomes."""
        return diagnostics.pred_table(self._fit, threshold)

    # Tests

    def t_test(self, r_matrix: Any, cov_p: Any = None) -> hypotheses.TTest:
        """Test restrictions one at a time.

        Parameters
        ----------
        r_matrix : str, list of str, array_like or tuple
            Such as ``"x1 = x2, C(g)[T.b] = 0"``; a matrix R; or a pair (R, q). A nonlinear
            restriction, such as ``"b / a = 1"``, is tested by the delta method.
        cov_p : array_like, optional
            Another covariance of the coefficients.
        """
        return hypotheses.t_test(with_given_covariance(self._fit, cov_p), r_matrix)

    def f_test(self, r_matrix: Any, cov_p: Any = None) -> hypotheses.JointTest:
        """Test restrictions jointly by F. They are written as for `t_test`."""
        return self.wald_test(r_matrix, use_f=True, cov_p=cov_p)

    def wald_test(
        self, r_matrix: Any, use_f: bool | None = None, scalar: bool = True, cov_p: Any = None
    ) -> hypotheses.JointTest:
        """Test restrictions jointly: by F if the fit uses t, else by χ², unless ``use_f`` says.

        The statistic is always a scalar; ``scalar`` is accepted for statsmodels' sake.
        """
        return hypotheses.wald_test(
            with_given_covariance(self._fit, cov_p),
            r_matrix,
            self.use_t if use_f is None else use_f,
        )

    def wild_test(
        self, r_matrix: Any, reps: int = 9999, seed: int = 0, weights: str = "rademacher"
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

    def vif(self) -> pd.DataFrame:
        """Return each term's generalised variance inflation factor, its df, and GVIF^(1/(2 df))."""
        return inflation.vif(self._fit)

    def diagnostics(self, lags: int = 1) -> pd.DataFrame:
        """Return the checks that suit this model. ``lags`` is the order of Breusch-Godfrey's."""
        return diagnostics.diagnostics(self._fit, lags)

    def proportional_hazards(self, transform: str = "km") -> pd.DataFrame:
        """Test that each term of a Cox model, and all together, has one effect at all times.

        Parameters
        ----------
        transform : {"km", "rank", "identity", "log"}
            The function of time that the effect might follow, as in R's ``cox.zph``.
        """
        return survival.proportional_hazards(self._fit, transform)

    # Meaning

    def slopes(
        self,
        variable: str | Sequence[str] | None = None,
        at: Mapping[str, Any] | None = None,
        by: str | Sequence[str] | None = None,
        alpha: float = 0.05,
        *,
        comparison: str = "difference",
        weights: str | ArrayLike | None = None,
        which: str = "mean",
    ) -> pd.DataFrame:
        """Return what a change in a column does to the mean, averaged over the fitted rows.

        Parameters
        ----------
        variable : str or list of str, optional
            Columns of the data; by default all that the terms use. A factor gets each level's
            change from the reference, a column with two values the change from the lower to the
            higher, and any other number its derivative.
        at : dict, optional
            Columns to set in every row first, each to a value or to each of a list.
        by : str or list of str, optional
            Average within the groups of these columns.
        alpha : float
            0.05 gives 95% intervals.
        comparison : {"difference", "ratio", "odds_ratio"}
            How two averages are compared. For a ratio, a number is raised by 1.
        weights : str or array_like, optional
            Weights for the average. Frequencies and trials always count.
        which : str
            The prediction, as in `predict`.
        """
        return slopes.slopes(self._fit, variable, at, by, alpha, comparison, weights, which)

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
            Values for some columns, by name or by position in ``params``.
        dummy : bool
            Give a 0/1 column its change instead of its derivative.
        count : bool
            Give a column of counts half the change from one less to one more.
        """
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
    ) -> pd.DataFrame:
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
            Weights for the average over the rows.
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
        """
        if pairwise and contrasts is not None:
            raise Error("Give pairwise=True or contrasts=, not both.")
        wanted = "pairwise" if pairwise else contrasts
        return means.means(self._fit, factor, at, which, alpha, over, by, weights, wanted, adjust)

    def partial(self, term: str | Sequence[str]) -> Result:
        """Return the partitioned fit of one term, or several, with all others as controls."""
        labels = [term] if isinstance(term, str) else term
        return Result(self.model, partial.partial(self._fit, labels), self._options)

    def equation(self, digits: int = 4) -> Equation:
        """Return the fitted equation: a string that a notebook typesets."""
        return equation(self._fit, digits)

    # Random effects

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

    # Other models

    def step(self, criterion: str = "aic", direction: str = "backward") -> Result:
        """Return the fit of the terms that a stepwise search keeps.

        Every model is fitted to this fit's rows, and none has an interaction without the terms
        within it. The result's ``steps`` and its summary show the path.

        Parameters
        ----------
        criterion : {"aic", "bic"}
        direction : {"backward", "both", "forward"}
            "both" may take back a term that it dropped. "forward" starts from the intercept.
        """
        model, with_history = stepwise.step(self.model, self._fit, criterion, direction)
        chosen = model.fit(**self._options)
        return Result(chosen.model, with_history(chosen._fit), chosen._options)

    def cross_validate(self, folds: Any = 10, seed: int = 0) -> pd.DataFrame:
        """Return the error on each fold of the model made afresh from the other rows.

        Parameters
        ----------
        folds : int, "loo", str or array_like
            How many folds to deal the rows into, or the clusters if the errors are clustered.
            "loo" leaves out each in turn. A column or an array gives each row's fold.
        seed : int
            For the dealing.

        Returns
        -------
        DataFrame
            A row for each fold, with ``rmse``, or ``log_loss`` where the model gives
            probabilities. ``attrs`` has the same over all rows.
        """
        return cross_validation.cross_validate(self.model, self._fit, folds, seed)

    def boxcox(self) -> BoxCox:
        """Return the power of the response that best suits a linear model, with its interval."""
        return BoxCox(self._fit)

    # Output

    def summary2(
        self,
        alpha: float = 0.05,
        float_format: Any = "%.4f",
        title: str | None = None,
        stars: bool | Sequence[float] = False,
        labels: Mapping[str, str] | None = None,
        *,
        xname: Sequence[str] | None = None,
        yname: str | None = None,
    ) -> Report:
        """Return the summary in the layout of statsmodels' ``summary2``.

        Parameters
        ----------
        alpha : float
            0.05 gives 95% intervals.
        float_format : str or callable
            Such as ``"%.2f"`` or ``"{:.2f}"``. A value that it would show as zero gets an exponent.
        title : str, optional
            Replaces the usual one.
        stars : bool or list of float
            Mark p < 0.1, 0.05 and 0.01, or below other levels.
        labels : dict, optional
            Other names for coefficients and the response.
        xname, yname : optional
            The same, as statsmodels takes them: a list in its order of columns, and a string.
        """
        labels = labels_from(self._fit, xname, yname) | dict(labels or {})
        return summary.summary2(
            self._fit, self._date, Style(alpha, float_format, stars, title, labels)
        )

    def summary(
        self,
        alpha: float = 0.05,
        float_format: Any = None,
        title: str | None = None,
        stars: bool | Sequence[float] = False,
        labels: Mapping[str, str] | None = None,
        *,
        xname: Sequence[str] | None = None,
        yname: str | None = None,
    ) -> Report:
        """Return the summary in statsmodels' classic layout. The arguments are `summary2`'s."""
        labels = labels_from(self._fit, xname, yname) | dict(labels or {})
        return summary.classic(
            self._fit, self._date, Style(alpha, float_format, stars, title, labels)
        )

    def plot(
        self,
        kind: str | None = None,
        variable: str | None = None,
        *,
        by: str | None = None,
        at: Mapping[str, Any] | None = None,
        terms: str | Sequence[str] | None = None,
        exponentiate: bool | None = None,
        labels: Mapping[str, str] | None = None,
        exog: Any = None,
        ax: Any = None,
        alpha: float = 0.05,
    ) -> Figure:
        """Draw the fit. This needs the ``plot`` extra.

        Parameters
        ----------
        kind : str, optional
            "fit", "effect", "coefficients", "event", "diagnostics", "partial", "survival", or one
            of the model's own. By default, the most useful for this model.
        variable : str, optional
            For "fit", "effect" and "event", the column along the horizontal axis.
        by : str, optional
            For "fit", "effect" and "survival", a column whose levels get a line each. A number
            with many values gets one at its 10th, 50th and 90th percentile.
        at : dict, optional
            For those three, values of any column, as in `means`.
        terms : str or list of str, optional
            For "coefficients", which to draw and in what order, as ``keep=`` in ``compare``.
        exponentiate : bool, optional
            For "coefficients", whether to draw ratios. By default, under a log or logit link.
        labels : dict, optional
            Other names for coefficients, columns and levels.
        exog : table or dict, optional
            For "survival", the rows whose curves to draw.
        ax : matplotlib Axes, optional
            Where to draw a plot of one panel.
        alpha : float
            0.05 gives 95% bands.
        """
        from regformula.report.plots import PlotOptions, plot

        options = PlotOptions(variable, by, at, exog, terms, exponentiate, labels, alpha)
        figure: Figure = plot(self._fit, kind, ax, options)
        return figure

    def validate(self) -> validation.Validation:
        """Return this fit beside statsmodels' own. Its ``ok`` says whether they agree."""
        return validation.validate(self._fit, self.model.formula)

    def update(self, formula: str) -> Result:
        """Fit a changed formula in the same way. ``.`` stands for the present side."""
        if type(self._fit.estimator) is not type(self.model.estimator):
            raise Error("This fit is a part of another, as a first stage is. Update that one.")
        updated, focus = self.model.update(formula).fit(**self._options), self._fit.find(Focus)
        # The model knows nothing of a focus that partial() gave this result.
        return updated.partial(focus.labels) if focus and not updated._fit.find(Focus) else updated

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit as JSON, for `regformula.load`. If that fails, an older file stays whole.

        The file has no rows of the data, but it has the names of levels and any groups' effects.
        """
        saving.save(saving.Saved(self._fit, self.model.formula, self._date), path)

    def __reduce__(self) -> tuple[Any, ...]:
        # The default would name __class__, which may be made up for statsmodels' type checks.
        return object.__new__, (type(self),), vars(self)

    def __repr__(self) -> str:
        return self.summary2().as_text()

    def _repr_html_(self) -> str:
        return self.summary2().as_html()


def fit_of(result: Result) -> Fit:
    """Return what lies behind a result, for the functions that take several."""
    if not isinstance(result, Result):
        raise Error(f"Expected a fitted result, not {type(result).__name__}. Is .fit() missing?")
    return result._fit
