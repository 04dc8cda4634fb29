"""Contrasts between means or slopes: all pairs, each against a control, or the user's own."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from regformula.core.fit import Fit
from regformula.core.quantities import Quantities
from regformula.data.values import Array
from regformula.errors import DataError, Error, choose, count, listing
from regformula.inference.annotated import AnnotatedFrame, Measure, annotated, scale_of
from regformula.inference.effects.averaging import is_linear
from regformula.inference.effects.multiplicity import ADJUSTMENTS, adjusted
from regformula.inference.effects.skewed import SkewedDifferences, skew_note
from regformula.inference.estimability import Estimability, Linearised
from regformula.inference.parameters import exponentiated
from regformula.numerics.links import Link

_MOST_COMPARED = 200
# The default adjustment for multiplicity, for each kind of contrasts.
_USUAL_ADJUSTMENTS = {"pairwise": "tukey", "control": "dunnett"}


@dataclass(frozen=True, eq=False)
class Means:
    """Means on the scale that they were averaged on.

    Attributes
    ----------
    labels : list of str
        Each mean's levels of the factors.
    settings : list of dict
        Each mean's values of ``by=``, and its outcome. Only means with the same are compared.
    which : str
        The prediction that was averaged.
    where : str
        How the means were averaged, in words.
    factor : str
        What the labels are levels of.
    ratio, of : str, optional
        If the estimates are logarithms whose contrasts are wanted as ratios: the ratios' name, such
        as "Odds ratio", and what they are ratios of.
    """

    estimates: Linearised
    labels: list[str]
    settings: list[dict[str, Any]]
    which: str
    where: str
    factor: str
    ratio: str | None = None
    of: str | None = None


def contrast_table(
    fit: Fit,
    found: Means,
    contrasts: str | Mapping[str, Sequence[float]],
    adjust: str | None,
    alpha: float,
    link: Link | None,
) -> AnnotatedFrame:
    """Return the contrasts of means. ``link`` is the scale on which skewed ones are compared."""
    are_linear = found.which == "linear" or is_linear(fit.predictor(found.which))
    compared = within_settings(fit, found, contrasts, adjust, alpha, link, are_linear)
    table, scale = compared.table, found.of or scale_of(fit, found.which)
    if found.ratio:
        table, measure = exponentiated(table), Measure(found.ratio, 1, found.factor)
        notes = [f"Ratios of {scale}, {found.where}.", "Tests and intervals are on the log scale."]
    else:
        name = "Contrast" if isinstance(contrasts, Mapping) else "Difference"
        measure, notes = Measure(name, 0, found.factor), [f"{name}s in {scale}, {found.where}."]
    notes += compared.notes
    return annotated(
        fit, table, compared.tests, compared.settings, notes, scale, measure, compared.adjust
    )


class Compared(NamedTuple):
    """Contrasts, with each one's setting, and the adjustment for multiplicity that was made."""

    table: pd.DataFrame
    tests: Quantities
    settings: list[dict[str, Any]]
    notes: list[str]
    adjust: str


def within_settings(
    fit: Fit,
    found: Means,
    contrasts: str | Mapping[str, Sequence[float]],
    adjust: str | None,
    alpha: float,
    link: Link | None,
    are_linear: bool,
) -> Compared:
    """Return contrasts within each setting, each set adjusted as a family of its own."""
    kind = "custom" if isinstance(contrasts, Mapping) else contrasts
    if not isinstance(contrasts, Mapping):
        choose("value for contrasts=", contrasts, _USUAL_ADJUSTMENTS)
    adjust = _USUAL_ADJUSTMENTS.get(str(kind), "none") if adjust is None else adjust
    choose("adjustment", adjust, ADJUSTMENTS)
    if adjust == "tukey" and kind != "pairwise":
        raise Error('Tukey\'s method is for all pairs. Use adjust="dunnett" for other contrasts.')
    families: dict[tuple[Any, ...], list[int]] = {}
    for row, setting in enumerate(found.settings):
        families.setdefault(tuple(setting.values()), []).append(row)
    tables, settings, dfs, skew_notes = [], [], [], set[str]()
    for rows in families.values():
        labels = [found.labels[row] for row in rows]
        names, weights = _contrast_weights(labels, contrasts, "/" if found.ratio else "-")
        means = found.estimates[np.array(rows)]
        values = fit.once(Estimability.of).judged(means.combined(weights), names, are_linear)
        tests = fit.infer(values.values, values.gradients)
        skewed = _skewed(fit, link, means, weights, tests.errors) if link else None
        if skewed:
            skew_notes.add(skew_note(skewed.link))
        tables.append(
            _adjusted_table(fit, tests, values.gradients, weights, names, adjust, alpha, skewed)
        )
        settings += [dict(found.settings[rows[0]]) for _ in names]
        dfs.append(np.broadcast_to(tests.df, len(names)))
    within = " within each group" if len(families) > 1 else ""
    method = ADJUSTMENTS[adjust]
    note = f"Adjusted by {method}{within}." if method else "Not adjusted for multiplicity."
    tests = replace(tests, df=np.concatenate(dfs))
    return Compared(pd.concat(tables), tests, settings, [note, *skew_notes], adjust)


