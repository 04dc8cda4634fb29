"""Hold an estimator to its contract, by fitting the same model in ways that must agree."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Unpack

import narwhals as nw
import numpy as np
import pandas as pd

from regformula.caching import cached
from regformula.core.capabilities import Leverage, Penalised, Profile, Scores
from regformula.core.fit import Estimator, Fit
from regformula.data.values import Array
from regformula.design.block import Block, Stack, times
from regformula.errors import DataError, Error, RegressionWarning
from regformula.inference.prediction import fitted
from regformula.inference.residuals import leverage
from regformula.interface.functions import make_model
from regformula.interface.model import Result, fit_of
from regformula.interface.options import Options

# How far two fits may differ, in standard errors. It leaves room for an optimiser's tolerance.
_TOLERANCE = 1e-3
# With no covariance, this share of an estimate stands for its standard error.
_WITHOUT_ERRORS = 1e-2
# The step of a numeric derivative, in standard errors.
_STEP = 1e-3
# The expected information may stand in for the scores' own slope, to within this factor.
_INFORMATION_RATIO = 1.2
# The share of an offset that its column may fail to make up for. It leaves room for a penalty.
_OFFSET_LEFT = 0.1
# The share of any value that may be rounding error, however the estimator computes.
_ROUNDING = 1e-9
# How far rounding may take a correlation matrix from symmetry, or an eigenvalue below zero.
_CORRELATION = 1e-6
# The relative difference allowed between a fitted value and the prediction of the same row.
_SAME_PREDICTION = 1e-7
# A central difference of a prediction steps by this share of a linear predictor,
_PREDICTOR_STEP = 1e-6
# which is taken to be at least so large.
_SMALLEST_PREDICTOR = 1e-3


def check_estimator(
    estimator: Estimator, formula: str, data: Any, **options: Unpack[Options]
) -> None:
    """Check that an estimator keeps the contract, on some data.

    The checks are: the covariance is symmetric and not negative; the order of the rows does not
    matter; weights act as repeated rows; an offset is added to the linear predictor; scores are
    the derivatives of the deviance, sum to zero and match their bread; leverages sum to the rank;
    the derivatives of predictions are right; the fitted rows are predicted as new rows are; chunks
    give the answer of memory; the estimate holds no rows; and a result survives pickling. One that
    needs something that the estimator does not declare is passed over.

    Parameters
    ----------
    estimator
        An object with a method ``fit(design)``, such as ``rf.ols(...).estimator``.
    formula : str
    data : DataFrame or dict
        In memory. A few hundred ordinary rows are best.
    **options
        Any of a model's keywords that the formula needs, such as ``env``.

    Raises
    ------
    Error
        Naming each check that does not hold.

    Examples
    --------
    >>> import regformula as rf
    >>> formula, penguins = "body_mass_g ~ bill_length_mm + sex", rf.datasets.load("penguins")
    >>> rf.check_estimator(rf.ols(formula, penguins).estimator, formula, penguins)
    """
    frame = pd.DataFrame(data) if isinstance(data, dict) else nw.from_native(data).to_pandas()
    with warnings.catch_warnings(action="ignore", category=RegressionWarning):
        trial = _Trial(estimator, formula, frame.reset_index(drop=True), options)
        if not (np.isfinite(trial.fit.params) & (_precision(trial.fit) > 0)).any():
            raise Error(
                f"{trial.fit.name} gives no finite estimate with a standard error on this data, "
                "so nothing can be checked. Correct it, or choose data with some noise."
            )
        faults = [
            f"- {name}: {fault}."
            for name, check in _CHECKS.items()
            if name not in trial.fit.estimate.exemptions and (fault := check(trial))
        ]
    if faults:
        raise Error("\n".join([f"{trial.fit.name} does not keep the contract:", *faults]))


class _Trial:
    """A fit, and the means to make it again in other ways."""

    def __init__(
        self, estimator: Estimator, formula: str, data: pd.DataFrame, options: Options
    ) -> None:
        self.estimator, self.formula, self.data, self.options = estimator, formula, data, options
        self.supports = set(getattr(estimator, "supports", ())) - set(options)
        self.result = self.again(data)
        self.fit = fit_of(self.result)
        self.random = np.random.default_rng(0)
        self.counts = self.random.integers(1, 4, len(data))

    def again(self, data: object, **options: Unpack[Options]) -> Result:
        return make_model(self.formula, data, self.estimator, self.options | options).fit()

    @cached
    def repeated(self) -> Result:
        return self.again(self.data.loc[self.data.index.repeat(self.counts)].reset_index(drop=True))

    @cached
    def weighted(self) -> Result:
        return self.again(self.data, var_weights=self.counts)

    @cached
    def counted(self) -> Result:
        return self.again(self.data, freq_weights=self.counts)

    def with_and_without_weights(self, check: Callable[[Fit], str]) -> str:
        if fault := check(self.fit):
            return fault
        if "weights" in self.supports:
            fault = check(fit_of(self.weighted))
        elif "freq_weights" in self.supports:
            fault = check(fit_of(self.counted))
        return f"with weights, {fault}" if fault else ""


def _precision(fit: Fit) -> Array:
    """Return the standard errors or, with no covariance, a small share of each estimate."""
    return fit.bse if fit.has_covariance else _WITHOUT_ERRORS * np.abs(fit.params)


def _difference(first: Result, second: Result, with_errors: bool = True) -> str:
    """Say where two fits differ, or return ""."""
    one, other = fit_of(first), fit_of(second)
    if not one.names.equals(other.names):
        return "the parameters have other names"
    allowed = _TOLERANCE * np.nan_to_num(_precision(one)) + _ROUNDING * np.nan_to_num(
        abs(one.params), posinf=0
    )
    pairs = {"estimate": (one.params, other.params), "standard error": (one.bse, other.bse)}
    for what, (ours, theirs) in list(pairs.items())[: 2 if with_errors else 1]:
        differs = ~np.isclose(ours, theirs, rtol=0, atol=allowed, equal_nan=True)
        if differs.any():
            i = int(differs.argmax())
            return f"the {what} of {one.names[i]} is {ours[i]:.6g}, and then {theirs[i]:.6g}"
    return ""


def _covariance(trial: _Trial) -> str:
    if not trial.fit.has_covariance:
        return ""
    cov = np.asarray(trial.fit.estimate.cov, dtype=float)
    known = cov.diagonal() > 0
    errors = np.sqrt(cov.diagonal()[known])
    correlations = cov[np.ix_(known, known)] / errors / errors[:, None]
    if not np.allclose(correlations, correlations.T, atol=_CORRELATION):
        return "it is not symmetric"
    if (cov.diagonal() < 0).any() or np.linalg.eigvalsh(correlations).min(
        initial=0
    ) < -_CORRELATION:
        return "it gives some combination a negative variance"
    return ""


def _row_order(trial: _Trial) -> str:
    shuffled = trial.data.iloc[trial.random.permutation(len(trial.data))]
    return _difference(trial.result, trial.again(shuffled))


def _frequency_weights(trial: _Trial) -> str:
    if "freq_weights" not in trial.supports:
        return ""
    if fault := _difference(trial.repeated, trial.counted):
        return fault
    for name in ("df_resid", "llf"):
        one, other = (fit_of(result).statistic(name) for result in (trial.repeated, trial.counted))
        if one is not None and abs(one - other) > _TOLERANCE:
            return f"{name} is {one:.6g}, and then {other:.6g}"
    return ""


def _weights(trial: _Trial) -> str:
    # How strong a penalty is chosen depends on the number of rows.
    if "weights" not in trial.supports or trial.fit.find(Penalised):
        return ""
    # Weights leave the number of rows as it is, so only the estimates are those of repeats.
    return _difference(trial.repeated, trial.weighted, with_errors=False)


def _offset(trial: _Trial) -> str:
    if "offset" not in trial.supports:
        return ""
    design, eta = trial.fit.design, fitted(trial.fit, "linear")[0]
    # An offset that is a multiple of a column must go into its coefficient, and change no more.
    column = design.in_raw_columns().dense()[:, -1]
    if not np.ptp(column) or not np.isfinite(eta).all():
        return ""
    offset = column * np.std(eta) / np.std(column) / 4
    given = pd.Series(offset, design.index).reindex(trial.data.index)
    change = fitted(fit_of(trial.again(trial.data, offset=given)), "linear")[0] - eta
    share = 1 - np.cov(change, offset)[0, 1] / np.var(offset, ddof=1)
    if abs(share - 1) > _OFFSET_LEFT:
        return f"it enters the fit times {round(share, 2) + 0.0:g}, not times 1"
    return ""


def _moved(fit: Fit, step: Array) -> Fit:
    return replace(fit, working=replace(fit.working, coef=fit.working.coef + step))


def _newton_step(fit: Fit, scores: Scores) -> Array:
    """Return the bread times the sum of the scores, less a penalty's gradient."""
    design, bases = scores.columns(fit)

    def total(block: Block) -> Array:
        return Stack(block, bases).tdot(np.atleast_2d(scores.weights(fit, block)))

    penalised = fit.find(Penalised)
    pull = penalised.penalty @ fit.working.coef if penalised else 0
    return np.asarray(scores.bread(fit) @ (design.reduce(total) - pull))


