"""One fit from those of several completed data sets.

The sets share their raw columns, but each fit has its own working columns. All are mapped to those
of one, the reference, and there combined by `regformula.core.rubin`. The pooled fit has no rows, so
whatever would need them is refused, and never answered from a single set.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from regformula.core import capabilities as can
from regformula.core.derived import DERIVED
from regformula.core.fit import Covariance, Estimate, Fit, Lacks
from regformula.core.rubin import Imputations, Rubin, by_rubins_rules, fits_of_sets, with_rows
from regformula.core.working import LinearPredictor, Working
from regformula.data.values import Array
from regformula.design.binding import Numeric
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.design.imputed import PooledRows
from regformula.errors import DataError, listing
from regformula.formula.terms import term_label
from regformula.inference.effects.grid import FittedData
from regformula.inference.survival import ProportionalHazards, SurvivalCurve, SurvivalCurves
from regformula.records import row_free

# The statistics that describe a fit and test nothing, so that their mean over the sets makes sense.
_AVERAGED = frozenset(
    "nobs df_model df_resid k_params scale rsquared rsquared_adj rsquared_within partial_rsquared "
    "prsquared concordance n_events response_mean curvatures".split()
)
# A pooled fit has no likelihood, even if the sets' happen to be equal.
_OF_LIKELIHOOD = frozenset("llf llnull llr llr_pvalue aic bic deviance null_deviance ssr".split())
# These statistics use only a fit's `wald`, so they can be computed for the pooled fit too.
_BY_WALD = frozenset(["fvalue", "f_pvalue"])
_FMI_NOTE = "FMI is the fraction of missing information. Measures of fit are means over the sets."
row_free("fmi")


def in_each_set(fit: Fit, change: Callable[[Fit], Fit]) -> Fit:
    """Apply a change to a fit or, if it is pooled, to each set's fit, and pool those again."""
    imputations = fit.find(Imputations)
    return pool([change(own) for own in imputations.fits]) if imputations else change(fit)


def pool(fits: Sequence[Fit]) -> Fit:
    """Return the fit that Rubin's rules make of several."""
    number = _reference(fits)
    reference, m = fits[number], len(fits)
    maps, origins = zip(*(_map(fit.working, reference.working) for fit in fits), strict=True)
    coefs = np.array([to @ fit.working.coef for to, fit in zip(maps, fits, strict=True)]) + origins
    deviations = coefs - coefs.mean(axis=0)
    between = (1 + 1 / m) * deviations.T @ deviations / (m - 1)
    within = _within(fits, maps, reference.covariance)
    covariance = replace(
        within,
        matrix=within.matrix + between,
        reserve=None if within.reserve is None else within.reserve + between,
        description=f"{within.description}, pooled over {m} imputations by Rubin's rules",
        degrees=Rubin(within, between, m, has_own_df=reference.covariance.degrees is not None),
        shares=reference.covariance.shares,
        is_wishart=reference.covariance.is_wishart,
    )
    working = _pooled_working(fits, reference, coefs.mean(axis=0), covariance.matrix)
    own = reference.design
    design = Design(PooledRows(own.table.tally), working.main.basis, own.origin, parts=own.parts)
    estimate = _pooled_estimate(Imputations(tuple(fits), number), working)
    return Fit(estimate, working, design, covariance, reference.estimator, reference.options)


def _reference(fits: Sequence[Fit]) -> int:
    """Return the index of the set whose fit lacks every parameter that any set's fit lacks.

    Only what all the sets estimate can be pooled, so the pooled fit takes that set's columns.
    """
    for fit in fits:
        fit.require_covariance("standard errors to pool")
        if not fit.names.equals(fits[0].names):
            odd = fit.names.symmetric_difference(fits[0].names)
            raise DataError(
                f"The sets' fits differ in their parameters ({listing(odd, 4)}), and so cannot be "
                "pooled. Fix whatever the model chooses from the data, such as a degree."
            )
    is_lost = ~np.isfinite([fit.working.params for fit in fits])
    is_aliased = np.zeros_like(is_lost)
    for own, fit in zip(is_aliased, fits, strict=True):
        own[fit.working.aliased] = True
    lacks = np.hstack([is_lost, is_aliased])
    candidates = (lacks == lacks.any(axis=0)).all(axis=1)
    if not candidates.any():
        varies = (lacks != lacks[0]).reshape(2 * len(fits), -1).sum(axis=0) > 0
        raise DataError(
            f"The sets differ in which of {listing(fits[0].names[varies[fits[0].shown]])} have no "
            "estimate, as with empty or separated cells. Merge the rare levels, or drop the term."
        )
    return int(candidates.argmax())


