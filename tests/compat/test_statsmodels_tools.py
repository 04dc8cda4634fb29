"""statsmodels' own tools, given our results, return what they do for statsmodels' results."""

import copy
import pickle
import threading
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import patsy
import pytest
import statsmodels.api as sm
import statsmodels.formula
import statsmodels.formula.api as smf
from statsmodels.stats.diagnostic import linear_harvey_collier, linear_reset
from statsmodels.stats.outliers_influence import OLSInfluence
from statsmodels.tools.tools import maybe_unwrap_results
from support import close

import regformula as rf

# patsy puts g first, and we leave it where it is.
FORMULA = "y ~ x * g + z"


@pytest.fixture
def data(panel):
    rows = panel.iloc[::12].dropna()
    return rows.set_axis([f"r{i}" for i in range(len(rows))])


@pytest.fixture
def pair(data):
    return rf.ols(FORMULA, data).fit(), smf.ols(FORMULA, data).fit()


@pytest.mark.parametrize("robust", [None, "hc3"])
@pytest.mark.parametrize("typ", [1, 2, 3])
def test_anova_lm(pair, typ, robust):
    ours, theirs = (sm.stats.anova_lm(res, typ=typ, robust=robust) for res in pair)
    close(ours.loc[theirs.index], theirs)


def test_anova_lm_refuses_aliased_columns(data):
    with pytest.warns(rf.RegressionWarning, match="Aliased"):
        res = rf.ols("y ~ x + I(2 * x)", data).fit()
    with pytest.raises(AttributeError, match=r"anova\(\)"):
        sm.stats.anova_lm(res)


@pytest.mark.parametrize("method", ["compare_f_test", "compare_lr_test", "compare_lm_test"])
def test_comparisons(pair, data, method):
    small = rf.ols("y ~ z", data).fit(), maybe_unwrap_results(smf.ols("y ~ z", data).fit())
    close(*(getattr(big, method)(restricted) for big, restricted in zip(pair, small, strict=True)))
    with pytest.raises(rf.Error, match="not nested"):
        getattr(pair[0], method)(rf.ols("y ~ w", data).fit())


def test_comparisons_allow_for_a_robust_covariance(data):
    small, big = (rf.ols(f, data).fit(cov_type="HC1") for f in ("y ~ z", "y ~ z + x"))
    theirs = smf.ols("y ~ z + x", data).fit(cov_type="HC1").f_test("x = 0")
    close(big.compare_f_test(small), (theirs.fvalue, theirs.pvalue, 1))
    with pytest.raises(rf.Error, match=r"rf\.anova"):
        big.compare_lr_test(small)


def test_outliers_and_influence(pair):
    pd.testing.assert_frame_equal(*(res.outlier_test() for res in pair))
    ours, theirs = (OLSInfluence(res).summary_frame() for res in pair)
    pd.testing.assert_frame_equal(ours[theirs.columns], theirs)


@pytest.mark.parametrize(
    "options", [{"cov_type": "HC3"}, {"cov_type": "HAC", "maxlags": 2}], ids=["HC3", "HAC"]
)
def test_get_robustcov_results(pair, options):
    ours, theirs = (res.get_robustcov_results(**options) for res in pair)
    close(ours.pvalues[pair[1].params.index], theirs.pvalues)


def test_tools_that_check_the_type(pair, data):
    close(*(linear_reset(res, use_f=True).pvalue for res in pair), 1e-7)
    fits = rf.ols("y ~ x + z", data).fit(), smf.ols("y ~ x + z", data).fit()
    close(*(linear_harvey_collier(res) for res in fits))
    for again in (pickle.loads(pickle.dumps(pair[0])), copy.deepcopy(pair[0])):
        assert type(again) is rf.Result
        assert type(again.model) is rf.Model
        close(again.params, pair[0].params)


def test_only_least_squares_passes_for_statsmodels_own(data):
    linear, logit = rf.ols("y ~ x", data).fit(), rf.logit("y > y.median() ~ z", data).fit()
    assert type(linear.model.__class__(linear.model.endog, linear.model.exog)) is sm.OLS
    assert logit.__class__ is rf.Result
    assert logit.model.__class__ is rf.Model


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("influence_plot", ()),
        ("plot_leverage_resid2", ()),
        ("plot_fit", ("z",)),
        ("plot_regress_exog", ("z",)),
    ],
)
def test_graphics_draw_the_same_points(pair, name, arguments):
    def points(res):
        axes = getattr(sm.graphics, name)(res, *arguments).axes
        lines = [line.get_xydata() for ax in axes for line in ax.lines]
        dots = [group.get_offsets() for ax in axes for group in ax.collections]
        plt.close("all")
        return np.concatenate([*lines, *dots])

    close(points(pair[0]), points(pair[1]), 1e-7, 1e-10)