def _unit_steps(fit: Fit) -> Array:
    """Return uncorrelated steps of one standard error, in rows."""
    return np.asarray(fit.working.triangle.T * np.sqrt(fit.scale))


def _scores(fit: Fit) -> str:
    scores = fit.find(Scores)
    if scores is None or fit.is_perfect or not np.isfinite(fit.bse).any():
        return ""
    steps = _unit_steps(fit)
    if (left := np.abs(np.linalg.solve(steps.T, _newton_step(fit, scores))).max()) > _TOLERANCE:
        return f"they do not sum to zero at the estimate, but point {left:.2g} standard errors away"
    # After a small step away from the estimate, the bread times the scores leads back.
    # Stepping both ways cancels the scores' curvature, which in a nonlinear model may be large.
    from_below, from_above = (
        np.array([_newton_step(_moved(fit, move * step), scores) for step in steps])
        for move in (-_STEP, _STEP)
    )
    returns = (from_below - from_above) / (2 * _STEP)
    ratio = np.trace(np.linalg.solve(steps.T, returns.T)) / len(steps)
    if not 1 / _INFORMATION_RATIO < ratio < _INFORMATION_RATIO:
        return (
            f"their numeric gradient is {ratio:.3g} times the inverse of the bread, not 1. The "
            'bread is cov, over the statistic "scale" if there is one'
        )
    return ""


