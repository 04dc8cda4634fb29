"""What a mixed model chooses for itself, against lme4 (reference/mixed_defaults.R) and theory."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from support import close

import regformula as rf

R = json.loads((Path(__file__).parents[1] / "reference" / "mixed_defaults.json").read_text())
PAIRS, MACHINES = (pd.DataFrame(R[name]["data"]) for name in ("pairs", "machines"))
SEIZURES = "y ~ lbase + (1 | subject)"


@pytest.fixture(scope="module")
def visits():
    return rf.datasets.load("MASS::epil")


def counts(rng, groups, size, deviation, alpha=1e-9):
    """Return counts whose log mean is 1 + x / 2, with a z that is noise at the groups' level."""
    ids, x = np.repeat(np.arange(groups), size), rng.normal(size=groups * size)
    mean = np.exp(1 + x / 2 + deviation * rng.normal(size=groups)[ids])
    y = rng.poisson(mean * rng.gamma(1 / alpha, alpha, len(x)))
    return pd.DataFrame({"y": y, "x": x, "z": rng.normal(size=groups)[ids], "id": ids})


# Quadrature


def test_binary_pairs_get_quadrature():
    model, r = rf.mixedglm("y ~ x + (1 | id)", PAIRS), R["pairs"]
    res = model.fit()
    assert res.points > 1
    close((res.params - r["params"]) / r["bse"], 0, atol=0.1)
    close(res.bse, r["bse"], 0.05)
    close(model.fit(points=1).params, r["laplace"], 1e-3)


def test_a_negative_binomial_in_small_groups_is_at_the_exact_maximum():
    data = counts(np.random.default_rng(0), 150, 4, 1.0, alpha=2)
    x, y = (data[name].to_numpy().reshape(150, 4, 1) for name in "xy")
    grid = np.linspace(-5, 5, 41)

    def deviance(theta):
        mean, size = np.exp(theta[0] + theta[1] * x + theta[2] * grid), np.exp(theta[3])
        logs = stats.nbinom.logpmf(y, size, size / (size + mean)).sum(axis=1)
        return -2 * special.logsumexp(logs, axis=1, b=stats.norm.pdf(grid) / 4).sum()

    exact = optimize.minimize(deviance, [1, 0.5, 1, -0.7], tol=1e-3).x[:2]
    res = rf.mixedglm("y ~ x + (1 | id)", data, "negative_binomial").fit()
    close((res.params - exact) / res.bse, 0, atol=0.1)


def test_where_laplace_is_accurate_the_default_is_lme4s():
    herds = rf.datasets.load("lme4::cbpp")
    res = rf.mixedglm("cbind(incidence, size - incidence) ~ C(period) + (1 | herd)", herds).fit()
    assert (res.points, res.use_t) == (1, False)


@pytest.mark.filterwarnings("ignore:The fit is singular")
def test_a_model_without_quadrature_warns_if_it_needs_it():
    data = PAIRS.assign(item=np.arange(len(PAIRS)) % 13)
    model = rf.mixedglm("y ~ x + (1 | id) + (1 | item)", data)
    with pytest.warns(rf.RegressionWarning, match="Laplace's approximation is poor"):
        crossed = model.fit()
    # The ratio must not credit or blame the further term for the change of approximation.
    single = rf.mixedglm("y ~ x + (1 | id)", data)
    expected = 2 * (crossed.llf - single.fit(points=1).llf)
    close(rf.anova(single.fit(), crossed)["chi2"][1], expected, atol=1e-5)


def test_likelihoods_with_different_points_are_compared_at_the_finer():
    small, big = (rf.mixedglm(f"y ~ {terms} + (1 | id)", PAIRS) for terms in ("1", "x"))
    coarse, fine = small.fit(points=1), big.fit(points=25)
    expected = 2 * (fine.llf - small.fit(points=25).llf)
    close([rf.anova(coarse, fine)["chi2"][1], fine.compare_lr_test(coarse)[0]], expected, 1e-6)
    assert "different numbers of points" in " ".join(rf.compare([coarse, fine]).notes)
    assert "x" in big.fit().step().params


# Few groups


def test_few_groups_give_the_interval_of_a_regression_on_their_means(tmp_path):
    """With huge counts each group's effect is known, and least squares on those is exact."""
    rng, ids = np.random.default_rng(0), np.repeat(np.arange(6), 3)
    groups = pd.DataFrame({"effect": rng.normal(size=6), "z": rng.normal(size=6)})
    data = groups.iloc[ids].assign(id=ids, y=lambda d: np.round(1e6 * np.exp(d.effect)))
    model = rf.mixedglm("y ~ z + (1 | id)", data, "poisson")
    res = model.fit()
    close(res.conf_int().loc["z"], rf.ols("effect ~ z", groups).fit().conf_int().loc["z"], 1e-3)
    close(model.fit(use_t=False).pvalues, 2 * special.ndtr(-res.tvalues.abs()))
    res.save(tmp_path / "fit.json")
    close(rf.load(tmp_path / "fit.json").t_test("z = 0").pvalue, res.pvalues["z"])


