"""Build a fit's model again in statsmodels: from its formula, or else from its columns."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from regformula.compat.twins import Twin, rows_of
from regformula.core.fit import Fit
from regformula.data.values import Array, to_pandas
from regformula.design.rows import InMemory
from regformula.errors import Error, count, listing, warn
from regformula.inference.covariances.choice import with_covariance
from regformula.inference.covariances.sandwich import default_lags

# The difference, in standard errors, past which statsmodels' result is not the same fit.
_SAME = 1e-4
# Held while the filters of warnings are changed.
_FILTERS = threading.RLock()
# Values that patsy computes differ from ours by this share, from rounding.
_ROUNDING = 1e-12
# Its columns of a spline differ by a little more.
_SAME_COLUMN = 1e-9


@contextmanager
def quietly() -> Iterator[None]:
    """Silence statsmodels. Python's filters are global, so threads must take turns with them."""
    with _FILTERS, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


class Built(NamedTuple):
    """statsmodels' model, and the place in our design of each of its columns."""

    model: Any
    columns: Array


class Counterpart:
    """A fit's data in the form that its twin takes.

    Attributes
    ----------
    recipe : Recipe
        That of the given twin, or by default of the fit's own.
    used : ndarray
        Which of the fitted rows statsmodels gets: those that are not separated.
    """

    def __init__(self, fit: Fit, twin: Twin | None = None) -> None:
        instead = "Use the result's own methods, such as anova() and diagnostics(), or rf.compare."
        twin = twin or fit.require(Twin, "twin in statsmodels", instead)
        self.fit, self.rows = fit, rows_of(fit)
        with quietly():
            self.recipe = twin.recipe(fit)
        self.used = np.ones(self.rows.size, dtype=bool)
        if len(fit.working.predictors) == 1 and fit.working.is_separated:
            self.used = np.isfinite(fit.design.collect(fit.linear)[0])

    def covariance_arguments(self) -> dict[str, Any] | None:
        """Return what asks statsmodels for the fit's covariance, or None if it has no equal."""
        fit, rows, covariance = self.fit, self.rows, self.fit.covariance
        if covariance.is_own:
            return {}
        if covariance.name not in self.recipe.sandwiches:
            return None
        main = fit.working.main
        is_plain = not (main.absorbs or main.is_separated or rows.frequencies is not None)
        is_as_computed = covariance.unknown is None and not covariance.warnings
        if not (is_plain and is_as_computed):
            return None
        ours = ("cov_type", "use_t", "few_clusters")
        keywords = {k: v for k, v in covariance.options.items() if k not in ours}
        if covariance.name == "cluster":
            codes = [pd.factorize(way)[0] for way in rows.clusters]
            keywords["groups"] = codes[0] if len(codes) == 1 else np.column_stack(codes)
        if covariance.name == "HAC":
            keywords.setdefault("maxlags", default_lags(rows.size))
        return {"cov_type": covariance.name, "cov_kwds": keywords}

    def _arguments(self) -> dict[str, Any]:
        arguments = self.recipe.arguments
        return {k: v[self.used] if isinstance(v, np.ndarray) else v for k, v in arguments.items()}

    def on_arrays(self, response: Array, matrix: Array) -> Any:
        """Return statsmodels' model of any response and columns."""
        return self.recipe.model_class(response[self.used], matrix[self.used], **self._arguments())

    def on_columns(self) -> Built:
        """Return the model of our own columns that have an estimate, in our order."""
        design, main = self.fit.design, self.fit.working.main
        columns = design.basis.kept
        if main.absorbs:
            matrix = design.dot(np.linalg.inv(main.gradients[columns]))
        else:
            matrix = design.in_raw_columns().dense()[:, columns]
        index = design.index[self.used]
        response = pd.Series(self.recipe.response[self.used], index, name=design.schema.response)
        frame = pd.DataFrame(matrix[self.used], index, design.names)
        return Built(self.recipe.model_class(response, frame, **self._arguments()), columns)

    def from_formula(self, typed: str) -> Built | str:
        """Return the model that patsy builds if its design is ours, or else the reason why not."""
        import patsy

        fit, design, origin = self.fit, self.fit.design, self.fit.design.origin
        if len(design.names) < len(design.layout.names) or fit.absorbs:
            return "its formula interface does not have this model"
        # patsy runs a formula as Python, which is not safe for a stranger's or for odd names.
        if origin is None or not origin.scope.trusted or "`" in typed:
            return "this formula is not one to hand to patsy"
        frame, response = self.frame(), self.recipe.response
        environment = patsy.EvalEnvironment([origin.scope.names, {"np": np, "pd": pd}])
        expanded = str(replace(fit.schema.formula, removed=(), offsets=()))
        reason = "its formula interface cannot read this formula"
        for formula in dict.fromkeys([typed, expanded]):
            try:
                y, x = patsy.dmatrices(formula, frame, environment, return_type="dataframe")
            except Exception:  # It runs the caller's functions, which may raise anything.
                continue
            if not self._is_our_design(x):
                reason = "it builds another design from this formula, by a departure in the manual"
                continue
            if y.shape[1] > 1 or not np.allclose(y.iloc[:, 0], response, _ROUNDING, 0):
                # It reads labels and counts in its own way, so it gets our numbers for them.
                name = fit.schema.response if fit.schema.response.isidentifier() else "response"
                frame = frame.assign(**{name: response})
                formula = f"{name} ~{formula.split('~')[1]}"
            from_formula = self.recipe.model_class.from_formula
            model = from_formula(formula, frame, eval_env=environment, **self._arguments())
            return Built(model, pd.Index(design.names).get_indexer(x.columns))
        return reason

    def estimates(self, results: Any, columns: Array) -> tuple[Array, Array]:
        """Return statsmodels' parameters and their covariance in our places. The rest is NaN."""
        recipe, size = self.recipe, len(self.fit.working.params)
        further = np.arange(len(self.fit.design.layout.names), size)
        places = recipe.places(columns) if recipe.places else np.append(columns, further)
        params, cov = np.full(size, np.nan), np.full((size, size), np.nan)
        params[places], cov[np.ix_(places, places)] = leading_estimates(results, len(places))
        return recipe.convert(params, cov) if recipe.convert else (params, cov)

    def frame(self) -> pd.DataFrame:
        """Return the data's columns that the model uses, in the fitted rows."""
        design = self.fit.design
        head = design.compiled_from.head
        if head is None or not isinstance(design.table, InMemory):
            raise Error("statsmodels needs the data in memory.")
        frame = pd.DataFrame({k: to_pandas(v) for k, v in head.columns.items()})
        positions = design.table.rows.positions
        return (frame if positions is None else frame.iloc[positions]).set_axis(design.index)

    def _is_our_design(self, matrix: pd.DataFrame) -> bool:
        design = self.fit.design
        if sorted(matrix.columns) != sorted(design.names) or len(matrix) != self.rows.size:
            return False
        ours = design.in_raw_columns().dense()
        return bool(np.allclose(matrix[design.names], ours, _SAME_COLUMN, _ROUNDING))


