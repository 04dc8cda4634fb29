"""i(), against fixest (reference/indicators.R)."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import close

import regformula as rf
from regformula.report.plots.event import event_terms

FIXEST = json.loads((Path(__file__).parents[1] / "reference" / "indicators.json").read_text())


@pytest.fixture
def events():
    row = np.arange(200)
    data = pd.DataFrame({"id": row // 5, "t": row % 5 - 2, "x": np.sin(row**2)})
    data = data.assign(g=np.array(list("abc"))[row % 3], k=data.id % 2, half=data.t / 2)
    data["tr"] = data.k == 1
    return data.assign(y=np.cos(row**2 / 7) + data.x + data.k * data.t.clip(lower=0))


@pytest.mark.parametrize("terms", FIXEST)
def test_names_and_estimates_match_fixest(events, terms):
    res, expected = rf.ols(f"y ~ {terms}", events).fit(), FIXEST[terms]
    assert list(res.params.index) == [
        name.replace("(Intercept)", "Intercept") for name in expected["names"]
    ]
    close([res.params, res.bse], [expected["coef"], expected["se"]], 1e-7)
    close(res.predict(events[::7]), res.predict()[::7], atol=1e-9)


def test_a_term_with_references_keeps_them_in_every_table(events):
    res = rf.ols("y ~ g + i(t, x, ref=c(-1, 0))", events).fit()
    close(res.anova(3)["F"].iloc[-2], res.anova(1)["F"].iloc[-2])
    close(res.update(". ~ . - g").params, rf.ols("y ~ i(t, x, ref=-1:0)", events).fit().params)


def test_the_schema_tells_times_and_references(events):
    model = rf.ols("y ~ i(t, tr, ref=c(-2, 1)) + x | id + t", events)
    (term,) = event_terms(model._specification.design.schema).values()
    assert term.time == "t"
    assert term.columns == {-2: None, -1: "t::-1:tr", 0: "t::0:tr", 1: None, 2: "t::2:tr"}


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("i(t, ref=7)", "not among the levels"),
        ("i(t, keep=9)", "leave none"),
        ("i(t, bin=2)", "no argument"),
        ("i(t, x, ref2=1)", "second factor"),
        ("i(t, x, k)", "at most two"),
        ("C(i(t, x))", "stand as a term"),
        ("x | i(t, x)", "stand as a term"),
    ],
)
def test_mistakes_are_refused(events, terms, message):
    with pytest.raises(rf.Error, match=message):
        rf.ols(f"y ~ {terms}", events)
