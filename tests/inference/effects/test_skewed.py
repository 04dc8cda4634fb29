"""Intervals of imprecise averages. In a model of one factor, each has a closed form."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import optimize, special, stats
from support import close

import regformula as rf

Z = stats.norm.ppf(0.975)
ENDS = ["conf_low", "conf_high"]
ROWS, EVENTS = np.array([400, 400, 20]), np.array([120, 160, 2])
SHARES = EVENTS / ROWS
# For each model: the mean from η, η itself, and the standard error of η.
SCALES = {
    rf.logit: (special.expit, special.logit(SHARES), (EVENTS * (1 - SHARES)) ** -0.5),
    rf.probit: (special.expit, special.logit(SHARES), (EVENTS * (1 - SHARES)) ** -0.5),
    rf.poisson: (np.exp, np.log(SHARES), EVENTS**-0.5),
}


@pytest.fixture(params=SCALES, ids=lambda function: function.__name__)
def case(request):
    y = np.concatenate([np.arange(n) < k for n, k in zip(ROWS, EVENTS, strict=True)])
    data = pd.DataFrame({"g": np.repeat(list("abc"), ROWS), "y": 1.0 * y})
    return request.param("y ~ g", data).fit(), *SCALES[request.param]


def range_of_difference(mean, eta, errors, radius):
    """Return the least and greatest of mean c less mean a, over the ellipse."""

    def difference(angle, sign):
        first = mean(eta[2] + radius * errors[2] * np.cos(angle))
        return sign * (first - mean(eta[0] + radius * errors[0] * np.sin(angle)))

    return [
        sign * optimize.minimize_scalar(difference, bounds=bounds, args=(sign,)).fun
        for sign, bounds in [(1, (np.pi / 2, np.pi)), (-1, (-np.pi / 2, 0))]
    ]


def test_only_the_skewed_mean_leaves_the_delta_method(case):
    res, mean, eta, errors = case
    table, symmetric = (res.means("g", over="rows", interval=kind) for kind in ("auto", "wald"))
    close(table.loc["c", ENDS], mean(eta[2] + Z * errors[2] * np.array([-1, 1])), 1e-6)
    close(table.loc[["a", "b"]], symmetric.loc[["a", "b"]], 1e-12)
    close(symmetric["conf_low"], SHARES - Z * symmetric["std_error"], 1e-6)
    assert "skewed" in repr(table)
    assert "skewed" not in repr(symmetric)


def test_a_skewed_change_is_tested_on_the_scale_of_the_link(case):
    res, mean, eta, errors = case
    table, symmetric = res.slopes("g"), res.slopes("g", interval="wald")
    z = (eta[2] - eta[0]) / np.hypot(errors[2], errors[0])
    close(table.loc["g[T.c]", ["statistic", "p_value"]], [z, 2 * stats.norm.cdf(z)], 1e-6)
    close(table.loc["g[T.c]", ENDS], range_of_difference(mean, eta, errors, Z), 1e-4)
    close(table.loc["g[T.b]"], symmetric.loc["g[T.b]"], 1e-12)
    close(table[["estimate", "std_error"]], symmetric[["estimate", "std_error"]], 1e-12)


def test_pairs_of_skewed_means_keep_their_adjustment(case):
    res, mean, eta, errors = case
    table = res.means("g", over="rows", contrasts="control", adjust="bonferroni")
    expected = range_of_difference(mean, eta, errors, stats.norm.ppf(1 - 0.05 / 4))
    close(table.loc["c - a", ENDS], expected, 1e-4)
    close(table.loc["c - a", "p_value"], 2 * res.slopes("g").loc["g[T.c]", "p_value"], 1e-9)


def test_the_interval_of_correlated_means_reaches_zero_at_the_p_value():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(2, 1, 40), "t": np.arange(40) % 2})
    data["y"] = rng.poisson(np.exp(-2 + 0.6 * data.x + data.t))
    res = rf.poisson("y ~ x + t", data).fit()
    close(res.slopes("t")["p_value"], [res.pvalues["t"]], 1e-8)
    assert abs(res.slopes("t", alpha=res.pvalues["t"]).loc["t", "conf_low"]) < 1e-4


def test_an_unknown_kind_of_interval_is_refused(case):
    with pytest.raises(rf.Error, match="interval="):
        case[0].slopes("g", interval="profile")


def test_an_imprecise_slope_is_the_range_of_its_product():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"x": rng.normal(size=60)})
    data["y"] = rng.poisson(np.exp(-1.7 + 0.5 * data.x))
    res = rf.poisson("y ~ x", data).fit()
    # The slope is b times the mean count, and these two are uncorrelated.
    b, error, mean = res.params["x"], res.bse["x"], data.y.mean()
    angles = np.linspace(0, 2 * np.pi, 100_000)
    products = (b + Z * error * np.cos(angles)) * (mean + Z * np.sqrt(mean / 60) * np.sin(angles))
    close(res.slopes().loc["x", ENDS], [products.min(), products.max()], 1e-4)
    close(res.slopes().loc["x", "p_value"], res.pvalues["x"], 1e-8)


def test_an_imprecise_dispersion_has_its_interval_on_the_log_scale(tmp_path):
    data = pd.DataFrame({"y": np.random.default_rng(0).negative_binomial(1, 0.3, 40)})
    res = rf.negativebinomial("y ~ 1", data).fit()
    theirs = smf.negativebinomial("y ~ 1", data).fit(method="newton", disp=0)
    close(res.conf_int(method="wald"), theirs.conf_int(), 1e-6)
    alpha, error = theirs.params["alpha"], theirs.bse["alpha"]
    res.save(tmp_path / "fit.json")
    for table in (res.conf_int(), res.tidy()[ENDS], rf.load(tmp_path / "fit.json").conf_int()):
        close(table.loc["alpha"], alpha * np.exp(Z * error / alpha * np.array([-1, 1])), 1e-6)
        close(table.loc["Intercept"], theirs.conf_int().loc["Intercept"], 1e-6)
