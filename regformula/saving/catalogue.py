"""The records that every model shares: its formula, columns, coefficients and tables."""

from __future__ import annotations

import numpy as np

from regformula.core import capabilities
from regformula.core.covariance import Covariance
from regformula.core.predictor import ThroughLink
from regformula.core.statistics import Label
from regformula.core.working import LinearPredictor, Working
from regformula.data.values import Factor, as_float
from regformula.design.basis import Basis, Shift
from regformula.design.binding import Numeric
from regformula.design.clock import Clock
from regformula.design.crossing import Crossing
from regformula.design.inputs import Input, Inputs, Tally
from regformula.design.layout import Group, Layout
from regformula.design.panel import Lag, Panel
from regformula.design.schema import Schema
from regformula.expressions import contrasts
from regformula.expressions.indicators import Indicators, Selection
from regformula.expressions.nodes import Apply, Column, Constant
from regformula.expressions.splines import Spline
from regformula.formula.terms import Formula
from regformula.inference.intervals import Intervals
from regformula.inference.shapes import ByOutcome
from regformula.numerics.absorbed import Absorbed, Cells
from regformula.numerics.cone import Cone
from regformula.numerics.factorization import NullSpace
from regformula.numerics.recession import JointSeparation
from regformula.numerics.separation import Separation
from regformula.records import named, record
from regformula.report.equation import LeftSides
from regformula.report.layout import SummaryLayout
from regformula.saving import consistency

# Expressions, with all that they learned from the data

record("column", "name")(Column)
record("constant", "value")(Constant)
record(
    "call",
    *"function args keywords suffixes bounds".split(),
    left_out=("tree",),
    is_valid=consistency.of_call,
)(Apply)
record(
    "spline",
    "degree",
    "beyond",
    knots="float[knots]",
    coefficients="float[functions, columns]",
    is_valid=consistency.of_spline,
)(Spline)
record("factor", *"levels kind ordered contrast reference".split(), codes="int[rows]")(Factor)
record("contrast.treatment", "reference", "position")(contrasts.Treatment)
record("contrast.sum", "omit")(contrasts.Sum)
record("contrast.helmert")(contrasts.Helmert)
record("contrast.diff")(contrasts.Diff)
record("contrast.poly", "scores")(contrasts.Poly)
record("contrast.custom", "source")(contrasts.Custom)
record("contrast.as-in-r", "contrast")(contrasts.AsInR)
record("contrast.indicators", "selections", "multiplier")(Indicators)
record("selection", "name", "ref", "keep")(Selection)
named("transform.as-float")(as_float)
for _type in (bool, int, float, str, np.int32, np.int64, np.float32, np.float64):
    named(f"type.{_type.__name__}")(_type)

# From the data to the inputs

record(
    "formula",
    *"response terms offsets absorbed".split(),
    left_out=("removed", "bars", "brackets", "grouped", "left", "has_caret"),
)(Formula)
record("input", "label", "node", "is_factor")(Input)
record(
    "inputs",
    *"atoms factors offsets absorbed response weights trials frequencies clusters".split(),
    *"groups numbers on_request panel".split(),
    left_out=("may_drop", "skipped"),
)(Inputs)
record("numeric", "factor", "indicators", suffixes="[columns]", monomials="[columns]")(Numeric)
record(
    "crossing",
    names="[factors]",
    levels="[factors]",
    is_valid=lambda crossing: all(levels.ndim == 1 for levels in crossing.levels),
)(Crossing)
record("panel", "unit", "time", "clock", "lags")(Panel)
record("lag", "name", "node", "periods", "is_difference")(Lag)
record("clock", "origin", "step", "unit", "levels")(Clock)
record(
    "schema",
    *"formula variables inputs levels layout event forms notes parts layouts".split(),
    *"crossings censoring".split(),
)(Schema)
record("tally", "rows", "observations", "missing", "weightless", "missing_in")(Tally)

# From the inputs to the columns

record(
    "coding", "suffixes", "has_own_names", column_of="int[levels]", matrix="float[levels, columns]"
)(contrasts.Coding)
record("columns", "monomial", "codings", "positions", occurring="int[columns]")(Group)
record(
    "layout",
    *"names groups spans centres coarse references".split(),
    is_valid=consistency.of_layout,
)(Layout)
record("shift", "layout", "lower", "response")(Shift)
record(
    "basis",
    *"shift precise effects".split(),
    kept="int[working]",
    replaced="int[replaced]",
    combinations="float[replaced, raw]",
    is_valid=consistency.of_basis,
)(Basis)

# The estimate

record(
    "null-space",
    "shift",
    columns="int[aliased]",
    vectors="float[raw, directions]",
    sizes="float[raw]",
    noise="float[directions]",
    is_valid=lambda null: len(null.sizes) == len(null.shift.layout.names),
)(NullSpace)
record("cone", rays="float[rays, directions]", direction="float[directions]")(Cone)
record("separation", "null", "cone", "rows")(Separation)
record("joint-separation", "null", "cone", "rows")(JointSeparation)
record("cells", "label", "parts", "crossing", "keys")(Cells)
record(
    "absorbed",
    *"components redundancy rank constant notes".split(),
    cells="[factors]",
    used="[factors]",
    is_valid=consistency.of_absorbed,
)(Absorbed)
record(
    "linear-predictor",
    *"basis name part has_offset null separation absorbed".split(),
    is_valid=consistency.of_predictor,
)(LinearPredictor)
record(
    "working",
    "predictors",
    "scale",
    coef="float[working]",
    bread="float[working, working]",
    root="float[working, working]",
    params="float[parameters]",
    jacobian="float[parameters, raw]",
    is_valid=lambda working: (
        working.gradients.shape == (len(working.params), working.spans[-1].stop)
    ),
)(Working)
record(
    "covariance",
    *"df use_t name description is_own degrees warnings is_wishart reason clusters".split(),
    matrix="float[size, size]",
    reserve="float[working, working]",
    floor="float[working]",
    unknown="float[working, directions]",
    left_out=("options",),
)(Covariance)
record("predictor.link", "link", "position")(ThroughLink)

# The capabilities that are only words and settings

record("lacks", "kind", "reason")(capabilities.Lacks)
record("new-observations")(capabilities.NewObservations)
record("own-covariance", "name", "description", "df")(capabilities.OwnCovariance)
record("focus", "labels")(capabilities.Focus)
record(
    "conventions", *"fittedvalues prediction_columns event cov_type corrects_clusters mean".split()
)(capabilities.Conventions)
record("intervals", "methods")(Intervals)
record("by-outcome", "outcomes")(ByOutcome)
record("left-sides", "labels", "with_intercept")(LeftSides)
record("summary", *"summary2 left right footer title classic_title labels hints".split())(
    SummaryLayout
)
record(
    "label",
    *"text digits classic_text classic_digits compared in_glance kin".split(),
    is_valid=consistency.of_label,
)(Label)