def _leverages(fit: Fit) -> str:
    if fit.find(Leverage) is None or fit.find(Scores) is None or fit.absorbs:
        return ""
    total = fit.design.reduce(
        lambda block: times(block.rows.frequencies, leverage(fit, block)).sum(), wide=True
    )
    effective = fit.estimate.effective_df
    rank = fit.working.main.rank if effective is None else float(np.sum(effective))
    if abs(total - rank) > _TOLERANCE * rank:
        return f"they sum to {total:.4g}, not to the {rank:.4g} columns"
    return ""


def _gradient(trial: _Trial) -> str:
    fit, profile = trial.fit, trial.fit.find(Profile)
    if profile is None or fit.is_perfect:
        return ""
    objective, steps = profile.objective(fit), _unit_steps(fit)
    # Away from the optimum, where any multiple of the true scores would be zero too.
    away = fit.working.coef + steps.sum(axis=0) / (2 * np.sqrt(len(steps)))
    for step in steps:
        below, here, above = (objective(away + side * _STEP * step) for side in (-1, 0, 1))
        if below and here and above:
            numeric = (above.deviance - below.deviance) / (2 * _STEP * fit.scale)
            given = -2 * here.score @ step / fit.scale
            if abs(numeric - given) > _TOLERANCE:
                return f"the scores give the deviance a slope of {given:.4g}, not {numeric:.4g}"
    return ""


