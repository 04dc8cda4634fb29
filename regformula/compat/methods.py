"""What scripts written for statsmodels, and its own tools, expect of a result and of its model.

Some of those tools check a result's type, or refit its model by calling that model's class. So a
least-squares fit, and no other, reports a made-up ``__class__`` that passes for statsmodels' own.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from regformula.compat import columns
from regformula.compat.counterpart import Counterpart, quietly, to_statsmodels
from regformula.core.capabilities import Comparisons, NewObservations
from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.errors import Error, calling_frame
from regformula.formula.expressions import Operation
from regformula.inference.covariances.choice import with_covariance
from regformula.inference.diagnostics.influence import Influence
from regformula.inference.hypotheses.anova import has_sums_of_squares
from regformula.inference.hypotheses.nesting import (
    check_nested,
    check_testable,
    compare_nested,
    likelihood_ratio,
)

# What a fitted model takes from statsmodels' model of the same columns.
MODEL_ATTRIBUTES = frozenset(
    "data family cdf pdf weights wexog wendog pinv_wexog normalized_cov_params predict loglike "
    "score hessian k_constant df_model df_resid rank offset exposure var_weights "
    "freq_weights".split()
)
# Those models are kept beside their fits and not in them, since patsy's objects do not pickle.
_MODELS: WeakKeyDictionary[Fit, Any] = WeakKeyDictionary()
# A column lies in the span of others if it is within this share of its size from it.
_IN_SPAN = 1e-7
# The modules of statsmodels whose tests hold only for least squares.
_LEAST_SQUARES_TOOLS = ("statsmodels.stats.anova", "statsmodels.stats.diagnostic")


class _Disguised:
    """Has another ``__class__`` if its fit is by least squares. ``isinstance`` consults that."""

    _disguise: Callable[[type], type]

    if not TYPE_CHECKING:

        @property
        def __class__(self) -> type:
            fit = vars(self).get("_fit")
            is_least_squares = fit and has_sums_of_squares(fit) and fit.find(NewObservations)
            return self._disguise(type(self)) if is_least_squares else type(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # The default would name the made-up class.
        return object.__new__, (type(self),), vars(self)


class StatsmodelsMethods(_Disguised):
    """The part of a `Result` that is there for code written for statsmodels."""

    _fit: Fit
    _options: dict[str, Any]
    model: Any

    def to_statsmodels(self) -> Any:
        """Return statsmodels' own results for this model, for tools that check types.

        They come from the formula where patsy reads it as we do, with the columns in patsy's
        order, and otherwise from our columns. They have this fit's covariance. Aliased columns and
        separated rows are left out, with a warning.
        """
        return to_statsmodels(self._fit, self.model.formula)

    def get_robustcov_results(
        self, cov_type: str = "HC1", use_t: bool | None = None, **cov_kwds: Any
    ) -> Self:
        """Return the fit under another covariance, as ``model.fit(cov_type=...)`` does."""
        if use_t is None:
            use_t = self._fit.covariance.use_t or self._options.get("use_t")
        given = {"cov_type": cov_type, "cov_kwds": cov_kwds, "cluster": None, "use_t": use_t}
        result: Self = self.model.fit(**{**self._options, **given})
        return result

    def outlier_test(self, method: str = "bonf", alpha: float = 0.05, **options: Any) -> Any:
        """Test each row's studentised residual, with statsmodels' function of this name."""
        from statsmodels.stats.outliers_influence import outlier_test

        options.setdefault("labels", self._fit.design.index)
        return outlier_test(self, method, alpha, **options)

    def compare_f_test(self, restricted: Self) -> tuple[float, float, float]:
        """Return F against a nested model, its p-value and the restrictions' df.

        Under a robust covariance it is Wald's test.
        """
        small, big = self._pair(restricted)
        row = compare_nested([small, big]).iloc[1]
        if "F" not in row:
            raise Error("This model has no F test. Use compare_lr_test, or rf.anova.")
        return float(row["F"]), float(row["Pr(>F)"]), float(row["df_diff"])

    def compare_lr_test(self, restricted: Self) -> tuple[float, float, float]:
        """Return the likelihood ratio against a nested model, its p-value and its df."""
        from scipy.special import chdtrc

        small, big = self._pair(restricted)
        check_testable([small, big])
        if big.covariance.is_robust:
            raise Error(
                "A likelihood ratio is invalid with robust errors or sampling weights. Use "
                "rf.anova(smaller, larger), which allows for them."
            )
        check_nested(small, big)
        if own_rules := big.find(Comparisons) or small.find(Comparisons):
            # REML likelihoods, for one, do not compare as they are.
            test = own_rules.table([small, big]).iloc[1]
            return float(test["chi2"]), float(test["Pr(>Chisq)"]), float(test["df_diff"])
        if big.statistic("llf") is None:
            raise Error("This model has no likelihood. Use rf.anova(smaller, larger).")
        ratio = likelihood_ratio(big, small)
        df = float(big.statistic("k_params") - small.statistic("k_params"))
        return float(ratio), float(chdtrc(df, max(ratio, 0))), df

    def compare_lm_test(
        self, restricted: Self, demean: bool = True, use_lr: bool = False
    ) -> tuple[float, float, float]:
        """Return statsmodels' Lagrange multiplier test against a nested linear model."""
        from statsmodels.tools.tools import maybe_unwrap_results

        if not has_sums_of_squares(self._fit):
            raise Error("The Lagrange multiplier test is for linear models. Use rf.anova.")
        larger = self.to_statsmodels()
        if isinstance(restricted, StatsmodelsMethods):
            check_nested(restricted._fit, self._fit)
            smaller = restricted.to_statsmodels()
        else:
            smaller = _nested_in(larger, restricted)
        test = larger.compare_lm_test(maybe_unwrap_results(smaller), demean, use_lr)
        return float(test[0]), float(test[1]), float(test[2])

    def _pair(self, restricted: Self) -> tuple[Fit, Fit]:
        if not isinstance(restricted, StatsmodelsMethods):
            raise Error(f"Expected a fitted result, not {type(restricted).__name__}.")
        small, big = restricted._fit, self._fit
        if small.working.rank > big.working.rank:
            raise Error("Call this on the larger model, and pass it the smaller one.")
        return small, big

    def _robust_covariance(self, cov_type: str) -> Array:
        try:
            return with_covariance(self._fit, cov_type).cov_params.copy()
        except Error as error:
            raise AttributeError(f"This fit has no {cov_type} errors. {error}") from None

    @property
    def cov_HC0(self) -> Array:
        """The covariance under ``cov_type="HC0"``."""
        return self._robust_covariance("HC0")

    @property
    def cov_HC1(self) -> Array:
        """The covariance under ``cov_type="HC1"``."""
        return self._robust_covariance("HC1")

    @property
    def cov_HC2(self) -> Array:
        """The covariance under ``cov_type="HC2"``."""
        return self._robust_covariance("HC2")

    @property
    def cov_HC3(self) -> Array:
        """The covariance under ``cov_type="HC3"``."""
        return self._robust_covariance("HC3")

    @property
    def normalized_cov_params(self) -> pd.DataFrame:
        """The classical covariance at unit dispersion."""
        fit = self._fit
        if not fit.has_covariance:
            raise AttributeError(fit.lack_of("covariance"))
        cov = fit.working.covariance_of_params(fit.working.bread)[fit.shown][:, fit.shown]
        return pd.DataFrame(cov, fit.names, fit.names)

    @property
    def effects(self) -> Array:
        """The roots of the sequential sums of squares, for statsmodels' ``anova_lm``."""
        _check_is_plain(self._fit, "effects")
        return columns.effects(self._fit)

    @property
    def _results(self) -> Any:
        """What OLSInfluence and its kin unwrap a result to: statsmodels' own, on bare arrays."""
        from statsmodels.tools.tools import maybe_unwrap_results

        fit = self._fit
        _check_is_plain(fit, "results in statsmodels' form")
        counterpart = Counterpart(fit)
        with quietly():
            return maybe_unwrap_results(counterpart.recipe.run(_statsmodels_model(counterpart)))

    @staticmethod
    def _disguise(ours: type) -> type:
        """Pass for statsmodels' results, which tools such as ``linear_reset`` insist on."""
        # If one of its tools is asking, statsmodels has been imported.
        module = sys.modules.get("statsmodels.regression.linear_model")
        wrapper = getattr(module, "RegressionResultsWrapper", None)
        return ours if wrapper is None else _subclass_of(ours, wrapper)