@pytest.mark.filterwarnings("ignore:The fit is singular")
def test_intervals_cover_with_five_groups():
    rng = np.random.default_rng(0)
    models = (
        rf.mixedglm("y ~ x + z + (1 | id)", counts(rng, 5, 20, 0.5), "poisson") for _ in range(150)
    )
    assert np.mean([model.fit().pvalues["z"] > 0.05 for model in models]) > 0.9


# Terms and tests


def test_a_double_bar_makes_a_factors_contrasts_uncorrelated(tmp_path):
    res, r = rf.mixedlm("score ~ Machine + (Machine || Worker)", MACHINES).fit(), R["machines"]
    close(res.variances()["std_dev"], r["std_dev"], 1e-3)
    close(res.llf, r["llf"], 1e-7)
    res.save(tmp_path / "fit.json")
    close(rf.load(tmp_path / "fit.json").predict(MACHINES, groups=True), r["fitted"], 1e-5)
    assert res.validate().ok


def test_two_double_bars_share_one_intercept():
    sleep = rf.datasets.load("lme4::sleepstudy").assign(late=lambda d: 1 * (d.Days > 5))
    terms = ("(Days || Subject) + (late || Subject)", "(Days + late || Subject)")
    apart, together = (rf.mixedlm(f"Reaction ~ Days + {term}", sleep).fit() for term in terms)
    close(apart.variances(), together.variances())


@pytest.mark.parametrize("kind", [2, 3])
def test_an_additive_model_has_lmertests_df_in_either_type(kind):
    res = rf.mixedlm("score ~ Machine + x + (Machine | Worker)", MACHINES).fit()
    close(res.anova(kind)["df_denom"], R["machines"]["df"], 1e-3)


@pytest.mark.filterwarnings("ignore:The counts are overdispersed")
def test_poisson_is_nested_in_the_negative_binomial(visits):
    families = ("poisson", "negative_binomial")
    mixed = [rf.mixedglm(SEIZURES, visits, family).fit(points=1) for family in families]
    close(rf.anova(*mixed).loc[1, ["df_diff", "chi2"]], [1, R["ratios"]["mixed"]], 1e-5)
    plain = [rf.glm("y ~ lbase", visits, family).fit() for family in families]
    close(rf.anova(*plain).loc[1, ["df_diff", "chi2"]], [1, R["ratios"]["plain"]], 1e-7)
    with pytest.raises(rf.Error, match="not nested"):
        rf.anova(plain[1], rf.poisson("y ~ lbase + lage + trt", visits).fit())


# Overdispersion


def test_overdispersed_counts_are_told_the_right_family(visits):
    with pytest.warns(rf.RegressionWarning, match='overdispersed.*"negative_binomial"'):
        res = rf.mixedglm(SEIZURES, visits, "poisson").fit()
    assert res.diagnostics().loc["Overdispersion", "p_value"] < 1e-6
    better = rf.mixedglm(SEIZURES, visits, "negative_binomial").fit()
    assert better.diagnostics().loc["Overdispersion", "p_value"] > 0.01


def test_poisson_counts_have_a_dispersion_of_one():
    res = rf.mixedglm("y ~ x + (1 | id)", counts(np.random.default_rng(0), 2000, 4, 0.5), "poisson")
    res = res.fit()
    close(res.diagnostics().loc["Overdispersion", "statistic"], 1, 0.08)
    assert "overdispersed" not in str(res)


@pytest.mark.parametrize("options", [{}, {"family": "poisson"}])
def test_the_bootstrap_keeps_the_degrees_of_freedom_of_few_groups(options):
    rng, group = np.random.default_rng(0), np.repeat(range(6), 10)
    d = {"g": group, "y": rng.poisson(np.exp(2 + rng.normal(0, 0.5, 6)[group]))}
    model = (rf.mixedglm if options else rf.mixedlm)("y ~ 1 + (1 | g)", d, **options)
    res = model.fit(cov_type="bootstrap", cov_kwds={"reps": 60, "progress": False})
    # The mean of six groups has about five degrees of freedom.
    assert 2 < res.df_params["Intercept"] < 10
    assert np.ptp(res.conf_int().iloc[0]) / 2 / res.bse.iloc[0] > 2.2