def test_the_models_attributes(data):
    assert isinstance(rf.glm("k ~ x", data, "poisson").family, sm.families.Poisson)
    assert rf.probit("b ~ x", data).fit().model.cdf(0.0) == 0.5
    assert rf.ols("y ~ x", data).fit().model.data.row_labels.equals(data.index)
    assert not hasattr(rf.ols("y ~ x", data), "famly")


def test_names_and_matrices_in_statsmodels_order(pair, data):
    ours, theirs = pair
    with pytest.warns(rf.RegressionWarning, match="order"):
        table = ours.summary2(xname=[name.upper() for name in theirs.params.index]).tables[1]
    close(table.loc[theirs.params.index.str.upper(), "Coef."], theirs.params)
    matrix = patsy.dmatrix(FORMULA.split("~")[1], data)
    close(ours.predict(matrix, transform=False), theirs.fittedvalues)
    with pytest.raises(rf.DataError, match="another order"):
        ours.predict(np.asarray(matrix), transform=False)
    row = np.zeros(len(ours.params))
    row[[1, 2]] = 2, -1
    assert ours.t_test((row, 3)).c_names == ["2*x - g[T.b] = 3"]


CONVERTED = {
    "robust OLS": lambda t: rf.ols(FORMULA, t).fit(cov_type="HC1"),
    "labels as the response": lambda t: rf.logit("I(x > 1) ~ z", t).fit(),
    "a covariance that it lacks": lambda t: rf.poisson("k ~ x + g", t).fit(cov_type="HC3"),
    "R's spelling": lambda t: rf.ols("y ~ log(w) + factor(g)", t, weights="f").fit(),
    "absorbed": lambda t: rf.ols("y ~ x + z | firm", t).fit(cluster="state"),
}


@pytest.mark.parametrize("case", CONVERTED)
def test_to_statsmodels(panel, case):
    ours = CONVERTED[case](panel)
    theirs = ours.to_statsmodels()
    assert type(theirs).__module__.startswith("statsmodels")
    for name in ("params", "bse", "pvalues"):
        close(getattr(theirs, name)[ours.params.index], getattr(ours, name), 1e-6)


def test_validate_leaves_the_warning_filters_alone(pair):
    pair[0].validate()
    before = list(warnings.filters)
    threads = [threading.Thread(target=pair[0].validate) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert warnings.filters == before


NOT_LEAST_SQUARES = {
    "instruments": lambda right, t: rf.iv(f"y ~ {right} | x ~ w", t),
    "quantiles": lambda right, t: rf.quantreg(f"y ~ x + {right}", t),
    "logit": lambda right, t: rf.logit(f"b ~ x + {right}", t),
}


@pytest.mark.filterwarnings("ignore::regformula.RegressionWarning")
@pytest.mark.parametrize("case", NOT_LEAST_SQUARES)
def test_tools_for_least_squares_take_nothing_else(data, case):
    small, big = (NOT_LEAST_SQUARES[case](right, data).fit() for right in ("1", "z"))
    with pytest.raises((TypeError, AttributeError), match="only for least squares|has no"):
        sm.stats.anova_lm(small, big)
    with pytest.raises(TypeError, match="acorr_breusch_godfrey is valid only for least squares"):
        sm.stats.acorr_breusch_godfrey(big, nlags=1)


def test_an_instrumented_fit_keeps_its_sum_of_squares(panel):
    res = rf.iv("y ~ 1 | x ~ v", panel.assign(v=panel.x + panel.w)).fit()
    close(res.ssr, np.sum(res.resid**2))


@pytest.mark.skipif(not hasattr(statsmodels.formula, "options"), reason="It has only patsy")
@pytest.mark.parametrize("typ", [1, 2, 3])
def test_anova_lm_under_the_formulaic_engine(pair, typ, monkeypatch):
    theirs = sm.stats.anova_lm(pair[1], typ=typ).rename({"Intercept": "1"})
    monkeypatch.setattr(statsmodels.formula.options, "formula_engine", "formulaic")
    close(sm.stats.anova_lm(pair[0], typ=typ).loc[theirs.index], theirs)


def test_to_statsmodels_says_what_it_leaves_out(data):
    separated = data.assign(k=data.k * (data.g != "b"))
    for model, omission in (
        (rf.ols("y ~ x + I(2 * x)", data), r"estimate \(I\(2 \* x\)\), and"),
        (rf.poisson("k ~ x + g", separated), rf"g\[T.b\]\) and {sum(data.g == 'b')} separated"),
    ):
        with pytest.warns(rf.RegressionWarning):
            res = model.fit()
        with pytest.warns(rf.RegressionWarning, match=omission):
            res.to_statsmodels()