def _prediction_derivatives(trial: _Trial) -> str:
    fit = trial.fit
    eta = fit.design.collect(fit.linear)[:, :100]
    eta = eta[:, np.isfinite(eta).all(axis=0)]
    # Each predictor moves by a small share of its own size, whatever its units.
    sizes = np.abs(eta).max(axis=1, initial=0).clip(min=_SMALLEST_PREDICTOR)
    steps = np.diag(_PREDICTOR_STEP * sizes)[:, :, None]
    for which, predictor in fit.predictors.items():
        gradient = predictor.gradient(eta)
        for k, step in enumerate(steps):
            rise = (predictor.values(eta + step) - predictor.values(eta - step)) / 2
            rounding = _ROUNDING * np.abs(predictor.values(eta)).max(initial=0)
            size = np.abs(rise).max(initial=0) + rounding
            if np.abs(gradient[:, k] * step[k] - rise).max(initial=0) > _TOLERANCE * size:
                return f"the gradient of {which!r} is not its numeric gradient"
    return ""


def _predictions(trial: _Trial) -> str:
    old = trial.result.predict()
    new = trial.result.predict(trial.data.loc[old.index])
    size = float(np.nanmax(np.abs(old.to_numpy())))
    if not np.isfinite(size):
        return "they are not finite, as with a wrong link"
    if np.allclose(old, new, rtol=_SAME_PREDICTION, atol=_ROUNDING * size, equal_nan=True):
        return ""
    return "the fitted values are not the predictions of the same rows given as new data"


def _chunks(trial: _Trial) -> str:
    def frames() -> Iterator[pd.DataFrame]:
        for rows in np.array_split(np.arange(len(trial.data)), 3):
            yield trial.data.iloc[rows]

    try:
        return _difference(trial.result, trial.again(frames))
    except DataError as error:
        # Refusing chunks by name is within the contract.
        return "" if "chunks" in str(error) else str(error).rstrip(".")


def _pickling(trial: _Trial) -> str:
    try:
        copy: Result = pickle.loads(pickle.dumps(trial.result))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        return f"{error}. Define classes and functions at the top level of a module"
    if str(copy.summary2()) != str(trial.result.summary2()):
        return "the summary changes"
    if not copy.predict(trial.data).equals(trial.result.predict(trial.data)):
        return "the predictions change"
    return ""


def _rows(trial: _Trial) -> str:
    try:
        small, large = (pickle.dumps(fit_of(r).estimate) for r in (trial.result, trial.repeated))
    except (pickle.PicklingError, AttributeError, TypeError):
        return ""  # The check of pickling reports it.
    added = trial.counts.sum() - len(trial.data)
    # An array of floats with a value for each row would take 8 bytes of each.
    if added >= 100 and len(large) - len(small) > 4 * added + 1000:
        return "the estimate grows with the rows. Read them from the fit, in a function"
    return ""


_CHECKS: dict[str, Callable[[_Trial], str]] = {
    "covariance": _covariance,
    "row order": _row_order,
    "frequency weights against repeats": _frequency_weights,
    "weights against repeats": _weights,
    "offset": _offset,
    "scores": lambda trial: trial.with_and_without_weights(_scores),
    "leverages": lambda trial: trial.with_and_without_weights(_leverages),
    "scores against numeric gradients": _gradient,
    "derivatives of predictions": _prediction_derivatives,
    "predictions against fitted values": _predictions,
    "chunks against memory": _chunks,
    "pickling": _pickling,
    "holding no rows": _rows,
}
