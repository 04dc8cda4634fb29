"""The Model: a formula, its data and an estimator."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from regformula.compat.methods import (
    MODEL_ATTRIBUTES,
    check_reader,
    model_attribute,
    model_of_arrays,
)
from regformula.core.fit import ROW_OPTIONS, Estimator, Fit
from regformula.data.sharing import already_checked
from regformula.data.source import Source
from regformula.data.values import Array
from regformula.design.design import Design, Origin
from regformula.design.request import Request, expand
from regformula.design.rows import InMemory
from regformula.errors import Error, warn
from regformula.expressions.scope import Scope
from regformula.formula import parser
from regformula.formula.terms import Variable
from regformula.inference.covariances.choice import (
    adjusted,
    choose_type,
    default_type,
    with_covariance,
)
from regformula.inference.covariances.survey import as_sample
from regformula.interface.by_group import Results, fit_by
from regformula.interface.options import compile_for, with_clusters
from regformula.interface.result import Result


class Model:
    """A formula compiled on its data, ready to fit. Make one with `ols`, `logit` and the like.

    Attributes
    ----------
    formula : str
        The formula as it was typed.
    estimator
        What fits it.
    """

    _fit: Fit | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Make a model; or, given arrays, statsmodels' own, as its tools do to refit one."""
        if args and not isinstance(args[0], str):
            return model_of_arrays(*args, **kwargs)
        return super().__new__(cls)

    def __init__(
        self,
        formula: str,
        request: Request,
        source: Source,
        scope: Scope,
        estimator: Estimator,
    ) -> None:
        self.formula, self.estimator = formula, estimator
        self._request = request
        self._design = self._shown = compile_for(estimator, formula, request, source, scope)

    def fit(
        self,
        *,
        cov_type: str | None = None,
        cov_kwds: Mapping[str, Any] | None = None,
        cluster: Any = None,
        use_t: bool | None = None,
        disp: Any = None,
        **options: Any,
    ) -> Result:
        """Estimate the model.

        Parameters
        ----------
        cov_type : str, optional
            The covariance of the coefficients: "nonrobust", "HC0" to "HC3", "cluster", "CR2",
            "CR3", "HAC", "hac-panel", "hac-groupsum", "bootstrap", or "survey", which is the
            default with sampling weights.
        cov_kwds : dict, optional
            ``groups`` for clusters; ``maxlags`` for HAC; ``use_correction`` for both; ``reps``,
            ``seed`` and ``progress`` for the bootstrap. ``few_clusters=False`` gives the usual
            tests even where too few clusters bear on a quantity for them to hold their level.
        cluster : str, array or a list of two, optional
            Cluster the errors, or the bootstrap, by these.
        use_t : bool, optional
            Use the t distribution (True) or the normal (False) instead of the default.
        disp
            Accepted for statsmodels' sake. A fit never prints.
        **options
            For the estimator. A GLM takes ``method="firth"``, ``maxiter`` and ``tol``.

        Returns
        -------
        Result
        """
        design, keywords = self._design, dict(cov_kwds or {})
        if "groups" in keywords and cluster is not None:
            raise Error("Give the clusters once: as cluster=, or as groups in cov_kwds.")
        cluster = keywords.pop("groups", cluster)
        own_types = (
            set(getattr(self.estimator, "supports", ())) - ROW_OPTIONS - {"absorbed", "penalties"}
        )
        is_clustered = cluster is not None or bool(design.schema.inputs.clusters)
        is_chosen = is_clustered or cov_type is not None
        asks_for_errors = cov_type is not None or use_t is not None or bool(keywords)
        cov_type = choose_type(cov_type, keywords, is_clustered, own_types)
        if cov_type in own_types:
            options |= {"cov_type": cov_type} | ({"cov_kwds": keywords} if keywords else {})
        design.check_unchanged()
        with already_checked():
            if cluster is not None:
                design = self._clustered(cluster)
            fit = as_sample(Fit.of(self.estimator, design, **options))
            if not is_chosen:
                cov_type = default_type(fit)
            given = {"cov_type": cov_type, "cov_kwds": keywords, "cluster": cluster, "use_t": use_t}
            if fit.has_covariance or asks_for_errors:
                fit = adjusted(with_covariance(fit, cov_type, use_t, **keywords))
            else:
                given = {"cluster": cluster}
        for warning in fit.warnings:
            warn(warning)
        result = Result(self.showing(fit), fit, {**options, **given})
        if not isinstance(fit.design.table, InMemory):
            # The summary's statistics are gathered now, so that printing never reads the data.
            result.summary2()
        return result

    def _clustered(self, cluster: Any) -> Design:
        """Return the design with clusters. They may have gaps, so the rows are chosen again."""
        origin = self._design.compiled_from
        request, source = with_clusters(origin.request, origin.source, self._design.table, cluster)
        return Design.compile(request, source, origin.scope)

    @classmethod
    def _loaded(cls, formula: str, fit: Fit) -> Model:
        """Return the model of a loaded fit, which has nothing left to compile."""
        model: Model = cls.__new__(cls)
        model.formula, model.estimator = formula, fit.estimator
        model._request, model._design = Request(fit.schema.formula), fit.design
        return model.showing(fit)

    def showing(self, fit: Fit) -> Model:
        """Return a copy whose `endog`, `exog` and names are those of a fit's own rows."""
        fitted = copy.copy(self)
        fitted._shown, fitted._fit = fit.design, fit
        return fitted

    def fit_by(self, by: Any, **options: Any) -> Results:
        """Fit each group of rows on its own.

        Parameters
        ----------
        by : str, list of str or array_like
            The columns whose values make the groups, or a label for each row.
        **options
            As for `fit`.

        Returns
        -------
        Results
            A mapping from each label to the `Result` of that group alone, with ``tidy()`` and
            ``glance()`` for all. A group that cannot be fitted is in its ``failures``.
        """
        return fit_by(self, self._design, by, options)

    def update(self, change: str) -> Model:
        """Return the model with another formula, in which ``.`` stands for the present side."""
        return self._with_formula(parser.update(replace(self._request.formula, removed=()), change))

    def _with_formula(self, text: str) -> Model:
        origin = self._design.compiled_from
        request = replace(self._request, formula=expand(text, origin.source))
        return Model(text, request, origin.source, origin.scope.reopened(), self.estimator)

    def _restricted(self, subset: Variable, origin: Origin, design: Design | None) -> Model:
        """Return the model of another subset, which is compiled unless its design is given."""
        request = replace(self._request, subset=subset).weighted_like(origin.request)
        if design is None:
            return Model(self.formula, request, origin.source, origin.scope, self.estimator)
        origin = replace(origin, request=replace(origin.request, subset=subset))
        model = copy.copy(self)
        model._request, model._fit = request, None
        model._design = model._shown = replace(design, origin=origin)
        return model

    def _estimated(self, **options: Any) -> Fit:
        """Return the fit under the estimator's own covariance, with no warnings."""
        return as_sample(Fit.of(self.estimator, self._design, **options))

    @property
    def endog(self) -> Array:
        """The response in the fitted rows."""
        return self._shown.response

    @property
    def exog(self) -> Array:
        """The design matrix, dummies and all."""
        if self._fit is not None:
            check_reader(self._fit, "exog")
        return self._shown.with_layout(self._shown.layout).dense()[:, self._first_column :]

    @property
    def nobs(self) -> float:
        """The number of rows to fit."""
        return float(self._shown.nobs)

    @property
    def endog_names(self) -> str:
        """The name of the response."""
        return self._shown.schema.response

    @property
    def exog_names(self) -> list[str]:
        """The names of the columns of `exog`."""
        return self._shown.layout.names[self._first_column :]

    @property
    def _first_column(self) -> int:
        """1 if absorbed factors have taken the intercept's place."""
        return int(bool(self._shown.schema.formula.absorbed) and self._shown.layout.has_intercept)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name == "fit_regularized":
                raise AttributeError(
                    "For a penalised fit use rf.lasso(formula, data, l1_ratio=1).fit(penalty=0.1), "
                    "or rf.ridge. Their penalty is on the standardised columns. For statsmodels' "
                    "own, use fit().to_statsmodels().model.fit_regularized()."
                )
            if name not in MODEL_ATTRIBUTES:
                return object.__getattribute__(self, name)
            if self._fit is None:
                self._fit = self._estimated()
            return model_attribute(self._fit, name)

    def __repr__(self) -> str:
        return f"<Model {self.formula!r}: call .fit() to estimate it>"