def _map(working: Working, reference: Working) -> tuple[Array, Array]:
    """Return M and c such that M θ + c are one set's coefficients in the reference's columns."""
    pairs = zip(working.predictors, reference.predictors, strict=True)
    maps, origins = zip(*(_map_of_predictor(*pair) for pair in pairs), strict=True)
    return block_diag(*maps), np.concatenate(origins)


def _map_of_predictor(own: LinearPredictor, reference: LinearPredictor) -> tuple[Array, Array]:
    """Return M and c for one linear predictor, by way of shifted columns, which lose no digits."""
    source, target = own.basis, reference.basis
    identity, width = np.eye(len(target.layout.names)), len(target.kept)
    # The last column carries c: the sets may have subtracted different numbers from the response.
    constant = identity[:, :1].sum(axis=1) * (source.shift.response - target.shift.response)
    shifted = np.column_stack([source.to_shifted(np.eye(len(source.kept))), constant])
    to_raw = target.shift.to_raw(identity)
    shifted += np.linalg.solve(to_raw, (source.shift.to_raw(identity) - to_raw) @ shifted)
    # A column that only the reference leaves out is expressed by the others, as in its rows.
    columns, rows = target.to_shifted(np.eye(width)), target.kept
    for null in filter(None, (reference.null, reference.separating)):
        is_new = ~np.isin(null.columns, rows)
        columns = np.hstack([columns, null.vectors[:, is_new]])
        rows = np.concatenate([rows, null.columns[is_new]])
    solved = np.linalg.solve(columns[rows], shifted[rows])[:width]
    return solved[:, :-1], solved[:, -1]


def _within(fits: Sequence[Fit], maps: Sequence[Array], reference: Covariance) -> Covariance:
    """Return Ū, the mean of the sets' covariances. It lacks a variance wherever any set does."""
    pairs = [(to, fit.covariance) for to, fit in zip(maps, fits, strict=True)]
    matrices = [to @ own.matrix @ to.T for to, own in pairs]
    reserves = [to @ own.reserve @ to.T for to, own in pairs if own.reserve is not None]
    floors = [np.square(to) @ own.floor for to, own in pairs if own.floor is not None]
    unknown = [to @ own.unknown for to, own in pairs if own.unknown is not None]
    unbounded = [to @ own.unbounded for to, own in pairs if own.unbounded is not None]
    is_normal = reference.options.get("use_t") is False
    return replace(
        reference,
        matrix=np.mean(matrices, axis=0),
        reserve=np.mean(reserves, axis=0) if reserves else None,
        floor=np.max(floors, axis=0) if floors else None,
        unknown=np.hstack(unknown) if unknown else None,
        unbounded=unbounded[0] if unbounded else None,
        df=np.inf if is_normal else float(np.mean([own.df for _, own in pairs])),
        use_t=True,
        is_own=False,
        degrees=None,
        shares=(),
        warnings=(),
    )


def _pooled_working(fits: Sequence[Fit], reference: Fit, coef: Array, cov: Array) -> Working:
    workings, own = [fit.working for fit in fits], reference.working
    main = _with_mean_effects(fits, reference) if reference.absorbs else own.main
    scale = float(np.mean([working.scale for working in workings]))
    pooled = Working.of((main, *own.predictors[1:]), coef, cov / (scale or 1.0), scale)
    if own.jacobian is None:
        return pooled
    with np.errstate(invalid="ignore"):
        params = np.mean([working.params for working in workings], axis=0)
    jacobians = [working.jacobian for working in workings if working.jacobian is not None]
    return pooled.reported_as(params, np.mean(jacobians, axis=0))


