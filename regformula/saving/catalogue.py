"""The records that every model shares: its formula, columns, coefficients and tables."""

from __future__ import annotations

import numpy as np

from regformula.core import capabilities
from regformula.core.fit import Covariance
from regformula.core.predictor import ThroughLink
from regformula.core.settings import Conventions, OwnCovariance
from regformula.core.statistics import Label
from regformula.core.working import LinearPredictor, Working
from regformula.data.values import Factor, as_float
from regformula.design.basis import Basis, Shift
from regformula.design.binding import Numeric
from regformula.design.inputs import Crossing, Input, Inputs, Tally
from regformula.design.layout import Group, Layout
from regformula.design.panel import Clock, Lag, Panel
from regformula.design.schema import Schema
from regformula.expressions import contrasts
from regformula.expressions.indicators import Indicators, Selection
from regformula.expressions.nodes import Apply, Column, Constant
from regformula.expressions.splines import Spline
from regformula.formula.terms import Formula
from regformula.inference.intervals import Intervals
from regformula.numerics.absorbed.factors import Absorbed, Cells, Slope
from regformula.numerics.factorization import NullSpace
from regformula.numerics.separation import Cone, JointSeparation, Separation
from regformula.records import named, record
from regformula.report.layout import SummaryLayout
from regformula.saving import consistency

# Expressions, with all that they learned from the data

record("column")(Column)
record("constant")(Constant)
record("call", left_out=("tree",), is_valid=consistency.of_call)(Apply)
record(
    "spline",
    knots="float[knots]",
    coefficients="float[functions, columns]",
    is_valid=consistency.of_spline,
)(Spline)
record("factor", codes="int[rows]")(Factor)
record("contrast.treatment")(contrasts.Treatment)
record("contrast.sum")(contrasts.Sum)
record("contrast.helmert")(contrasts.Helmert)
record("contrast.diff")(contrasts.Diff)
record("contrast.poly")(contrasts.Poly)
record("contrast.custom")(contrasts.Custom)
record("contrast.as-in-r")(contrasts.AsInR)
record("contrast.indicators")(Indicators)
record("selection")(Selection)
named("transform.as-float")(as_float)
for _type in (bool, int, float, str, np.int32, np.int64, np.float32, np.float64):
    named(f"type.{_type.__name__}")(_type)

# From the data to the inputs

record(
    "formula",
    left_out=(
        "removed",
        "bars",
        "brackets",
        "grouped",
        "left",
        "has_caret",
        "spanned",
        "absorbed_slopes",
    ),
)(Formula)
record("input")(Input)
record("inputs", left_out=("may_drop", "skipped", "survey", "strata", "replicates", "units"))(
    Inputs
)
record("numeric", suffixes="[columns]", monomials="[columns]")(Numeric)
record(
    "crossing",
    names="[factors]",
    levels="[factors]",
    is_valid=lambda crossing: all(levels.ndim == 1 for levels in crossing.levels),
)(Crossing)
record("panel")(Panel)
record("lag")(Lag)
record("clock")(Clock)
record("schema")(Schema)
record("tally")(Tally)

# From the inputs to the columns

record("coding", column_of="int[levels]", matrix="float[levels, columns]")(contrasts.Coding)
record("columns", occurring="int[columns]")(Group)
record("layout", is_valid=consistency.of_layout)(Layout)
record("shift")(Shift)
record(
    "basis",
    kept="int[working]",
    replaced="int[replaced]",
    combinations="float[replaced, raw]",
    is_valid=consistency.of_basis,
)(Basis)

# The estimate

record(
    "null-space",
    columns="int[aliased]",
    vectors="float[raw, directions]",
    sizes="float[raw]",
    noise="float[directions]",
    is_valid=lambda null: len(null.sizes) == len(null.shift.layout.names),
)(NullSpace)
record("cone", rays="float[rays, directions]", direction="float[directions]")(Cone)
record("separation")(Separation)
record("joint-separation")(JointSeparation)
record("absorbed-slope")(Slope)
record("cells")(Cells)
record("absorbed", cells="[factors]", used="[factors]", is_valid=consistency.of_absorbed)(Absorbed)
record("linear-predictor", is_valid=consistency.of_predictor)(LinearPredictor)
record(
    "working",
    coef="float[working]",
    bread="float[size, size]",
    root="float[working, working]",
    params="float[parameters]",
    jacobian="float[parameters, raw]",
    is_valid=consistency.of_working,
)(Working)
record(
    "covariance",
    matrix="float[size, size]",
    reserve="float[working, working]",
    floor="float[working]",
    unknown="float[working, directions]",
    unbounded="float[working, free]",
    left_out=("options", "draws"),
)(Covariance)
record("predictor.link")(ThroughLink)

# The settings, and the capabilities that are only words

record("lacks")(capabilities.Lacks)
record("new-observations")(capabilities.NewObservations)
record("own-covariance")(OwnCovariance)
record("conventions")(Conventions)
record("intervals")(Intervals)
record("summary")(SummaryLayout)
record("label", is_valid=consistency.of_label)(Label)
