"""Likelihood-ratio tests between mixed models, or of one against a model without random effects.

REML is the likelihood of the residuals from the fixed effects, so its values can be compared only
where those are the same. Otherwise the models are fitted again by ML. Mixed GLMs are fitted again
if they differ in their quadrature.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import special

from regformula.core.capabilities import Comparisons
from regformula.core.fit import Fit
from regformula.data.codes import is_nested
from regformula.data.values import Array
from regformula.design.design import Design
from regformula.design.rows import NoRows
from regformula.errors import Error, listing, warn
from regformula.inference.annotated import AnnotatedFrame
from regformula.inference.hypotheses.nesting import check_nested, same_rows
from regformula.models.mixed.effects import effects_in
from regformula.models.mixed.parameters import Parameters
from regformula.models.mixed.residual.fitted import ResidualCovariance
from regformula.models.mixed.residual.terms import ResidualTerms
from regformula.models.mixed.structure import premultiplied
from regformula.models.mixed.terms import RandomDesign
from regformula.records import record

# The share of a probe that a larger model may leave unexplained by rounding alone.
_ROUNDING = 1e-7
# With this many points, the error of a likelihood is small beside AIC's penalty.
_ACCURATE_POINTS = 11
_REFITTED = (
    "The models were fitted again by ML, since REML likelihoods compare only between REML fits "
    "with the same fixed effects."
)


@record("mixed.comparisons")
@dataclass(frozen=True)
class LikelihoodRatios(Comparisons):
    """Compares mixed models by their likelihoods."""

    def table(self, fits: Sequence[Fit]) -> pd.DataFrame:
        """Return each fit's likelihood, and its ratio to the one before it."""
        for pair in itertools.pairwise(fits):
            _check_nested(*sorted(pair, key=_parameters))
        fits, of_points = _with_same_points(fits)
        is_refitted = not _likelihoods_compare(fits)
        if is_refitted:
            warn(_REFITTED)
            fits = [_by_ml(fit) for fit in fits]
        counts = np.array([_parameters(fit) for fit in fits], dtype=float)
        llf = np.array([fit.statistic("llf") for fit in fits], dtype=float)
        df = np.diff(counts, prepend=counts[0])
        gains = np.maximum(2 * np.diff(llf, prepend=llf[0]) * np.sign(df), 0)
        chi2 = np.where(df == 0, np.nan, gains)
        table = {
            "k_params": counts,
            "aic": 2 * counts - 2 * llf,
            "bic": np.log(fits[0].design.nobs) * counts - 2 * llf,
            "llf": llf,
            "deviance": -2 * llf,
            "df_diff": np.abs(df),
            "chi2": chi2,
            "Pr(>Chisq)": special.chdtrc(np.abs(df), chi2),
        }
        method = "REML" if fits[0].statistic("reml") else "ML"
        notes = [
            _REFITTED if is_refitted else f"The likelihoods are those of {method}.",
            *of_points,
        ]
        if len({(tuple(fit.design.parts), fit.statistic("family_name")) for fit in fits}) > 1:
            notes.append("A variance cannot be below 0, so the p-value of one is on the high side.")
        return AnnotatedFrame.of(pd.DataFrame(table), notes, method=method)

    def for_other_terms(self, fit: Fit) -> Fit:
        """Return the fit by a criterion that the fixed terms do not choose or shift.

        That rules out REML, and a default that takes Laplace's approximation for some models only.
        """
        is_chosen = fit.statistic("points") and fit.options.get("points") is None
        if is_chosen and _has_quadrature(fit):
            return _with_points(fit, max(fit.statistic("points"), _ACCURATE_POINTS))
        return _by_ml(fit)

    def notes(self, fits: Sequence[Fit]) -> list[str]:
        """Say if the likelihoods that are shown do not compare."""
        if len(points := _points(fits)) > 1:
            return [
                f"The likelihoods are approximated with different numbers of points "
                f"({listing(points)}), so they, AIC and BIC compare only roughly. Use rf.anova, or "
                "fit all with the same points=."
            ]
        rule = (
            "REML likelihoods, and their AIC and BIC, compare only between REML fits with the same "
            "fixed effects"
        )
        is_loaded = any(isinstance(fit.design.table, NoRows) for fit in fits)
        if is_loaded and all(fit.statistic("reml") for fit in fits):
            return [f"{rule}, which cannot be checked without the rows."]
        if _likelihoods_compare(fits):
            return []
        return [f"{rule}, so these do not. Use fit(reml=False), or rf.anova."]


def _parameters(fit: Fit) -> int:
    """Count the parameters. Unlike a mixed model, least squares leaves out its σ²."""
    lacks_scale = fit.find(LikelihoodRatios) is None and fit.covariance.use_t
    return int(fit.statistic("k_params")) + (1 if lacks_scale else 0)