def _with_mean_effects(fits: Sequence[Fit], reference: Fit) -> LinearPredictor:
    """Return the main predictor with the sets' mean absorbed effects: NaN unless all have them."""

    def levels(fit: Fit) -> list[list[Any]]:
        absorbed = fit.working.main.absorbed
        assert absorbed is not None
        labels = [fit.schema.levels[item] for item in fit.schema.inputs.absorbed]
        keys = [cells.keys for cells in absorbed.cells if cells.keys is not None]
        return [each.tolist() for each in (*labels, *keys, *absorbed.used)]

    main = reference.working.for_new_rows.main
    effects = [table.copy() for table in main.basis.effects]
    is_shared = all(levels(fit) == levels(reference) for fit in fits)
    for k, table in enumerate(effects):
        each = [fit.working.for_new_rows.main.basis.effects[k][:, -1] for fit in fits]
        table[:, -1] = np.mean(each, axis=0) if is_shared else np.nan
    return replace(main, basis=replace(main.basis, effects=tuple(effects)))


def _pooled_estimate(imputations: Imputations, working: Working) -> Estimate:
    """Return the reference's estimate with pooled numbers, and without what needs rows."""
    fits, reference = imputations.fits, imputations.fits[imputations.reference]
    own, refusal = reference.estimate, str(PooledRows(reference.design.table.tally).refusal())
    statistics: dict[str, Any] = {
        name: partial(_statistic, name) for name in (*DERIVED, *own.statistics)
    }
    statistics |= {k: how for k, how in own.statistics.items() if k in _BY_WALD and callable(how)}
    kept = [
        item
        for item in own.capabilities
        if item.describes_model
        or isinstance(item, ProportionalHazards)
        or type(item) is can.NewObservations
    ]
    kinds = dict.fromkeys(kind for item in own.capabilities for kind in type(item).__mro__)
    lacks = [Lacks(kind, refusal) for kind in kinds if issubclass(kind, can.Capability)]
    if curves := reference.find(SurvivalCurves):
        kept.append(_PooledCurves(curves.is_stepped))

    notes = [note for note in own.notes if all(note in fit.estimate.notes for fit in fits)]
    notes.append(_FMI_NOTE)
    if len({fit.design.nobs for fit in fits}) > 1:
        notes.append("The sets differ in which rows were fitted.")
    tables = {}
    if reference.find(can.GroupEffects):
        tables["Random effects"] = _mean_variances
    elif own.tables:
        notes.append("The summary of each set, such as imputations[0], has further tables.")
    return replace(
        own,
        params=working.params,
        cov=working.cov,
        working=working,
        df_resid=float(np.mean([fit.df_resid for fit in fits])),
        use_t=True,
        name=reference.name,
        statistics={**statistics, "fmi": _fmi},
        notes=notes,
        warnings=_warnings(fits),
        tables=tables,
        capabilities=[imputations, *kept, *lacks],
    )