class StatsmodelsModel(_Disguised):
    """The part of a `Model` that is there for statsmodels' tools."""

    @staticmethod
    def _disguise(ours: type) -> type:
        """Make statsmodels' OLS when called with arrays, as its tools do to refit a model."""
        return _subclass_of(ours, _MakesOLS)


class _MakesOLS:
    def __new__(cls, *arrays: object, **keywords: object) -> Any:
        import statsmodels.api as sm

        return sm.OLS(*arrays, **keywords)


@cache
def _subclass_of(ours: type, theirs: type) -> type:
    return type(ours.__name__, (ours, theirs), {"__module__": ours.__module__})


def _nested_in(larger: Any, smaller: Any) -> Any:
    """Return one of statsmodels' own results, after checking that it is nested in another."""
    if not hasattr(smaller, "wresid"):
        raise Error(f"Expected a fitted linear model, not {type(smaller).__name__}.")
    ours, theirs = larger.model, smaller.model
    if ours.wendog.shape == theirs.wendog.shape and np.allclose(ours.wendog, theirs.wendog):
        projected = ours.wexog @ np.linalg.lstsq(ours.wexog, theirs.wexog)[0]
        sizes = np.abs(theirs.wexog).max(axis=0)
        if (np.abs(projected - theirs.wexog) <= _IN_SPAN * sizes).all():
            return smaller
    raise Error("The models are not nested, or were fitted on different rows.")


