"""A model's needs: kinds of response, further parts, groups and row columns."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import regformula as rf
from regformula.data.opening import open_source
from regformula.design.block import Block
from regformula.design.new_rows import read_new, rows_of
from regformula.design.request import Needs, Request, expand
from regformula.expressions.scope import Scope
from regformula.formula.parser import parse, take_special, update
from regformula.interface.specification import Specification


class Declares:
    supports = ("offset",)

    def __init__(self, needs):
        self.needs = needs

    def fit(self, design):
        raise NotImplementedError


def compiled(formula, data, needs):
    source = open_source(data)
    request = Request(expand(formula, source))
    return Specification.compile(formula, Declares(needs), request, source, Scope.of({})).design


def in_chunks(frame):
    return lambda: (frame.iloc[i : i + 7] for i in range(0, len(frame), 7))


def as_is(frame):
    return frame


both_ways = pytest.mark.parametrize("held", [as_is, in_chunks])


@pytest.fixture
def data():
    random, i = np.random.default_rng(0), np.arange(40)
    frame = pd.DataFrame(random.normal(size=(40, 4)), columns=["y", "x", "z", "w"])
    return frame.assign(a=np.array(list("qp"))[i // 20], b=i % 3, t=i + 1.0, d=1 + i // 30)


@pytest.mark.parametrize(
    ("typed", "printed"),
    [
        ("y ~ x | f^t | e1 + e2 ~ z", "y ~ x | f:t | e1 + e2 ~ z"),
        ("y ~ x | (e ~ z)", "y ~ x | e ~ z"),
        ("y ~ [e ~ z + w] + x", "y ~ x + [e ~ z + w]"),
        ("y ~ (1 + x | g) + (0 + z || h) - 1", "y ~ 0 + (x | g) + (0 + z || h)"),
        ("y ~ (1 | a/b)", "y ~ (1 | a) + (1 | a:b)"),
        ("y ~ 1 | g", "y ~ 1 | g"),
        ("y ~ x | 0 + z + offset(w)", "y ~ x | 0 + z + offset(w)"),
    ],
)
def test_parts_survive_printing_and_updating(typed, printed):
    assert str(parse(typed)) == printed
    assert parse(printed) == parse(typed)
    assert update(parse(typed), ". ~ .") == printed


@pytest.mark.parametrize(
    ("old", "change", "new"),
    [
        ("y ~ x + (1 | g) + (x || h)", "- (1 | g)", "y ~ x + (x || h)"),
        ("y ~ x", ". ~ . + (x || g)", "y ~ x + (x || g)"),
        ("y ~ x | e ~ z", ". ~ . | . + w", "y ~ x | e ~ z + w"),
        ("y ~ x | f | e ~ z", ". ~ . | 0", "y ~ x | e ~ z"),
    ],
)
def test_update_changes_parts(old, change, new):
    assert update(parse(old), change) == new


@pytest.mark.parametrize(
    ("formula", "pointer"),
    [
        ("y ~ x + (1 | a)", "rf.mixedlm"),
        ("y ~ x | w ~ z", "rf.iv"),
        ("y ~ x + [w ~ z]", "rf.iv"),
        ("y ~ x + w | z + w", "rf.iv"),
        ("Surv(t, d) ~ x", "rf.coxph"),
    ],
)
def test_other_shapes_point_to_their_model(data, formula, pointer):
    with pytest.raises(rf.FormulaError, match=pointer):
        rf.ols(formula, data)


def second_equation(formula):
    main = replace(formula, bars=())
    parts = {"zero": formula.bars[0], "other": "0 + w"}
    return Needs(
        main, parts=parts, groups={"g": "a^b"}, columns={"u": "2 * t"}, predicts_with=["zero"]
    )


@both_ways
def test_one_mask_covers_parts_groups_and_columns(data, held):
    data.loc[1, "z"] = data.loc[2, "w"] = data.loc[3, "t"] = np.nan
    data.loc[4, "a"] = None
    design, kept = compiled("y ~ x | x + z + offset(b)", held(data), second_equation), data.dropna()
    assert design.names == ["Intercept", "x"]
    assert_array_equal(design.part("zero").dense()[:, 1:], kept[["x", "z"]])
    assert_array_equal(design.column("zero offset"), kept.b)
    assert_array_equal(design.column("u"), 2 * kept.t)
    assert list(design.schema.groups["g"][design.group("g")]) == list(
        zip(kept.a, kept.b, strict=True)
    )
    other = design.shifted().part("other").basis
    assert_array_equal(design.collect(lambda block: Block(block.rows, other).dense()[0]), kept.w)


def test_parts_survive_resampling_refits_and_pickling(data):
    design = pickle.loads(pickle.dumps(compiled("y ~ x | z", data, second_equation)))
    drawn = design.with_rows(design.held("").select(np.array([5, 5, 30])))
    assert_array_equal(drawn.column("u"), [12, 12, 62])
    assert_array_equal(drawn.group("g"), design.group("g")[[5, 5, 30]])
    smaller = drawn.with_part("zero", drawn.parts["zero"].only(["z"])).constant()
    assert_array_equal(smaller.part("zero").dense()[:, 0], data.z[[5, 5, 30]])


def test_new_rows_supply_only_what_a_prediction_needs(data):
    design = compiled("y ~ x | z", data, second_equation)
    with pytest.raises(rf.DataError, match="no column 'z'"):
        read_new(design, {"x": [1.0]}, {})
    rows = rows_of(design, read_new(design, {"x": 1.0, "z": 2.0}, {})[0])
    assert_array_equal(design.part("zero").with_rows(rows).dense(), [[1, 2]])
    new = {"x": 1.0, "z": 2.0, "a": ["q", "q", "r"], "b": [1, 9, 0]}
    rows = rows_of(design, read_new(design, new, {}, ["g"])[0], also=["g"])
    assert_array_equal(rows.groups["g"], [design.schema.groups["g"].get_loc(("q", 1)), -1, -1])


@both_ways
def test_numeric_codes_are_labels(data, held):
    design = compiled("I(10 * b) ~ x", held(data), lambda f: Needs(f, "labels"))
    assert design.schema.outcomes == [0, 10, 20]
    assert_array_equal(design.response, data.b)


def test_an_order_must_be_declared(data):
    def ordered(formula):
        return Needs(formula, "ordered")

    for undeclared in (data, data.astype({"a": "category"})):
        with pytest.raises(rf.DataError, match="no declared order"):
            compiled("a ~ x", undeclared, ordered)
    design = compiled("ordered(a, levels=['q', 'p']) ~ x", data, ordered)
    assert design.schema.outcomes == ["q", "p"]


def survival(formula):
    main, strata = take_special(formula, "strata")
    return Needs(main, "censored", groups={"strata": sum(strata, ())} if strata else {})


@both_ways
@pytest.mark.parametrize(
    ("left", "censoring"),
    [
        ("Surv(t, d)", "right"),
        ("Surv(t, d == 2)", "right"),
        ("Surv(event=d - 1, time=t, type='left')", "left"),
        ("Surv(t - 1, t, d)", "counting"),
    ],
)
def test_events_are_read_as_in_r(data, held, left, censoring):
    design = compiled(f"{left} ~ x + strata(a, b)", held(data), survival)
    assert (design.schema.censoring, design.names) == (censoring, ["Intercept", "x"])
    assert_array_equal(design.response, data.t)
    assert_array_equal(design.column("event"), data.d == 2)
    assert len(design.schema.groups["strata"]) == 6


def test_an_event_with_three_values_is_refused(data):
    with pytest.raises(rf.DataError, match="0, 1, 2"):
        compiled("Surv(t, b) ~ x", data, survival)


@both_ways
@pytest.mark.parametrize("cluster", ["a^b", "a:b", "a*b", "~a^b"])
def test_crossed_clusters_are_the_combinations(data, held, cluster):
    data["cell"] = data.a + data.b.astype(str)
    expected = rf.ols("y ~ x", data).fit(cluster="cell").bse
    assert_allclose(rf.ols("y ~ x", held(data)).fit(cluster=cluster).bse, expected, rtol=1e-10)


def test_a_sum_inside_i_is_one_binary_response(data):
    data = data.assign(died=1 * (data.b == 0), injured=1 * (data.b == 1), hurt=1 * (data.b < 2))
    expected = rf.logit("hurt ~ x", data).fit().params
    assert_allclose(rf.logit("I(died + injured) ~ x", data).fit().params, expected)
