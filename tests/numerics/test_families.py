"""Families and links, against statsmodels' and against their own definitions."""

import pickle

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import integrate, stats
from support import close

import regformula as rf
from regformula.numerics.glm.families import FamilyRows, family_of
from regformula.numerics.links import LINKS, link_of

links = sm.families.links


@pytest.mark.parametrize("name", [*LINKS, "power(0.25)", "power(-1.5)"])
def test_a_link_agrees_with_its_inverse_and_derivatives(name):
    link, eta, h = pickle.loads(pickle.dumps(link_of(name))), np.array([0.3, 0.9]), 1e-5
    close(link.forward(link.inverse(eta)), eta)
    close(link.tails(eta), [link.inverse(eta), 1 - link.inverse(eta)])
    close(link.slope(eta), (link.inverse(eta + h) - link.inverse(eta - h)) / (2 * h), 1e-7)
    close(link.curvature(eta), (link.slope(eta + h) - link.slope(eta - h)) / (2 * h), 1e-7, 1e-9)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["logit", "probit", "cloglog", "loglog"])
def test_far_tails_give_limits_without_warnings(name):
    link, eta = LINKS[name], np.array([-1e150, -800, 800, 1e150])
    close(link.inverse(eta), [0, 0, 1, 1])
    close([link.slope(eta), link.curvature(eta)], np.zeros((2, 4)))


@pytest.mark.parametrize(
    ("given", "name"),
    [
        pytest.param(links.CDFLink(), "probit", id="normal cdf"),
        pytest.param(links.Probit(dbn=stats.logistic), "logit", id="a probit that is a logit"),
        pytest.param(links.CDFLink(dbn=stats.gumbel_l), "cloglog", id="gumbel cdf"),
        pytest.param(links.Power(0.5), "sqrt", id="named power"),
        pytest.param(links.Power(0.25), "power(0.25)", id="other power"),
        pytest.param(links.Cauchy, "cauchit", id="class"),
    ],
)
def test_a_link_object_is_known_by_what_it_computes(given, name):
    assert link_of(given).name == name


class Floored(links.Logit):
    def inverse(self, z):
        return 0.25 + 0.75 * super().inverse(z)


@pytest.mark.parametrize(
    "given",
    [
        pytest.param(links.Probit(dbn=stats.t(3)), id="t"),
        pytest.param(links.Probit(dbn=stats.norm(scale=2)), id="wider normal"),
        pytest.param(links.NegativeBinomial(alpha=2), id="negative binomial"),
        pytest.param(Floored(), id="subclass"),
    ],
)
def test_other_link_objects_are_refused(given):
    with pytest.raises(rf.Error, match="none of those supported"):
        family_of(sm.families.Binomial(), given)


def test_family_settings_are_never_ignored():
    changed = sm.families.Poisson()
    changed.variance = sm.families.varfuncs.mu_squared
    with pytest.raises(rf.Error, match="variance of its own"):
        family_of(changed)
    with pytest.raises(rf.Error, match="eql"):
        family_of(sm.families.Tweedie(var_power=1.5, eql=True))
    with pytest.raises(rf.Error, match="belongs to the Tweedie"):
        family_of("gamma", var_power=1.5)
    with pytest.raises(rf.Error, match="var_power=1.5"):
        family_of("tweedie")


@pytest.mark.parametrize("power", [0.5, 1, 1.01, 1.5, 1.99, 2, 2.5, 3])
def test_the_tweedie_deviance_is_its_integral(power):
    family, link = pickle.loads(pickle.dumps(family_of("tweedie", "identity", var_power=power)))
    y, mean = np.array([0.1, 2.0, 7.0]), np.array([1.5, 2.5, 0.4])
    expected = [
        2 * integrate.quad(lambda t, a=a: (a - t) / t**power, b, a)[0]
        for a, b in zip(y, mean, strict=True)
    ]
    close(FamilyRows(family, link, y, mean).deviance, expected)


@pytest.mark.parametrize("scale", [1e-3, 0.05, 1.0, 30.0])
@pytest.mark.parametrize("power", [1.05, 1.5, 1.95])
def test_the_tweedie_density_is_a_poisson_mixture_of_gammas(power, scale):
    y, j = np.array([0.02, 1.0, 9.0]), np.arange(1, 40_000)[:, None]
    rate, shape = y ** (2 - power) / ((2 - power) * scale), (2 - power) / (power - 1)
    gamma = stats.gamma(j * shape, scale=scale * (power - 1) * y ** (power - 1))
    expected = np.logaddexp.reduce(stats.poisson(rate).logpmf(j) + gamma.logpdf(y))
    family = family_of("tweedie", var_power=power)[0]
    close(family.saturated(y, 1.0, None, scale), expected, atol=1e-9)


def test_the_likelihood_of_unweighted_proportions_is_statsmodels(panel):
    data = panel.assign(share=panel.s / (panel.s + panel.r)).dropna()
    theirs = sm.GLM(data.share, sm.add_constant(data.x), sm.families.Binomial()).fit()
    close(rf.glm("share ~ x", data, "binomial").fit().llf, theirs.llf)