class StatsmodelsInfluence(Influence):
    """The measures of influence, with statsmodels' printed table of them."""

    def summary_table(self, float_fmt: str = "%6.3f") -> Any:
        """Return statsmodels' table of a least-squares fit. For any other, see `summary_frame`."""
        from statsmodels.stats.outliers_influence import OLSInfluence

        fit = self._fit
        if not has_sums_of_squares(fit) or fit.schema.inputs.weightings:
            raise Error("summary_table() is for unweighted least squares. Use summary_frame().")
        _check_is_plain(fit, "summary_table")
        with quietly():
            theirs = _statsmodels_model(Counterpart(fit)).fit()
            return OLSInfluence(theirs).summary_table(float_fmt)


def _check_is_plain(fit: Fit, name: str) -> None:
    """Raise unless there is a finite parameter for each column, as statsmodels' tools assume."""
    if list(fit.names) != fit.design.layout.names or not np.isfinite(fit.params).all():
        raise AttributeError(
            f"This fit has no {name}, which needs one finite parameter for each column: nothing "
            "absorbed, aliased or separated, and no further parameters. Use the result's own "
            "anova(), diagnostics(), get_influence() and plot(), or to_statsmodels()."
        )


def check_reader(fit: Fit, name: str) -> None:
    """Raise if one of statsmodels' tests for least squares reads an attribute of another model.

    Those tests check no types. They read ``ssr`` or ``model.exog``, which other models rightly
    have too, so only the reader's identity tells that the answer would be invalid.
    """
    reader = calling_frame()[0]
    if reader.f_globals.get("__name__") not in _LEAST_SQUARES_TOOLS:
        return
    lacks_dummies = name == "exog" and fit.absorbs
    if lacks_dummies or not has_sums_of_squares(fit):
        raise TypeError(
            f"statsmodels' {reader.f_code.co_name} is valid only for least squares on the columns "
            "of model.exog. Use the result's own anova() or diagnostics(), or rf.anova."
        )


