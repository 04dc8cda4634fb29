"""A DataFrame that says what it holds when it is printed."""

from __future__ import annotations

import html
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from regformula.core.capabilities import GroupEffects
from regformula.core.fit import Fit
from regformula.core.predictor import ThroughLink
from regformula.core.quantities import Quantities
from regformula.core.rubin import with_rows

_LINE = 88
# Degrees of freedom within this share of each other differ only by rounding.
_SAME_DF = 1e-9
# A table of up to this many rows is printed whole, whatever pandas' own limit.
_MOST_ROWS = 200


class Measure(NamedTuple):
    """What the estimates in a table of effects are.

    Attributes
    ----------
    name : str
        Such as "Average slope".
    null : float or None
        The value that means no effect: 0, or 1 for ratios. Means have none.
    factor : str
        The factor whose levels label the rows, if they are not labelled by variables.
    in_label : str
        A column of settings that only repeats the rows' labels.
    changes : tuple of pairs
        The variables whose change the user chose, each with words such as "per 10".
    """

    name: str
    null: float | None = 0
    factor: str = ""
    in_label: str = ""
    changes: tuple[tuple[str, str], ...] = ()


class AnnotatedFrame(pd.DataFrame):  # type: ignore[misc]
    """A DataFrame with sentences under it. What is derived from it is plain, except by `round`.

    Attributes
    ----------
    notes : tuple of str
    """

    _metadata: ClassVar[list[str]] = ["notes"]
    notes: Sequence[str] = ()
    measure: Measure | None = None

    @classmethod
    def of(cls, frame: pd.DataFrame, notes: Sequence[str], **facts: Any) -> Self:
        """Return a frame with notes for readers, and in ``attrs`` the same facts for programs."""
        annotated = cls(frame)
        annotated.notes, annotated.attrs = tuple(notes), facts
        return annotated

    def round(self, *args: Any, **keywords: Any) -> Self:
        """Round as a DataFrame does, and keep the notes."""
        return self.of(super().round(*args, **keywords), self.notes, **self.attrs)

    def _whole(self) -> Any:
        """Return a context in which pandas hides no column, and cuts no name short."""
        rows = None if len(self) <= _MOST_ROWS else pd.get_option("display.max_rows")
        return pd.option_context(
            *("display.max_rows", rows, "display.max_columns", None),
            *("display.max_colwidth", None, "display.expand_frame_repr", False),
        )

    def __repr__(self) -> str:
        with self._whole():
            return "\n".join([super().__repr__(), *textwrap.wrap(" ".join(self.notes), _LINE)])

    def _repr_html_(self) -> str | None:
        with self._whole():
            table = super()._repr_html_()
        return table and f"{table}\n<p>{html.escape(' '.join(self.notes))}</p>"


def annotated(
    fit: Fit,
    table: pd.DataFrame,
    quantities: Quantities,
    settings: Sequence[Mapping[str, Any]],
    notes: Sequence[str],
    scale: str,
    measure: Measure,
    adjust: str = "none",
) -> AnnotatedFrame:
    """Return a table of estimates with each row's setting in front, and a note on its tests."""
    dfs = np.atleast_1d(quantities.t_df)
    if not fit.has_covariance:
        df, tests = np.nan, fit.lack_of("standard errors")
    elif not len(dfs) or np.isinf(dfs).all():
        df, tests = np.inf, "z tests."
    elif np.allclose(dfs, dfs[0], _SAME_DF, 0):
        df, tests = float(dfs[0]), f"t tests with {round(dfs[0], 1):,.10g} df."
    else:
        df, tests, table = np.nan, "t tests with the df shown.", table.assign(df=dfs)
    if any(settings):
        table = pd.concat([pd.DataFrame(settings, table.index), table], axis=1)
    frame = AnnotatedFrame.of(table, [*notes, tests], scale=scale, df=df, adjust=adjust)
    frame.measure = measure
    return frame


def scale_of(fit: Fit, which: str) -> str:
    """Return in words what a model predicts under ``which=``."""
    population = (
        " in the population (random effects at 0)" if with_rows(fit).find(GroupEffects) else ""
    )
    return _scale_of(fit, which) + population


def _scale_of(fit: Fit, which: str) -> str:
    schema, conventions = fit.schema, fit.conventions
    if which not in ("mean", "linear"):
        return f'the "{which}" prediction of {schema.response}'
    if which == "linear" and fit.predictor("mean") != ThroughLink(fit.link):
        return "the linear predictor"
    if conventions.event:
        mean = f"the probability of {conventions.event}"
    elif fit.predictor(which).outcomes and schema.outcomes:
        mean = f"the probability of each outcome of {schema.response}"
    else:
        mean = conventions.mean or f"the mean of {schema.response}"
    if which == "mean" or fit.link.name == "identity":
        return mean
    if fit.link.name == "logit" and conventions.event:
        return f"the log-odds of {conventions.event}"
    return f"the {fit.link.name} of {mean}"


def outcomes_of(fit: Fit, which: str) -> list[dict[str, Any]]:
    """Return the setting that tells each outcome's rows apart: none, if there is one outcome."""
    return [{"outcome": name} for name in fit.predictor(which).outcomes] or [{}]