def _points(fits: Sequence[Fit]) -> list[int]:
    """Return the distinct numbers of quadrature points among the mixed GLMs."""
    return sorted({fit.statistic("points") for fit in fits} - {None})


def _has_quadrature(fit: Fit) -> bool:
    return [len(component.names) for component in effects_in(fit).components] == [1]


def _with_points(fit: Fit, points: int) -> Fit:
    if fit.statistic("points") in (None, points):
        return fit
    return Fit.of(fit.estimator, fit.design.in_raw_columns(), points=points)


def _with_same_points(fits: Sequence[Fit]) -> tuple[Sequence[Fit], list[str]]:
    """Return the fits under the finest approximation that all can have, and a note if it is new.

    The error of an approximation largely cancels in a ratio, but only if both sides have it.
    """
    if len(points := _points(fits)) < 2:
        return fits, []
    mixed = [fit for fit in fits if fit.statistic("points")]
    common = points[-1] if all(map(_has_quadrature, mixed)) else 1
    note = f"The models differed in their approximation, so all were fitted with points={common}."
    return [_with_points(fit, common) for fit in fits], [note]


def _by_ml(fit: Fit) -> Fit:
    if not fit.statistic("reml"):
        return fit
    return Fit.of(fit.estimator, fit.design.in_raw_columns(), reml=False)


def _likelihoods_compare(fits: Sequence[Fit]) -> bool:
    """Return whether all are by ML, or all by REML with the same columns X."""
    if not any(fit.statistic("reml") for fit in fits):
        return True
    if not all(fit.statistic("reml") and same_rows(fit, fits[0]) for fit in fits):
        return False
    # Even another coding of the same terms shifts the criterion, by a determinant.
    columns = [sorted(fit.design.names) for fit in fits]
    offsets = [fit.design.offset for fit in fits]
    determinants = np.array([np.linalg.slogdet(fit.design.gram())[1] for fit in fits])
    return (
        all(names == columns[0] for names in columns)
        and all(np.array_equal(offset, offsets[0]) for offset in offsets)
        and np.ptp(determinants) < _ROUNDING
    )


def _check_nested(small: Fit, big: Fit) -> None:
    check_nested(small, big, same_columns=False)
    covariances = [fit.find(ResidualCovariance) for fit in (small, big)]
    own, others = (found.terms if found else ResidualTerms() for found in covariances)
    if not _at_visits_of(own, others, small.design, big.design).is_within(others):
        raise Error(
            f"Residuals with {own} are not nested in those with {others or 'neither keyword'}. "
            "Compare models that are not nested by AIC, with rf.compare()."
        )
    if not _is_within(small.design, big.design):
        first, second = (" + ".join(fit.design.parts) or "none" for fit in (small, big))
        raise Error(
            f"The random effects {first} are not nested in {second}. Compare models that are not "
            "nested by AIC, with rf.compare()."
        )


def _at_visits_of(
    own: ResidualTerms, others: ResidualTerms, smaller: Design, larger: Design
) -> ResidualTerms:
    """Return terms with the others' visits as their positions, if each visit has one position.

    So ``ar1(week | id)`` is found to be nested in ``us(visit | id)``.
    """
    term, other = own.correlation, others.correlation
    if not (term and other and term.positions and other.positions and other.is_unstructured):
        return own
    rows, visits = smaller.held("Comparing"), larger.group(other.position_names[0])
    positions = [{**rows.groups, **rows.columns}[name] for name in term.position_names]
    if not all(is_nested(visits, pd.factorize(values)[0]) for values in positions):
        return own
    return replace(own, correlation=replace(term, positions=other.positions))


def _is_within(smaller: Design, larger: Design) -> bool:
    """Return whether every ZΣZ' of one design is also one of another, on the same rows.

    Both are linear in the entries of Σ. So it is enough that one random Σ, applied to one random
    vector, gives a combination of what each entry of the larger design's Σ gives.
    """
    if not smaller.parts or not larger.parts:
        return not smaller.parts
    random = np.random.default_rng(0)
    vector = random.normal(size=smaller.table.tally.rows)
    own, others = _images(smaller, vector), _images(larger, vector)
    probe = own @ random.normal(size=own.shape[1])
    left = probe - others @ np.linalg.lstsq(others, probe)[0]
    return bool(np.linalg.norm(left) < _ROUNDING * np.linalg.norm(probe))


def _images(design: Design, vector: Array) -> Array:
    """Return Z (∂Σ) Z'v for each entry of each Σ, in the columns."""
    structure = RandomDesign.of(design, squares=1.0).structure
    sums, images = structure.tdot(vector[None]), []
    identity = Parameters.start([term.width for term in structure.terms], np.empty(0))
    for f, cov in enumerate(identity.covariances):
        for direction in cov.directions:
            effects = [np.zeros(batch.shape) for batch in sums]
            effects[f] = premultiplied(direction, sums[f])
            images.append(structure.dot(effects))
    return np.column_stack(images)
