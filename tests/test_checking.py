"""check_estimator passes every built-in, and names what a wrong estimator breaks."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import regformula as rf


@pytest.fixture(scope="module")
def data():
    random, n = np.random.default_rng(3), 240
    x, z, u = random.normal(size=(3, n))
    unit = np.arange(n) // 8
    y = 1 + x - z / 2 + random.normal(size=30)[unit] + u
    counts = random.poisson(np.exp(1 + x / 3) * random.gamma(2, 0.5, n))
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "g": random.choice(list("abc"), n),
            "unit": unit,
            "y": y,
            "e": z + u / 2 + random.normal(size=n),
            "b": (y > 1) * 1,
            "k": counts * (random.random(n) > 0.3),
            "level": pd.cut(y, [-np.inf, 0, 1.5, np.inf], labels=["low", "mid", "high"]),
            "time": np.exp(y / 2),
            "event": (random.random(n) < 0.7) * 1,
        }
    )


BUILT_IN = {
    "ols": lambda d: rf.ols("y ~ x * g", d),
    "absorbed": lambda d: rf.ols("y ~ x | unit + g", d),
    "partitioned": lambda d: rf.partitioned("y ~ x", d, "z + g"),
    "polynomial": lambda d: rf.polynomial("y ~ x + g", d, 3),
    "iv": lambda d: rf.iv("y ~ g | x ~ z + I(x**3)", d),
    "logit": lambda d: rf.logit("b ~ x + g", d),
    "probit": lambda d: rf.probit("b ~ x + g", d),
    "poisson": lambda d: rf.poisson("k ~ x + g", d),
    "absorbed poisson": lambda d: rf.poisson("k ~ x | unit + g", d),
    "absorbed probit": lambda d: rf.probit("b ~ x | g", d),
    "tweedie": lambda d: rf.glm("k ~ x + g", d, "tweedie", var_power=1.5),
    "gamma": lambda d: rf.glm("time ~ x + g", d, "gamma", "log"),
    "glm with alpha": lambda d: rf.glm("k ~ x", d, "negative_binomial"),
    "backend": lambda d: rf.model("y ~ x + g", d, rf.Statsmodels(sm.WLS)),
    "mnlogit": lambda d: rf.mnlogit("level ~ x + g", d),
    "ordinal": lambda d: rf.ordinal("level ~ x + g", d),
    "negativebinomial": lambda d: rf.negativebinomial("k ~ x + g", d),
    "zeroinfl": lambda d: rf.zeroinfl("k ~ x | z", d),
    "hurdle": lambda d: rf.hurdle("k ~ x | z", d, family="negative_binomial"),
    "tobit": lambda d: rf.tobit("pmax(y, 0) ~ x + g", d),
    "heckman": lambda d: rf.heckman("y ~ x + g", d, "I(e > 0) ~ x + z"),
    "absorbed slopes": lambda d: rf.ols("y ~ x | unit[z] + g", d),
    "survreg": lambda d: rf.survreg("Surv(time, event) ~ x + g", d),
    "coxph": lambda d: rf.coxph("Surv(time, event) ~ x + strata(g)", d),
    "quantreg": lambda d: rf.quantreg("y ~ x + z", d),
    "rlm": lambda d: rf.rlm("y ~ x + g", d),
    "nls": lambda d: rf.nls("y ~ a + m * exp(r * x)", d, {"a": -5, "m": 5, "r": 0.1}),
    "betareg": lambda d: rf.betareg("I(time / (1 + time)) ~ x + g | z", d),
    "gls": lambda d: rf.gls("y ~ x", d, correlation="cs(1 | unit)", variance="by(g)"),
    "mixedlm": lambda d: rf.mixedlm("y ~ x + (1 | unit)", d),
    "mixedglm": lambda d: rf.mixedglm("b ~ x + (1 | unit)", d, family="binomial"),
}


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_keeps_the_contract(data, name):
    model = BUILT_IN[name](data)
    assert rf.check_estimator(model.estimator, model.formula, data) is None


@dataclass
class Residual(rf.Scores):
    factor: float = 1.0
    shift: float = 0.0
    is_weighted: bool = True

    def weights(self, fit, block):
        weights = block.weights if self.is_weighted else 1
        return self.factor * weights * (block.response - fit.linear(block) + self.shift)


class Unweighted(rf.Leverage):
    def information(self, fit, block):
        return None


class Square(rf.Predictor):
    def index(self, eta):
        return eta**2

    def index_gradient(self, eta):
        return eta[None]


@dataclass
class Flawed:
    """Weighted least squares, with one fault or none."""

    fault: str = ""
    supports = frozenset(["weights", "freq_weights", "offset"])

    def fit(self, design):
        x, y, w = design.dense(), design.response, design.weights
        y = y - design.offset * {"no offset": 0, "offset added": -1}.get(self.fault, 1)
        w = w**2 if self.fault == "squared weights" else w
        if self.fault == "last row":
            w[-1] = 0
        if self.fault == "first block":
            w[design.reduce(lambda block: [block.size])[0] :] = 0
        inverse = np.linalg.inv((x.T * w) @ x)
        params = inverse @ (x.T * w) @ y
        df = (len(y) if self.fault == "counts rows" else design.nobs) - len(params)
        scale = float(w @ (y - x @ params) ** 2 / df)
        extras = {
            "halved scores": {"capabilities": [Residual(factor=0.5)]},
            "large scores": {"capabilities": [Residual(factor=1.3)]},
            "unweighted scores": {"capabilities": [Residual(is_weighted=False)]},
            "unweighted leverage": {"capabilities": [Residual(), Unweighted()]},
            "llf of rows": {"statistics": {"llf": -len(y) / 2 * np.log(scale)}},
            "late scale": {"statistics": {"scale": lambda _: scale}, "capabilities": [Residual()]},
            "single scale": {
                "statistics": {"scale": np.float32(scale)},
                "capabilities": [Residual()],
            },
            "biased scores": {"capabilities": [Residual(shift=0.1)]},
            "gradient": {"predictors": {"square": Square()}},
            "lambda": {"statistics": {"one": lambda fit: 1}},
            "keeps rows": {"statistics": {"residuals": y - x @ params}},
            "": {"capabilities": [Residual()]},
        }.get(self.fault, {})
        cov = np.triu(inverse) if self.fault == "triangle" else inverse
        cov = cov * np.nan if self.fault == "no errors" else cov
        return rf.Estimate(params, scale * cov, df, **({"statistics": {"scale": scale}} | extras))


@pytest.mark.parametrize("variant", ["", "single scale"])
def test_a_right_plug_in_passes(data, variant):
    gappy = data.assign(x=data.x.mask(data.index % 20 == 0))
    assert rf.check_estimator(Flawed(variant), "y ~ x + g", gappy) is None


@pytest.mark.parametrize(
    ("fault", "message"), [("no errors", "nothing can be checked"), ("late scale", "as a number")]
)
def test_an_estimate_that_cannot_be_judged_does_not_pass(data, fault, message):
    with pytest.raises(rf.Error, match=message):
        rf.check_estimator(Flawed(fault), "y ~ x + g", data)


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ("triangle", "covariance"),
        ("last row", "row order"),
        ("squared weights", "weights against repeats"),
        ("counts rows", "frequency weights against repeats"),
        ("llf of rows", "frequency weights against repeats: llf"),
        ("no offset", "offset: it enters the fit times 0,"),
        ("offset added", "offset: it enters the fit times -1,"),
        ("large scores", "scores: their numeric gradient is 1.3 "),
        ("unweighted scores", "scores: with weights"),
        ("unweighted leverage", "leverages: with weights"),
        ("halved scores", "scores: their numeric gradient"),
        ("biased scores", "scores: they do not sum to zero"),
        ("gradient", "derivatives of predictions"),
        ("first block", "chunks against memory"),
        ("lambda", "pickling"),
        ("keeps rows", "holding no rows"),
    ],
)
def test_a_wrong_plug_in_is_caught(data, fault, check):
    with pytest.raises(rf.Error, match=f"- {check}"):
        rf.check_estimator(Flawed(fault), "y ~ x + g", data)


def test_a_close_fit_keeps_the_contract(data):
    # A step of far less than a standard error would be lost in the rounding of the coefficients.
    close = data.assign(y=3 * data.x + 1e-10 * data.y)
    rf.check_estimator(rf.ols("y ~ x", close).estimator, "y ~ x", close)