def leading_estimates(results: Any, size: int) -> tuple[Array, Array]:
    """Return statsmodels' first parameters and their covariance. MixedLM's variances follow."""
    params, cov = np.ravel(results.params, order="F"), np.asarray(results.cov_params())
    return params[:size], cov[:size, :size]


def to_statsmodels(fit: Fit, formula: str) -> Any:
    """Return statsmodels' own results for a fit, under the same covariance."""
    counterpart = Counterpart(fit)
    with quietly():
        built = counterpart.from_formula(formula)
        model, columns = counterpart.on_columns() if isinstance(built, str) else built
        arguments = counterpart.covariance_arguments()
        results = counterpart.recipe.run(model, **(arguments or {}))
        is_plain = fit.working.jacobian is None and len(columns) == np.size(results.params)
        if arguments is None and is_plain:
            _adopt_covariance(results, fit, columns)
        params, cov = counterpart.estimates(results, columns)
    _warn_of_omissions(counterpart, columns)
    has_our_covariance = arguments is not None or is_plain
    bse = (fit if has_our_covariance else with_covariance(fit)).bse
    gaps = np.abs([params[fit.shown] - fit.params, np.sqrt(cov.diagonal())[fit.shown] - bse])
    if not has_our_covariance:
        warn(f"statsmodels lacks these {fit.covariance.name} errors, so it has classical ones.")
    elif np.ndim(fit.coefficients.df) and (arguments is None or fit.covariance.shares):
        warn(
            "statsmodels gives all tests the same degrees of freedom, so its p-values and "
            f"intervals are not this fit's {fit.covariance.name} ones. rf.compare keeps those."
        )
    tolerance = max(_SAME, 10.0 ** (2 - counterpart.recipe.digits))
    if (gaps > tolerance * bse).any() and not fit.is_perfect:
        warn("statsmodels' estimates or errors differ from this fit's. validate() shows where.")
    return results


def _warn_of_omissions(counterpart: Counterpart, columns: Array) -> None:
    """Name the columns and count the rows that statsmodels' model was not given."""
    fit, omissions = counterpart.fit, []
    names = fit.design.layout.names
    # The constant is no omission where absorbed factors, cuts or a baseline stand in for it.
    first = int(fit.design.layout.has_intercept and "Intercept" not in fit.names)
    if omitted := [names[i] for i in range(first, len(names)) if i not in columns]:
        omissions.append(f"the columns without a finite estimate ({listing(omitted, quote=False)})")
    if separated := np.count_nonzero(~counterpart.used):
        omissions.append(count(separated, "separated row"))
    if omissions:
        warn(
            f"statsmodels' model leaves out {' and '.join(omissions)}, and so does any other fit "
            "of it. For a penalised fit of all the data, make that model with statsmodels itself."
        )


def _adopt_covariance(results: Any, fit: Fit, columns: Array) -> None:
    """Give statsmodels' results a covariance that it cannot compute."""
    from statsmodels.tools.tools import maybe_unwrap_results

    inner, covariance = maybe_unwrap_results(results), fit.covariance
    everything = replace(fit, estimate=replace(fit.estimate, shown=None)).cov_params
    inner.cov_params_default = everything[np.ix_(columns, columns)]
    inner.cov_type, inner.df_resid_inference = covariance.name, covariance.df
    inner.cov_kwds = {"description": f"Standard errors are {covariance.description}."}
    # Its f_pvalue has this covariance's degrees of freedom only once fvalue has been asked for.
    if np.isfinite(inner.cov_params_default).all():
        getattr(inner, "fvalue", None)
