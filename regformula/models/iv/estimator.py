"""Instrumental variables: y = Xβ + ε, where the instruments Z are unrelated to ε but X may be.

The formula may have any package's spelling. β is found by two-stage least squares.

R² is 1 - SSR / TSS, as in AER and fixest. The residuals are not those of least squares, so it may
be negative, and the F of all slopes is Wald's and not a ratio of sums of squares.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Unpack

import numpy as np
import pandas as pd
from scipy.linalg import solve_triangular

from regformula.core.capabilities import (
    Cautions,
    Deviance,
    Lacks,
    Leverage,
    NewObservations,
    Profile,
    Residuals,
    Scores,
)
from regformula.core.derived import constant
from regformula.core.fit import ROW_OPTIONS, Covariance, Estimate, Fit
from regformula.core.quantities import ratio
from regformula.core.statistics import Label
from regformula.core.working import LinearPredictor, Working
from regformula.data.threads import own_threads
from regformula.data.values import Array
from regformula.design.basis import Basis
from regformula.design.binding import inputs_of
from regformula.design.block import Block, times
from regformula.design.design import Design
from regformula.design.request import Needs
from regformula.design.schema import Schema
from regformula.errors import FormulaError, choose, listing
from regformula.expressions.nodes import Apply, Kind, Node, spell_node, walk
from regformula.formula.algebra import DOT
from regformula.formula.parser import as_groups, parse, update
from regformula.formula.terms import Formula, Term, in_order, term_code, term_key, term_label
from regformula.inference.covariances.choice import AdjustedCovariance
from regformula.inference.diagnostics.assumptions import Diagnostics, RobustTest, Test
from regformula.inference.hypotheses.wald import slopes_are_zero
from regformula.inference.intervals import Intervals
from regformula.interface.functions import make_model, model_function
from regformula.interface.model import Model
from regformula.interface.options import Options
from regformula.models.iv import checks
from regformula.models.iv.checks import first_stage
from regformula.models.iv.two_stage import (
    INSTRUMENTS,
    TwoStages,
    redundant_instruments,
    solve,
)
from regformula.models.linear import least_squares
from regformula.models.linear.least_squares import STATISTICS, perfect_fit
from regformula.report.layout import METHOD, R_SQUAREDS, SummaryLayout

# The statistics that least squares defines in the same way.
_AS_IN_LEAST_SQUARES = "centered_tss uncentered_tss rsquared rsquared_adj scale mse_resid mse_total"
_NO_LIKELIHOOD = "Two-stage least squares has no likelihood. "
_CAPABILITIES = (
    NewObservations(),
    Residuals(
        {kind: least_squares.RESIDUALS[kind] for kind in ("response", "whitened", "pearson")}
    ),
    Lacks(Deviance, _NO_LIKELIHOOD + "Test terms with f_test() or anova()."),
    Lacks(Profile, _NO_LIKELIHOOD + 'Use conf_int(method="anderson-rubin").'),
    SummaryLayout(
        f"model response date nobs df_model df_resid {R_SQUAREDS} fvalue f_pvalue scale",
        left="response model method date time cov",
        right=f"nobs df_resid df_model {R_SQUAREDS} fvalue f_pvalue",
        title="Two-stage least squares",
        labels={**METHOD, "first_stage_f": Label("First-stage F", "%.2f", compared="%.2f")},
    ),
)
_SPELLINGS = (
    'Write "y ~ x | endogenous ~ z", with any absorbed factors between: '
    '"y ~ x | firm | endogenous ~ z".'
)


@model_function
def iv(formula: str, data: object, **options: Unpack[Options]) -> Model:
    """Make a linear model with instruments, fitted by two-stage least squares.

    These all instrument ``educ`` by ``nearc4``:

    - ``"lwage ~ exper | educ ~ nearc4"``, as in fixest. Absorbed factors go between the bars.
    - ``"lwage ~ educ + exper | nearc4 + exper"``, as in AER: all instruments follow the bar.
    - ``"lwage ~ exper + [educ ~ nearc4]"``, as in linearmodels.

    The result also has ``first_stage`` and ``conf_int(method="anderson-rubin")``. Weak
    instruments widen the standard errors, unless ``fit(weak_instruments="warn")`` keeps them.

    Parameters
    ----------
    formula, data
    **options

    Examples
    --------
    With one binary instrument, the slope is the ratio of two differences in means.

    >>> import regformula as rf
    >>> data = {"z": [0, 0, 0, 1, 1, 1], "x": [1, 2, 3, 7, 8, 9], "y": [1, 3, 2, 4, 6, 5]}
    >>> res = rf.iv("y ~ 1 | x ~ z", data).fit()
    >>> print(f"{res.params['x']:.2f} {res.first_stage['x'].params['z']:.2f}")
    0.50 6.00
    """
    return make_model(formula, data, TwoStageLeastSquares(), options)


@dataclass(frozen=True)
class TwoStageLeastSquares:
    """Two-stage least squares, with any absorbed factors projected out first."""

    supports = ROW_OPTIONS

    def needs(self, formula: Formula) -> Needs:
        """Return all regressors as the main formula, and all instruments as a part."""
        equations = [*formula.brackets, *(bar for bar in formula.bars if bar.left)]
        bars = [bar for bar in formula.bars if not bar.left]
        main = replace(formula, bars=(), brackets=())
        if len(equations) == 1 and len(bars) <= 1:
            # fixest's y ~ x | firm | e ~ z, and linearmodels' y ~ x + [e ~ z].
            needs = _with_equation(main, equations[0].left, equations[0])
            return replace(needs, absorbed=as_groups(bars[0]) if bars else ())
        if not equations and len(bars) == 1:
            # AER's y ~ x + e | x + z, or y ~ x + e | . - e + z.
            instruments = bars[0]
            if DOT in instruments.variables:
                regressors = Formula(None, main.terms)
                instruments = parse(update(regressors, str(instruments)))
            return _needs(main, replace(instruments, has_caret=bars[0].has_caret))
        if not equations and len(bars) == 2:
            # ivreg's y ~ x | e | z.
            return _with_equation(main, tuple(term for term in bars[0].terms if term), bars[1])
        problem = "has too many parts" if equations or bars else "has no instruments"
        raise FormulaError(f"The formula {problem}. {_SPELLINGS}")

    def fit(self, design: Design, weak_instruments: str = "widen") -> Estimate:
        """Estimate the coefficients."""
        choose("value for weak_instruments=", weak_instruments, ["widen", "warn"])
        _check_exogenous(design.schema)
        with own_threads(design.entries):
            design, stages = solve(design)
        columns, root = stages.columns, stages.root
        absorbed = columns.absorbed
        predictor = LinearPredictor(design.basis, null=columns.x.null, absorbed=absorbed)
        working = Working.of([predictor], stages.coef, root @ root.T, stages.scale, root)
        instrumented = _Instrumented(
            stages, weak_instruments == "widen" and len(stages.endogenous) == 1
        )
        return Estimate.of(
            working,
            stages.df_resid,
            name="2SLS",
            statistics={
                **_statistics(stages),
                "first_stage": instrumented.first_stages,
                "first_stage_f": instrumented.weakest_first_stage,
            },
            notes=_instrument_notes(stages),
            warnings=_warnings(stages),
            tables={"Check": instrumented.table} if stages.endogenous else {},
            capabilities=(
                instrumented,
                Cautions(instrumented.cautions),
                AdjustedCovariance(instrumented.covariance),
                Intervals({"anderson-rubin": partial(checks.interval, stages)}),
                *_CAPABILITIES,
            ),
            fitted_on=design if absorbed else None,
        )


def _statistics(stages: TwoStages) -> dict[str, object]:
    """Return the statistics of a solution, most as functions of its fit."""
    statistics: dict[str, object] = {k: STATISTICS[k] for k in _AS_IN_LEAST_SQUARES.split()}
    statistics |= {
        "method": "2SLS",
        "ssr": stages.ssr,
        **least_squares.f_statistics(slopes_are_zero),
    }
    if stages.columns.absorbed:
        within = 1 - ratio(stages.ssr, stages.columns.total)
        return statistics | {"ess": STATISTICS["ess"], "rsquared_within": within}
    return statistics | {"ess": partial(_ess, stages)}


def _ess(stages: TwoStages, fit: Fit) -> float:
    """Return TSS - SSR, where TSS is about the mean if the regressors span a constant."""
    x, total, level = stages.columns.x, stages.columns.total, fit.once(constant)
    if level is not None:
        level = solve_triangular(x.root, level)
        total -= (level @ x.effects) ** 2 / (level @ level)
    return total - stages.ssr


def _instrument_notes(stages: TwoStages) -> list[str]:
    if not stages.endogenous:
        return []
    x, z = stages.columns.x.basis, stages.columns.z.basis
    regressors = set(x.layout.names)
    excluded = [z.layout.names[i] for i in z.kept if z.layout.names[i] not in regressors]
    return [
        f"Instrumented: {listing(stages.endogenous, 12, quote=False)}. "
        f"Excluded instruments: {listing(excluded, 12, quote=False)}."
    ]


def _warnings(stages: TwoStages) -> list[str]:
    warnings = []
    if not stages.endogenous:
        warnings.append("The instruments span every regressor, so this is ordinary least squares.")
    if redundant := redundant_instruments(stages.columns):
        warnings.append(
            "Left out these instruments, which add nothing to the other terms: "
            f"{listing(redundant, quote=False)}."
        )
    if not stages.ssr:
        warnings.append(perfect_fit(stages.df_resid, is_constant=not stages.columns.total))
    return warnings


@dataclass(frozen=True, eq=False)
class _Instrumented(Scores, Leverage, Diagnostics):
    """The equations Σ w_i e_i x̂_i = 0, with x̂ the first-stage fitted values, and their checks."""

    stages: TwoStages
    widens: bool

    def weights(self, fit: Fit, block: Block) -> Array:
        return np.asarray(times(block.rows.weights, least_squares.block_residuals(fit, block)))

    def columns(self, fit: Fit) -> tuple[Design, Sequence[Basis]]:
        return fit.design, [self.stages.projected]

    def information(self, fit: Fit, block: Block) -> Array | None:
        return block.rows.weights

    def first_stages(self, fit: Fit) -> dict[str, Fit]:
        return {name: first_stage(fit, name) for name in self.stages.endogenous}

    def weakest_first_stage(self, fit: Fit) -> float | None:
        checks_of_each = fit.once(self._first_stage_tests).values()
        return float(np.min([c.statistic for c in checks_of_each])) if checks_of_each else None

    def cautions(self, fit: Fit) -> list[str]:
        return checks.weakness(self.stages, fit.once(self._first_stage_tests), self.widens)

    def covariance(self, fit: Fit) -> Covariance:
        if self.widens and checks.weak_regressors(fit.once(self._first_stage_tests)):
            return checks.widened(self.stages, fit)
        return fit.covariance

    def tests(self, fit: Fit, lags: int) -> dict[str, Test]:
        return {
            name: RobustTest(check.statistic, check.df_num, check.p_value, question)
            for name, question, check in fit.once(self._checks)
        }

    def table(self, fit: Fit) -> pd.DataFrame:
        rows = {}
        for name, _, check in fit.once(self._checks):
            df = f"{check.df_num:,}"
            if not np.isnan(check.df_denom):
                df += f", {check.df_denom:.10g}"
            rows[name] = (check.statistic, df, check.p_value)
        return pd.DataFrame(rows.values(), list(rows), ["Statistic", "df", "p-value"])

    def _first_stage_tests(self, fit: Fit) -> dict[str, checks.InstrumentTest]:
        return checks.first_stage_tests(self.stages, fit)

    def _checks(self, fit: Fit) -> list[tuple[str, str, checks.InstrumentTest]]:
        """Return each check that applies, with its name and the question that it asks."""
        found = [
            (f"First-stage F ({name})", f"Do the excluded instruments explain {name}?", check)
            for name, check in fit.once(self._first_stage_tests).items()
        ]
        if check := checks.wu_hausman(self.stages, fit):
            found.append(("Wu-Hausman", "Does least squares give other coefficients?", check))
        if check := checks.overidentification(self.stages, fit):
            name = "Sargan" if fit.covariance.name == "nonrobust" else "Hansen J"
            found.append((name, "Do the instruments contradict each other?", check))
        return found


def _with_equation(exogenous: Formula, endogenous: tuple[Term, ...], excluded: Formula) -> Needs:
    keys = {term_key(term) for term in endogenous}
    for terms, role in ((exogenous.terms, "exogenous"), (excluded.terms, "an instrument")):
        if both := [term for term in terms if term_key(term) in keys]:
            raise FormulaError(f"{term_label(both[0])} is both endogenous and {role}. {_SPELLINGS}")
    if DOT in excluded.variables:
        raise FormulaError(f"List the instruments, without '.'. {_SPELLINGS}")
    # The first part alone says whether there is an intercept.
    terms = (*exogenous.terms, *(term for term in excluded.terms if term))
    main = replace(exogenous, terms=in_order((*exogenous.terms, *endogenous)))
    return _needs(main, replace(excluded, terms=terms))


def _needs(main: Formula, instruments: Formula) -> Needs:
    if instruments.offsets:
        raise FormulaError("An offset() is no instrument. Put it among the regressors.")
    # With the exogenous terms first, it is a redundant instrument that is aliased.
    keys = {term_key(term) for term in main.terms}
    terms = sorted(instruments.terms, key=lambda term: term_key(term) not in keys)
    return Needs(main, parts={INSTRUMENTS: replace(instruments, terms=tuple(terms))})


def _check_exogenous(schema: Schema) -> None:
    """Refuse an exogenous term that is computed from an endogenous one, as ``m:e`` is from ``e``.

    A lag is a column of its own, and may be exogenous.
    """

    def columns(term: Term) -> set[str]:
        items = inputs_of(term, schema.variables, schema.inputs.atoms, schema.inputs.factors)
        return {name for item in items for name in item.node.columns if not _has_lag(item.node)}

    regressors = {term_key(term): term for term in schema.formula.terms if term}
    instruments = {term_key(term): term for term in schema.parts[INSTRUMENTS].terms if term}
    endogenous = [term for key, term in regressors.items() if key not in instruments]
    exogenous = [term for key, term in regressors.items() if key in instruments]
    excluded = [term for key, term in instruments.items() if key not in regressors]
    for source in endogenous:
        needed = columns(source)
        for term in exogenous:
            if needed and needed <= columns(term):
                raise FormulaError(_how_to_instrument(term, source, excluded))


def _has_lag(node: Node) -> bool:
    """Return whether a node holds a lag in pandas' spelling."""
    return any(
        isinstance(part, Apply)
        and part.function.kind is Kind.WHOLE
        and ".shift(" in spell_node(part)
        for part in walk(node)
    )


def _how_to_instrument(term: Term, source: Term, excluded: list[Term]) -> str:
    z = term_code(excluded[0]) if excluded else "z"
    others = [variable.code for variable in term if variable not in source]
    is_interaction = len(others) < len(term) and others
    further = ":".join([*others, z]) if is_interaction else f"I({z} ** 2)"
    e, code = term_code(source), term_code(term)
    return (
        f"{term_label(term)} is computed from {term_label(source)}, which is endogenous, so it "
        "cannot be exogenous. List it among the endogenous terms, with a further instrument, as "
        f'in "y ~ ... | {e} + {code} ~ {z} + {further}". If it truly is exogenous, store it as a '
        "column of the data."
    )
