"""Errors and labels name what the user knows, and their advice works."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import regformula as rf
from regformula.cli import main


@pytest.fixture(scope="module")
def data():
    random = np.random.default_rng(0)
    d = pd.DataFrame({"x": random.normal(size=400), "g": np.arange(400) % 40})
    d["t"], d["e"] = random.exponential(size=400), random.integers(2, size=400)
    return d.assign(n=d.e * random.poisson(3, 400), k=d.g % 3, f=random.choice(list("uvw"), 400))


def test_an_unknown_keyword(data):
    with pytest.raises(TypeError, match=r"^Result\.slopes\(\)"):
        rf.ols("t ~ x", data).fit().slopes(over=1)
    with pytest.raises(TypeError, match=r"missing, env\.$"):
        rf.ols("t ~ x", data, cluster="g")
    with pytest.raises(TypeError, match=r"^fit\(\).*'maxit'.*cluster.*maxiter"):
        rf.logit("e ~ x", data).fit(maxit=5)


@pytest.mark.parametrize(
    "model, response", [(rf.ordinal, "k"), (rf.zeroinfl, "n"), (rf.coxph, "Surv(t, e)")]
)
def test_a_model_with_no_mixed_form_advises_clusters(data, model, response):
    with pytest.raises(rf.FormulaError, match=r'no mixed form.*cluster="g"'):
        model(f"{response} ~ x + (1 | g)", data)
    assert model(f"{response} ~ x", data).fit(cluster="g").cov_type == "cluster"


@pytest.mark.parametrize(
    "family, advice",
    [("gamma", "mixedlm of the logarithm"), ("tweedie", "rf.glm"), ("quasipoisson", "negative_b")],
)
def test_each_family_that_mixedglm_lacks_has_its_own_advice(data, family, advice):
    with pytest.raises(rf.Error, match=f"not {family}. Use [^.]*.?{advice}"):
        rf.mixedglm("t ~ x + (1 | g)", data, family=family)


def test_the_command_fits_a_tweedie_family(data, tmp_path, capsys):
    data.to_csv(tmp_path / "data.csv", index=False)
    words = ["n ~ x", str(tmp_path / "data.csv"), "--family", "tweedie"]
    assert main(words) == 1
    assert "--var-power 1.5" in capsys.readouterr().err
    assert main([*words, "--var-power", "1.5"]) == 0


@pytest.mark.parametrize(
    "labels, event",
    [(["living", "dead"], "dead"), (["alive", "died"], "died"), (["a", "b"], "the event's label")],
)
def test_a_label_that_means_censoring_is_not_offered_as_the_event(data, labels, event):
    with pytest.raises(rf.DataError, match=f"== {event!r}"):
        rf.coxph("Surv(t, s) ~ x", data.assign(s=np.take(labels, data.e)))


def test_poisson_regression_of_events_gives_risk_ratios(data):
    fits = [rf.poisson(f, data).fit() for f in ("e ~ x", "e ~ x + offset(log(t))", "n ~ x")]
    scales = rf.compare(fits, exponentiate=True).tables[0].loc["Estimates"]
    assert scales.tolist() == ["Risk ratio", "Rate ratio", "Rate ratio"]


def test_a_cox_model_of_one_factor_draws_each_level(data):
    figure = rf.coxph("Surv(t, e) ~ f", data).fit().plot()
    legend = [text.get_text() for text in figure.axes[0].get_legend().get_texts()]
    plt.close(figure)
    assert legend == ["f = u", "f = v", "f = w"]
