"""A table of effects as the rows of a comparison or a plot, named as coefficients are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from regformula.caching import cached
from regformula.core.quantities import BROOM
from regformula.data.values import Array
from regformula.formula.terms import column
from regformula.inference.annotated import AnnotatedFrame, Measure
from regformula.inference.parameters import Parameter
from regformula.report.terms import Estimates, factor_name, short


@dataclass(frozen=True, eq=False)
class EffectEstimates(Estimates):
    """A table of effects in the place of a fit's coefficients."""

    table: AnnotatedFrame
    measure: Measure
    settings: list[str]

    @cached
    def values(self) -> Array:
        """The columns of ``tidy``."""
        return np.asarray(self.table[BROOM], dtype=float)

    @property
    def params(self) -> Array:
        """The estimates."""
        return self.values[:, 0]

    @property
    def scale(self) -> str:
        """What the estimates are, such as "Average slope"."""
        return self.measure.name

    @property
    def null(self) -> float | None:
        """The value that means no effect, if any does."""
        return self.measure.null

    @property
    def notes(self) -> Sequence[str]:
        """The table's own notes, as one. A comparison has no column of degrees of freedom."""
        return [" ".join(self.table.notes[: -1 if "df" in self.table else None])]

    def is_absorbed(self, position: int) -> bool:
        """Return False: an effect that has no estimate is shown as NaN."""
        return False

    def parameters(
        self, coefficients: Sequence[Parameter], labels: Mapping[str, str]
    ) -> list[Parameter]:
        """Name each effect as its coefficient is named, so that they share a row.

        An effect within a group, or of another change than one unit, says so in a row of its own.
        """
        changes = dict(self.measure.changes)
        by_column = {each.column: each for each in reversed(coefficients) if each.column}
        # The effect g[T.b] goes with the dummy C(g)[T.b].
        for name, each in list(by_column.items()):
            if len(each.term) == 1:
                level = name.removeprefix(each.term[0].label)
                by_column.setdefault(factor_name(each.term[0]) + level, each)
        settings = self.table[self.settings].to_dict("records") or [{}] * len(self.table)
        found = []
        for label, setting in zip(self.table.index, settings, strict=True):
            if factor := self.measure.factor:
                parameter = _of_column(factor, f"{factor}[{label}]")
            else:
                parameter = _of_column(label.partition("[T.")[0], label)
                same = by_column.get(label)
                parameter = (
                    replace(same, name=same.column or "", equation="") if same else parameter
                )
            if self.fit.schema.outcomes and "outcome" in setting:
                equation = f"{self.fit.schema.response}={setting.pop('outcome')}"
                parameter = replace(
                    parameter, name=f"{equation}:{parameter.name}", equation=equation
                )
            words = [changes[label]] if label in changes else []
            words += [
                short(value) if name == "contrast" else f"{labels.get(name, name)} = {short(value)}"
                for name, value in setting.items()
                if name != self.measure.in_label
            ]
            where = f" ({', '.join(words)})" if words else ""
            found.append(replace(parameter, against=parameter.against + where))
        return found


def _of_column(variable: str, name: str) -> Parameter:
    return Parameter(name, "", name, (replace(column(variable), label=variable),))