@dataclass(frozen=True)
class _PooledCurves(SurvivalCurves):
    """Rubin's rules for log(-log S), whose estimates are nearer to normal than those of S."""

    is_stepped: bool = False

    def curve(
        self, fit: Fit, row: Block, times: Array | None, alpha: float, skew: bool = True
    ) -> SurvivalCurve:
        """Return the curve of one row, by default at the times of the reference's."""
        fits, reference = fits_of_sets(fit), with_rows(fit)
        for name, labels in reference.schema.groups.items():
            if not all(own.schema.groups[name].equals(labels) for own in fits):
                raise DataError(f"The sets differ in their {name}, so their curves do not pool.")

        def of_set(own: Fit, at: Array | None) -> SurvivalCurve:
            model = own.require(SurvivalCurves, "survival curves")
            return model.curve(own, Block(row.rows, own.design.basis), at, alpha, skew)

        times = of_set(reference, None).time if times is None else times
        _, survival, se, *_ = np.stack([of_set(own, times) for own in fits], axis=1)
        with np.errstate(all="ignore"):
            hazards = -np.log(survival)
            logs, within = np.log(hazards), np.square(se / survival / hazards)
            log_hazard = by_rubins_rules(logs.mean(axis=0), logs, within, fit.covariance.df)
            hazard = np.exp(log_hazard.values)
            upper, lower = np.exp(-np.exp(log_hazard.intervals(alpha))).T
            pooled = [np.exp(-hazard), log_hazard.errors * np.exp(-hazard) * hazard, lower, upper]
        # Before a set's first event S is 1, and log(-log S) is infinite. There S itself is pooled.
        plain = by_rubins_rules(survival.mean(axis=0), survival, se**2, fit.covariance.df)
        at_limit = [plain.values, plain.errors, *plain.intervals(alpha).clip(0, 1).T]
        return SurvivalCurve(times, *np.where(np.isfinite(logs).all(axis=0), pooled, at_limit))


def _warnings(fits: Sequence[Fit]) -> list[str]:
    """Return each set's warnings once."""
    counts = Counter(warning for fit in fits for warning in fit.warnings)
    return [
        warning if times >= len(fits) else f"In {times} of {len(fits)} sets: {warning}"
        for warning, times in counts.items()
    ]


def with_dilution_noted(fit: Fit, imputed: frozenset[str]) -> Fit:
    """Return a pooled fit that warns of the interactions and curves that the imputations lack."""
    data, response = FittedData(with_rows(fit), "Pooling"), fit.schema.inputs.response
    diluted = []
    for term in data.terms:
        columns = {name for variable in term for name in data.columns_of(variable.label)}
        is_imputed = imputed & columns.union(response.node.columns if response else ())
        if is_imputed and (len(term) > 1 or any(_is_curve(fit, v.label) for v in term)):
            diluted.append(term_label(term))
    if not diluted:
        return fit
    terms = listing(diluted, 4, quote=False)
    warning = (
        f"rf.impute used only straight main effects, which pulls {terms} towards zero. For an "
        "interaction with a complete factor, impute each of its groups apart, and join the sets in "
        "an rf.Imputed. That also takes the sets of R's smcfcs, which imputes under the model."
    )
    return replace(fit, estimate=replace(fit.estimate, warnings=[*fit.estimate.warnings, warning]))


def _is_curve(fit: Fit, label: str) -> bool:
    """Return whether a variable is a basis of several columns, or a power or a product."""
    bound = fit.schema.variables[label]
    if not isinstance(bound, Numeric):
        return False
    return sum(power for monomial in bound.monomials for _, power in monomial) > 1


def _statistic(name: str, fit: Fit) -> Any:
    """Return a statistic's value if the sets agree, its mean if it is `_AVERAGED`, or None."""
    first, *others = fits_of_sets(fit)
    value = None if name in _OF_LIKELIHOOD else first.statistic(name)
    if np.isscalar(value) and all(other.statistic(name) == value for other in others):
        return value
    if value is not None and name in _AVERAGED:
        return np.mean([own.statistic(name) for own in (first, *others)], axis=0)
    return None


def _fmi(fit: Fit) -> pd.Series:
    """Return each parameter's λ + (1 - λ) 2 / (df + 3), which allows for a finite m."""
    rubin = fit.covariance.degrees
    assert isinstance(rubin, Rubin)
    share = np.where(np.isfinite(fit.bse), rubin.shares(fit.gradients), np.nan)
    return pd.Series(share + (1 - share) * 2 / (fit.coefficients.df + 3), fit.names)


def _mean_variances(fit: Fit) -> pd.DataFrame:
    fits = fits_of_sets(fit)
    mean = sum(can.group_effects(own).variances(own) for own in fits) / len(fits)
    table = pd.DataFrame(mean)
    table.index = [" ".join(map(str, label)).strip() for label in table.index]
    return table.astype(object).where(table.notna(), None)