def _skewed(
    fit: Fit, link: Link, means: Linearised, weights: Array, errors: Array
) -> SkewedDifferences | None:
    """Return those contrasts that are one mean less another, where either is skewed."""
    is_pair = (weights.max(axis=1) == 1) & (weights.min(axis=1) == -1)
    is_pair &= np.count_nonzero(weights, axis=1) == 2
    first, second = means[weights.argmax(axis=1)], means[weights.argmin(axis=1)]
    return SkewedDifferences.among(fit, link, first, second, np.where(is_pair, errors, np.nan))


def _contrast_weights(
    labels: list[str], contrasts: str | Mapping[str, Sequence[float]], sign: str
) -> tuple[list[str], Array]:
    """Return the name of each contrast, and its weights on the means."""
    if isinstance(contrasts, Mapping):
        if not contrasts:
            raise DataError('contrasts= is empty. Give some, as in {"b - a": [-1, 1, 0]}.')
        for name, given in contrasts.items():
            is_numbers = np.asarray(given).dtype.kind in "fiu" and np.isfinite(given).all()
            if np.shape(given) != (len(labels),) or not is_numbers:
                raise DataError(
                    f"The contrast {name!r} needs {count(len(labels), 'number')}: one for each of "
                    f"the means {listing(labels)}."
                )
        return list(map(str, contrasts)), np.array(list(contrasts.values()), dtype=float)
    if not 2 <= len(labels) <= _MOST_COMPARED:
        raise DataError(
            f"Comparisons take from 2 to {_MOST_COMPARED} means, and there are {len(labels):,}."
        )
    if contrasts == "pairwise":
        pairs = list(itertools.combinations(range(len(labels)), 2))
    else:
        pairs = [(treated, 0) for treated in range(1, len(labels))]
    identity = np.eye(len(labels))
    first, second = np.transpose(pairs)
    return [f"{labels[a]} {sign} {labels[b]}" for a, b in pairs], identity[first] - identity[second]


def _adjusted_table(
    fit: Fit,
    tests: Quantities,
    gradients: Array,
    weights: Array,
    names: list[str],
    adjust: str,
    alpha: float,
    skewed: SkewedDifferences | None,
) -> pd.DataFrame:
    """Return a family's table. Contrasts that have no test do not count as members."""
    table, known = tests.table(names, alpha), np.isfinite(tests.p_values)
    if skewed:
        tests, gradients = skewed.tests(tests), gradients.copy()
        gradients[skewed.rows] = skewed.gradients
        table["statistic"] = tests.statistics
    df = np.broadcast_to(tests.df, len(names))[known]
    family = Quantities(tests.values[known], tests.errors[known], df, tests.use_t)
    cov = np.empty(0)
    if adjust == "dunnett":
        cov = gradients[known] @ fit.covariance.matrix @ gradients[known].T
    compared = int(np.count_nonzero(weights[known].any(axis=0)))
    p_values, critical = adjusted(family, adjust, alpha, cov, compared)
    width = critical * family.errors
    columns = [p_values, family.values - width, family.values + width]
    table.loc[known, ["p_value", "conf_low", "conf_high"]] = np.transpose(columns)
    if skewed:
        of_all = np.full(len(names), np.nan)
        of_all[known] = critical
        table.iloc[skewed.rows, -2:] = skewed.ends(of_all)
    return table
