"""What the model functions share: making a Model, and the help on their common keywords."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

from regformula.core.fit import Estimator
from regformula.data.opening import open_source
from regformula.data.reader import Reader
from regformula.data.source import Source
from regformula.design.request import expand
from regformula.expressions.scope import Scope
from regformula.formula.several import several
from regformula.interface.model import Model, Models
from regformula.interface.options import Options, as_groups, make_request
from regformula.interface.specification import Specification

F = TypeVar("F", bound=Callable[..., Model])

_FORMULA_AND_DATA = """\
formula : str
    Such as ``"y ~ x + C(g)"``, in R's or patsy's spelling. With fixest's ``c(y1, y2) ~ csw(a, b)``,
    ``fit`` returns a mapping of results.
data : table, dict, path or query
    A pandas, Polars or PyArrow table or a dict of arrays; the path of a file, a folder or a glob;
    a Polars LazyFrame, a DuckDB relation or a Dask DataFrame; or a function that returns an
    iterator of frames. An `Imputed` gives a pooled fit.
"""
_OPTIONS = """\
weights : str or array_like, optional
    For a measured response, inverse variances; for a proportion, its trials; for a rate, its
    exposure. For 0s and 1s, labels, counts and censored values, fractions are
    ``sampling_weights``, and whole numbers are refused, since they may be repeats. Rows of weight
    0 are not counted. Like the keywords down to ``subset``, it takes a column's name, an
    expression, an array, or a Series, which is matched by label.
var_weights : str or array_like, optional
    Inverse variances, whatever the response, as in statsmodels.
freq_weights : str or array_like, optional
    How many times each row counts.
sampling_weights : str or array_like, optional
    Inverse probabilities, as in a survey. Their scale changes nothing, standard errors are
    robust, and averages are weighted.
survey : Survey, optional
    A survey's weights with its strata and clusters, or with its replicate weights. ``subset`` and
    dropped rows then make a domain.
offset, exposure : str or array_like, optional
    Added to the linear predictor; the exposure as its logarithm.
subset : str or array_like, optional
    Which rows to use, as booleans or as labels.
panel : (unit, time) or time, optional
    The columns that place each row. The formula can then use ``l(x)``, ``f(x)`` and ``d(x)`` for
    lags, leads and differences, as in ``l(x, 1:3)``, and HAC errors go by time, not by position.
singletons : {"drop", "keep"}, optional
    Rows that are alone in a level of an absorbed factor are dropped by default. Kept, they change
    no coefficient, but count as rows and clusters, and their levels can be predicted.
missing : {"drop", "raise"}
    What to do with rows that have a missing value.
env : dict, optional
    The functions and constants that the formula may use, instead of the caller's. Beyond it, only
    listed pure functions are then reachable.
"""
_DEFAULTS = {"missing": "drop"}


def make_model(formula: str, data: object, estimator: Estimator, options: Options) -> Model:
    """Return the model of a formula on its data, or the `Models` if it stands for several."""
    if formulas := several(formula):
        # Typed as one model, so that ordinary formulas need no check by those who use types.
        return cast(Model, Models({f: make_model(f, data, estimator, options) for f in formulas}))
    subset = options.get("subset")
    source = open_source(data, f"{formula} {subset}" if isinstance(subset, str) else formula)
    request, source = make_request(expand(formula, source), source, options)
    scope = Scope.of(options.get("env"))
    return Model(Specification.compile(formula, estimator, request, source, scope))


def expect_clusters(source: Source, clusters: Sequence[str]) -> None:
    """Have a file or a query read the columns of some clusters along with the model's."""
    if isinstance(source, Reader):
        terms = [term for text in clusters for term in as_groups("cluster", text, source)[0]]
        labels = [variable.label for term in terms for variable in term]
        source.clusters = [label for label in labels if label in source]


def model_function(function: F) -> F:
    """Write out a model function's common parameters, so that ``help`` shows them.

    In its signature ``**options`` becomes the keywords of `Options`. In its docstring, the lines
    ``formula, data`` and ``**options`` become their descriptions.
    """
    signature = inspect.signature(function)
    own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    keyword = inspect.Parameter.KEYWORD_ONLY
    common = [
        inspect.Parameter(name, keyword, default=_DEFAULTS.get(name))
        for name in Options.__annotations__
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*own, *common])
    text = inspect.cleandoc(function.__doc__ or "") + "\n"
    text = text.replace("\nformula, data\n", f"\n{_FORMULA_AND_DATA}")
    function.__doc__ = textwrap.dedent(text.replace("\n**options\n", f"\n{_OPTIONS}"))
    return function
