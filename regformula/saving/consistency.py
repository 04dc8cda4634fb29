"""Checks that the parts of a loaded model fit together, whatever its checksum says."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable
from datetime import datetime

import numpy as np

from regformula import limits
from regformula.core.capabilities import GroupEffects
from regformula.core.fit import Fit
from regformula.core.predictor import NoPrediction
from regformula.core.statistics import Label
from regformula.core.working import LinearPredictor, Working
from regformula.design.basis import Basis
from regformula.design.block import Block
from regformula.design.layout import Layout, width_of
from regformula.design.rows import Rows
from regformula.design.schema import Schema
from regformula.errors import DataError
from regformula.expressions.nodes import Apply, Kind
from regformula.expressions.splines import Spline
from regformula.inference.estimability import estimable_linear
from regformula.inference.survival import SurvivalCurves
from regformula.numerics.absorbed.factors import Absorbed
from regformula.records import Unsaved
from regformula.report.summary import summary2
from regformula.report.table import Style

# A width or a precision of three digits or more, which no table needs and which may fill memory.
_VAST_FORMAT = re.compile(r"\d{3}")


def _are_below(positions: Iterable[int], size: int) -> bool:
    return all(0 <= position < size for position in positions)


def of_call(call: Apply) -> bool:
    """Return whether a call reads the data, and has nothing left to learn from it."""
    return bool(call.columns) and call.function.kind is not Kind.LEARN


def of_spline(spline: Spline) -> bool:
    """Return whether a spline has the sizes that SciPy's compiled code takes on trust."""
    functions = len(spline.knots) - spline.degree - 1
    has_sizes = 0 <= spline.degree <= limits.DEGREE and spline.degree < functions
    is_sorted = np.isfinite(spline.knots).all() and (np.diff(spline.knots) >= 0).all()
    return bool(has_sizes and is_sorted and functions == len(spline.coefficients))


def of_label(label: Label) -> bool:
    """Return whether a statistic's formats are of a sensible size."""
    return not _VAST_FORMAT.search(f"{label.digits} {label.classic_digits} {label.compared}")


def of_layout(layout: Layout) -> bool:
    """Return whether each column is built once, from inputs that exist."""
    width = len(layout.names)
    if sum(len(group.positions) for group in layout.groups) != width or width > limits.WIDE:
        return False
    for group in layout.groups:
        combinations = width_of(group.codings) if group.occurring is None else len(group.occurring)
        if combinations != len(group.positions):
            return False
        for atom, power in group.monomial:
            if not (0 <= atom < len(layout.centres) - 1 and 0 < power <= limits.TERMS):
                return False
    built = sorted(position for group in layout.groups for position in group.positions)
    in_terms = all(_are_below(span, width) for span in layout.spans.values())
    return in_terms and built == list(range(width))


def of_basis(basis: Basis) -> bool:
    """Return whether the working columns are among the layout's."""
    width = len(basis.layout.names)
    return (
        _are_below(basis.kept, width)
        and _are_below(basis.replaced, len(basis.kept))
        and basis.combinations.shape[1] == width
        and all(table.shape[1:] == (width + 1,) for table in basis.effects)
    )


def of_absorbed(absorbed: Absorbed) -> bool:
    """Return whether the connected sets, and any redundant effects, cover each factor's levels."""
    shapes = [(len(cells),) for cells in absorbed.cells]
    pairs = [(first.shape, other.shape) for first, other in absorbed.components]
    return (
        [used.shape for used in absorbed.used] == shapes
        and pairs == [(shapes[0], shape) for shape in shapes[1:]]
        and [effects.shape for effects in absorbed.redundancy] in ([], shapes)
    )


def of_predictor(predictor: LinearPredictor) -> bool:
    """Return whether each absorbed level has its effects."""
    if predictor.absorbed is None:
        return True
    sizes = [len(cells) for cells in predictor.absorbed.cells]
    tables = predictor.basis.effects
    return sizes == list(map(len, tables))


def of_working(working: Working) -> bool:
    """Return whether the coefficients suit the columns, the parameters and any covariance."""
    size = working.spans[-1].stop
    if len(working.coef) != size or len(working.bread) not in (0, size):
        return False
    if working.has_covariance and max(len(p.names) for p in working.predictors) > limits.COLUMNS:
        return False
    return len(working.to_params(working.coef)) == len(working.params)


def check(fit: Fit, date: datetime) -> None:
    """Raise unless a fit's layouts suit its inputs, and it can print and predict."""
    for layout in (*(basis.layout for basis in fit.working.bases), *fit.design.parts.values()):
        _check_codings(layout, fit.schema)
    size = len(fit.working.bread)
    if fit.covariance.matrix.shape != (size, size) or len(fit.names) != len(fit.params):
        raise ValueError("its names, coefficients and covariance differ in size")
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        summary2(fit, date, Style(0.05, "%.4f", False, None, {}))
        _predict_a_row(fit)


def _check_codings(layout: Layout, schema: Schema) -> None:
    for group in layout.groups:
        for factor, coding in group.codings:
            levels, width = schema.levels[schema.inputs.factors[factor]], len(coding.suffixes)
            if coding.matrix is not None:
                is_right = coding.matrix.shape == (len(levels), width)
            else:
                columns = np.asarray(coding.column_of)
                is_right = len(columns) == len(levels) and _are_below(columns + 1, width + 1)
            if not is_right:
                raise ValueError("a factor's levels do not match its columns")


def _predict_a_row(fit: Fit) -> None:
    """Predict a made-up row in which each factor is at its last level."""
    schema, inputs = fit.schema, fit.schema.inputs
    rows = Rows(
        size=1,
        atoms=[np.ones(1) for _ in inputs.atoms],
        codes=[np.array([len(schema.levels[item]) - 1]) for item in inputs.factors],
        cells=[np.zeros(1, dtype=np.intp) for _ in fit.design.basis.effects],
        groups={name: np.array([len(labels) - 1]) for name, labels in schema.groups.items()},
    )
    block = Block(rows, fit.design.basis)
    try:
        predictor = fit.predictor()
        if not isinstance(predictor, NoPrediction):
            values = predictor.values(estimable_linear(fit, fit.stack(block)))
            if len(values) != max(len(predictor.outcomes), 1):
                raise ValueError("its predictions do not match its outcomes")
        effects, curves = fit.find(GroupEffects), fit.find(SurvivalCurves)
        if effects and not isinstance(effects, Unsaved):
            effects.linear(fit, block)
        if curves and not isinstance(curves, Unsaved):
            curves.curve(fit, block, np.ones(1), 0.05)
    except DataError:
        # That combination of levels need not have occurred.
        return
