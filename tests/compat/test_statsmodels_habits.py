"""What scripts for statsmodels often do gives its numbers, or an error that names our way."""

import patsy
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from support import close

import regformula as rf

# patsy puts C(g) first, and we leave it where it is.
LOGIT = "b ~ x + z + C(g)"


@pytest.fixture
def data(panel):
    return panel.iloc[::5].dropna()


def test_a_position_that_is_another_column_in_statsmodels_is_refused(data):
    ours, theirs = (api.logit(LOGIT, data).fit(disp=0, tol=1e-13) for api in (rf, smf))
    position = theirs.params.index.get_loc("x")
    with pytest.raises(rf.Error, match=r"ambiguous.*atexog=\{'x': 1\}"):
        ours.get_margeff(atexog={position: 1})
    by_name = ours.get_margeff(atexog={"x": 1}).summary_frame()
    by_position = theirs.get_margeff(atexog={position: 1}).summary_frame()
    close(by_name.loc[["x", "z"]], by_position.loc[["x", "z"]], 1e-6)


@pytest.mark.parametrize("factor", ["g", "C(g)", "C(g, Treatment('b'))"])
def test_marginal_effects_have_statsmodels_names(data, factor):
    fits = (api.logit(f"b ~ x + {factor}", data).fit(disp=0) for api in (rf, smf))
    ours, theirs = (set(res.get_margeff().summary_frame().index) for res in fits)
    assert ours == theirs


def test_a_slim_summary_has_two_tables(data):
    ours, theirs = (api.ols("y ~ x", data).fit().summary(slim=True) for api in (rf, smf))
    assert len(ours.tables) == len(theirs.tables)


@pytest.mark.parametrize(
    ("use", "way"),
    [
        (lambda res: res.t_test_pairwise, "pairwise=True"),
        (lambda res: res.eigenvals, "to_statsmodels"),
        (lambda res: res.resid_anscombe, "to_statsmodels"),
        (lambda res: res.get_influence().cov_ratio, "to_statsmodels"),
        (lambda res: res.model.fit_regularized, "to_statsmodels"),
        (lambda res: res.summary().as_csv, "to_csv"),
        (lambda res: patsy.build_design_matrices([res.model.data.design_info], {}), "predict"),
    ],
    ids=["pairs", "eigenvals", "residuals", "influence", "penalty", "csv", "design_info"],
)
def test_what_we_lack_names_our_way(data, use, way):
    with pytest.raises(AttributeError, match=way):
        use(rf.ols("y ~ x + g", data).fit())


def test_an_adopted_covariance_keeps_its_degrees_of_freedom(data):
    model = rf.ols("y ~ x + z | g", data)
    clusters = data.index % 7
    res = model.fit(cluster=clusters, cov_kwds={"few_clusters": False})
    close(res.to_statsmodels().f_pvalue, res.f_pvalue, 1e-7, 0)
    with pytest.warns(rf.RegressionWarning, match="not this fit's CR2"):
        model.fit(cov_type="CR2", cluster=clusters).to_statsmodels()


def test_a_model_has_its_weights_and_exposure(data):
    data = data.assign(n=data.b + 1, w=data.b * 2 + 1, time=data.x**2 + 1)
    given = {"freq_weights": data.w, "var_weights": data.n, "exposure": data.time, "offset": data.z}
    ours, theirs = (
        api.glm("n ~ x", data, family=sm.families.Poisson(), **given).fit() for api in (rf, smf)
    )
    for name in given:
        close(getattr(ours.model, name), getattr(theirs.model, name), atol=1e-12)


def test_the_table_of_influence(data):
    ours, theirs = (api.ols("y ~ x", data[:20]).fit().get_influence() for api in (rf, smf))
    assert str(ours.summary_table()) == str(theirs.summary_table())


def test_the_lagrange_multiplier_test_takes_unwrapped_results(data):
    ours, theirs = (
        api.ols("y ~ x + z", data).fit().compare_lm_test(api.ols("y ~ x", data).fit()._results)
        for api in (rf, smf)
    )
    close(ours, theirs, 1e-7)
    with pytest.raises(rf.Error, match="not nested"):
        rf.ols("y ~ x + z", data).fit().compare_lm_test(rf.ols("y ~ b", data).fit()._results)


def test_starting_values_are_accepted_with_a_note(data):
    ours, theirs = (api.logit("b ~ x", data).fit(start_params=[0, 0], disp=0) for api in (rf, smf))
    close(ours.params, theirs.params, 1e-7)
    assert any("start_params was not used" in note for note in ours.summary2().notes)
