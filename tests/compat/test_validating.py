"""The check of a fit against statsmodels, and the attributes that its code reads."""

import warnings

import pytest
import statsmodels.formula.api as smf
from support import close

import regformula as rf


def test_code_for_statsmodels_runs(panel):
    ours, theirs = (api.ols(formula="y ~ g + x + z", data=panel).fit() for api in (rf, smf))
    names = "HC0_se HC1_se HC2_se HC3_se mse_resid mse_model mse_total centered_tss "
    names += "uncentered_tss condition_number resid_pearson"
    for name in names.split():
        close(getattr(ours, name), getattr(theirs, name), 1e-8)
    close(ours.model.exog, theirs.model.exog)
    close(ours.model.endog, theirs.model.endog)
    close(ours.cov_params(), theirs.cov_params())
    assert ours.model.exog_names == theirs.model.exog_names


VALIDATED = {
    "patsy": {
        "ols_HC3": lambda t: rf.ols("y ~ x * g + np.log(w) + z", t).fit(cov_type="HC3"),
        "wls_two_way": lambda t: rf.wls("y ~ x + z", t, weights="w", offset="f").fit(
            cluster=["state", "year"]
        ),
        "no_intercept_HAC": lambda t: rf.ols("y ~ 0 + g + x", t).fit(cov_type="HAC"),
        "frequencies": lambda t: rf.ols("y ~ x", t, freq_weights="f").fit(cov_type="HC1"),
        "logit_of_comparison": lambda t: rf.logit("I(x > 1) ~ z", t).fit(cov_type="HC2"),
        "probit_clusters": lambda t: rf.probit("b ~ x + g", t).fit(cluster="state"),
        "probit_weights": lambda t: rf.probit("b ~ x + g", t, weights="w").fit(),
        "firth": lambda t: rf.logit("b ~ x + g", t).fit(method="firth"),
        "negative_binomial": lambda t: rf.glm("k ~ x", t, "negative_binomial", exposure="w").fit(),
        "quasipoisson": lambda t: rf.glm("k ~ x", t, "quasipoisson").fit(),
        "weights_of_zero": lambda t: rf.ols("y ~ x", t, weights="f - 1").fit(),
        "partitioned": lambda t: rf.partitioned("y ~ x", t, "z + g").fit(),
        "polynomial": lambda t: rf.polynomial("y ~ x + z", t, 3).fit(),
    },
    "standardised": {
        "powers": lambda t: rf.ols("y ~ x + x**2 + scale(z)", t).fit(),
        "bootstrap": lambda t: rf.ols("y ~ poly(x, 2) + I(z > 0)", t).fit(
            cov_type="bootstrap", cov_kwds={"reps": 9}
        ),
        "polynomial_in_years": lambda t: rf.polynomial("y ~ year", t, 4).fit(),
        "absorbed": lambda t: rf.ols("y ~ 1 | firm", t).fit(),
        "large_response": lambda t: rf.ols("big ~ x", t.assign(big=t.y + 1e10)).fit(
            cluster="state"
        ),
        "aliased": lambda t: rf.ols("y ~ x + z + I(x + z)", t).fit(),
        "response_is_regressor": lambda t: rf.ols("I(2 * x) ~ x^1 + log(w)", t).fit(),
        "grouped_counts": lambda t: rf.logit("cbind(s, r) ~ x", t, weights="w").fit(),
    },
}


@pytest.mark.parametrize(("route", "case"), [(k, case) for k in VALIDATED for case in VALIDATED[k]])
def test_validate(panel, route, case):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rf.RegressionWarning)
        report = VALIDATED[route][case](panel).validate()
    assert report.ok, report
    assert route in report.notes[0]
