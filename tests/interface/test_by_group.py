"""Each fit of fit_by is the fit of that group alone."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support import close

import regformula as rf

MODELS = {
    "plain": lambda t: rf.ols("y ~ x + C(g)", t),
    "learned knots": lambda t: rf.ols("y ~ bs(x, df=4) + scale(w)", t),
    "dropped rows": lambda t: rf.ols("y ~ z", t, weights="f - 1"),
    "subset": lambda t: rf.poisson("k ~ x", t, subset="w > 0.8", freq_weights="f"),
    "other levels": lambda t: rf.ols("y ~ x + C(firm)", t),
    "polynomial": lambda t: rf.polynomial("y ~ x", t),
    "absorbed": lambda t: rf.ols("y ~ x | g", t),
}


@pytest.mark.filterwarnings(r"ignore:The variance of C\(firm\).*a dummy marks one row")
@pytest.mark.parametrize("case", MODELS)
def test_each_result_is_that_of_the_group_alone(panel, case):
    panel = panel[panel.state.isin(panel.state.unique()[:3])]
    results = MODELS[case](panel).fit_by("state", cov_type="HC1")
    assert list(results) == sorted(panel.state.unique())
    for state, rows in panel.groupby("state"):
        ours, alone = results[state], MODELS[case](rows).fit(cov_type="HC1")
        pd.testing.assert_frame_equal(
            results.tidy().loc[state], alone.tidy(), check_index_type=False
        )
        pd.testing.assert_series_equal(ours.resid, alone.resid)
        close(results.glance().loc[state], alone.glance().iloc[0])
        assert ours.summary2().notes == alone.summary2().notes
        close(ours.update(". ~ . + log(w)").params, alone.update(". ~ . + log(w)").params, 1e-7)


def test_a_failure_loses_no_other_group():
    x = np.tile(np.arange(8.0), 3)
    y = [0, 1, 0, 0, 1, 1, 0, 1, *(x[:8] > 3), 1, 0, 0, 1, 0, 1, 1, 1]
    data = pd.DataFrame({"y": np.array(y, int), "x": x, "g": np.repeat(["a", "b", "c"], 8), "h": 1})
    with pytest.warns(rf.RegressionWarning, match="1 group could not be fitted"):
        results = rf.logit("y ~ x", data).fit_by(["g", "h"])
    assert isinstance(results.failures["b", 1], rf.SeparationError)
    close(results["c", 1].params, smf.logit("y ~ x", data[16:]).fit(disp=0).params, 1e-7)
    with pytest.raises(KeyError, match="separation"):
        results["b", 1]


@pytest.mark.parametrize(
    ("model", "formula", "usual", "other"),
    [
        (rf.ols, "x ~ f", "f[T.r]", "f[T.r] (vs q)"),
        (rf.ols, "x ~ C(f, Sum)", "C(f, Sum)[S.q]", "C(f, Sum)[S.q] (vs q, r)"),
        (rf.mnlogit, "f ~ x", "f=r:x", "f=r:x (vs q)"),
    ],
)
def test_a_group_that_lacks_the_reference_level(model, formula, usual, other):
    random = np.random.default_rng(0)
    data = pd.DataFrame({"x": random.normal(size=300), "f": random.choice(list("pqr"), 300)})
    data = data.assign(h=np.arange(300) % 2).query("h == 1 or f != 'p'")
    results = model(formula, data).fit_by("h")
    with pytest.warns(rf.RegressionWarning, match="reference level"):
        table = results.tidy()
    assert usual in table.loc[1].index
    assert usual not in table.loc[0].index
    assert other in table.loc[0].index
    with pytest.warns(rf.RegressionWarning, match="reference level"):
        side_by_side = rf.compare(results).tables[0]
    assert (side_by_side.loc[usual] == "").tolist() == [True, False]
    assert (side_by_side.loc[other] == "").tolist() == [False, True]