def model_attribute(fit: Fit, name: str) -> Any:
    """Return an attribute of statsmodels' model of our columns, in our order."""
    if name in ("offset", "exposure") and (exposure := _log_exposure(fit)) is not None:
        # The twin has their sum as its offset.
        others = fit.design.offset - exposure if len(fit.schema.inputs.offsets) > 1 else None
        return exposure if name == "exposure" else others
    if name not in ("family", "cdf", "pdf"):
        _check_is_plain(fit, f"model.{name}")
    if fit not in _MODELS:
        try:
            _MODELS[fit] = _statsmodels_model(Counterpart(fit))
        except Error as error:
            raise AttributeError(f"This model has no {name}. {error}") from None
    model = _MODELS[fit]
    is_set_by_fit = name in ("pinv_wexog", "normalized_cov_params", "rank")
    if is_set_by_fit and getattr(model, name, None) is None:
        with quietly():
            model.fit()
    return getattr(model, name)


def _log_exposure(fit: Fit) -> Array | None:
    """Return the logarithm of ``exposure=`` in the fitted rows, which is what statsmodels keeps."""
    origin = fit.design.origin
    match origin.request.offsets if origin else ():
        case [*_, last] if isinstance(last.tree, Operation) and last.tree.symbol == "log":
            source, table = fit.design.in_memory("model.exposure")
            item = fit.schema.inputs.offsets[-1]
            return np.asarray(item.read(source.head(item.node.columns))[table.places])
    return None


def _statsmodels_model(counterpart: Counterpart) -> Any:
    with quietly():
        model = counterpart.on_columns().model
    # statsmodels 0.14 has the first name, and 0.15 the second.
    model.data.design_info = model.data.model_spec = columns.DesignInfo.of(counterpart.fit)
    model.data.frame = counterpart.frame()
    return model


def with_given_covariance(fit: Fit, cov_p: Any) -> Fit:
    """Return the fit under a covariance of the reported parameters, if one is given."""
    if cov_p is None:
        return fit
    if isinstance(cov_p, pd.DataFrame):
        cov_p = cov_p.reindex(index=fit.names, columns=fit.names)
    cov = np.asarray(cov_p, dtype=float)
    if cov.shape != fit.cov_params.shape:
        raise Error(f"cov_p must have the shape of cov_params(), {fit.cov_params.shape}.")
    if np.array_equal(cov, fit.cov_params, equal_nan=True):
        return fit
    known = np.isfinite(fit.params)
    to_working = np.linalg.pinv(fit.gradients[known], rcond=0)
    matrix = to_working @ cov[np.ix_(known, known)] @ to_working.T
    covariance = replace(
        fit.covariance,
        matrix=matrix,
        is_own=False,
        unknown=None,
        unbounded=None,
        degrees=None,
        shares=(),
    )
    return replace(fit, covariance=covariance)


def predict_from_matrix(fit: Fit, exog: Any, which: str, offset: Any, exposure: Any) -> pd.Series:
    """Return the predictions of a ready-made design matrix, as ``transform=False`` asks."""
    if list(fit.names) != fit.design.layout.names or not np.isfinite(fit.params).all():
        raise Error("transform=False needs a finite coefficient for each column. Give the data.")
    if fit.schema.inputs.offsets and offset is None and exposure is None:
        raise Error("The fit has an offset, so with transform=False give offset= or exposure=.")
    matrix = columns.as_design_matrix(fit, exog)
    eta = matrix.to_numpy(dtype=float) @ fit.params
    eta += 0 if offset is None else np.asarray(offset, dtype=float)
    eta += 0 if exposure is None else np.log(np.asarray(exposure, dtype=float))
    return pd.Series(fit.predictor(which).values(eta[None])[0], matrix.index)
