"""A loaded model gives the fit's own answers to the last bit, or says that it needs the rows."""

import functools
import inspect
import pickle

import dateutil.tz
import numpy as np
import pandas as pd
import pytest
import saved_models
from saved_models import DATA, FILES, FITS, NEW, PANEL, answers
from scipy import special

import regformula as rf
from regformula.numerics.separation import Separation
from regformula.records import RECORD_OF
from regformula.saving.snapshot import KnownDegrees

pytestmark = pytest.mark.filterwarnings("ignore::regformula.RegressionWarning")

NEEDS_ROWS = "which a saved model does not hold"
fitted = functools.cache(saved_models.fit)


@pytest.fixture
def reload(tmp_path):
    def through_a_file(result, env=None):
        result.save(tmp_path / "model.json")
        return rf.load(tmp_path / "model.json", env)

    return through_a_file


def check_same(loaded, original, new=NEW):
    assert repr(loaded) == repr(original)
    assert loaded.summary().as_latex() == original.summary().as_latex()
    assert loaded.model.formula == original.model.formula
    found = answers(loaded, new)
    for name, expected in answers(original, new).items():
        if name not in found and isinstance(loaded._fit.covariance.degrees, KnownDegrees):
            continue
        if name == "survival" and original._fit.name in ("CoxPH", "Fine-Gray"):
            np.testing.assert_allclose(found[name].survival, expected.survival, atol=5e-6)
        else:
            assert found[name].equals(expected), name


def test_every_model_function_has_a_case():
    functions = {name: getattr(rf, name) for name in rf.__all__}
    models = {
        name
        for name, item in functions.items()
        if inspect.isfunction(item) and item.__annotations__.get("return") == "Model"
    }
    assert models <= {name.split("-")[0] for name in FITS}


def test_every_predictor_and_separation_is_declared():
    kinds, undeclared = [rf.Predictor, Separation], set()
    for kind in kinds:
        kinds += kind.__subclasses__()
        is_ours = kind.__module__.startswith(("regformula.models", "regformula.numerics"))
        if is_ours and not inspect.isabstract(kind) and kind not in RECORD_OF:
            undeclared.add(kind.__name__)
    assert not undeclared


@pytest.mark.parametrize("name", FITS)
def test_each_model(name, reload):
    check_same(reload(fitted(name)), fitted(name))


COVARIANCES = {
    **{name: {"cov_type": name} for name in ("HC0", "HC2")},
    # No level of g is alone in one of these clusters, so they are saved as they are.
    **{name: {"cov_type": name, "cluster": "k"} for name in ("cluster", "CR2", "CR3")},
    **{
        name: {"cov_type": name, "cov_kwds": {"maxlags": 2}}
        for name in ("HAC", "hac-panel", "hac-groupsum")
    },
    "bootstrap": {"cov_type": "bootstrap", "cov_kwds": {"reps": 12, "progress": False}},
}


@pytest.mark.parametrize("name", COVARIANCES)
def test_each_covariance(name, reload):
    result = rf.poisson("c ~ x + g", DATA, panel=PANEL).fit(**COVARIANCES[name])
    check_same(loaded := reload(result), result)
    assert "joint" in answers(loaded)


def test_a_dateutil_zone_keeps_its_summer_time(reload):
    d = DATA.assign(local=DATA.day.dt.tz_convert(dateutil.tz.gettz("Europe/Paris")))
    d["week"] = d.local[DATA.k * 40].array
    result = rf.ols("y ~ local.dt.hour + local + C(week)", d).fit()
    # New rows are converted to the fit's zone, in which midnight in London is 1 or 2 o'clock.
    new = d.assign(local=DATA.day)[::20]
    assert reload(result).predict(new).equals(result.predict(new))


@pytest.mark.parametrize("dtype", [object, "S1", "category"])
def test_levels_that_are_bytes(dtype, reload):
    d = DATA.assign(g=DATA.g.str.encode("ascii").astype(dtype))
    loaded, expected = reload(rf.ols("y ~ g", d).fit()), rf.ols("y ~ g", DATA).fit()
    assert loaded.params.equals(expected.params)
    assert loaded.predict(d).equals(expected.predict(DATA))


def test_chunks_gaps_and_arrays(reload):
    d = DATA.assign(x=DATA.x.mask(DATA.k == 0), u=DATA.u.mask(DATA.h == 0, 0))
    streamed = rf.logit("b ~ x + g", lambda: [d[:90], d[90:]], weights="u").fit()
    check_same(reload(streamed), streamed)
    given = rf.poisson("c ~ x", d, offset=d.z.to_numpy(), subset="year > 0").fit(cluster=d.h)
    assert reload(given).predict(d, offset=d.z).equals(given.predict(d, offset=d.z))


def test_parts_of_fits_and_loaded_fits_are_saved_too(reload):
    for result in (fitted("iv").first_stage["w"], fitted("ols").partial("x"), reload(fitted("iv"))):
        check_same(reload(result), result)


def test_a_loaded_fit_pickles_and_compares(reload):
    originals = [fitted(name) for name in ("ols", "logit", "mixedlm")]
    loaded = [pickle.loads(pickle.dumps(reload(result))) for result in originals]
    assert str(rf.compare(loaded)) == str(rf.compare(originals))
    assert "cannot be checked" in " ".join(rf.compare(loaded[2:] * 2).notes)
    assert loaded[0].anova().equals(originals[0].anova())
    assert loaded[0].equation() == originals[0].equation()


@pytest.mark.parametrize(
    "use",
    [
        lambda r: r.resid,
        lambda r: r.predict(),
        lambda r: r.anova(),
        lambda r: r.slopes(),
        lambda r: r.means("g"),
        lambda r: r.conf_int(method="profile"),
        lambda r: r.diagnostics(),
        lambda r: r.get_influence().hat_matrix_diag,
        lambda r: r.update(". ~ . + z"),
        lambda r: r.model.fit(),
        lambda r: r.model.exog,
        lambda r: r.validate(),
    ],
    ids="resid fitted anova slopes means profile checks influence update fit exog validate".split(),
)
def test_what_needs_rows_says_so(use):
    with pytest.raises(rf.Error, match=NEEDS_ROWS):
        use(rf.load(FILES / "logit.v1.json"))


def test_cr2_with_tiny_clusters_keeps_only_the_coefficients_tests(reload):
    result = rf.ols("y ~ x + z", DATA.assign(pair=DATA.index // 2)).fit(
        cov_type="CR2", cluster="pair"
    )
    loaded = reload(result)
    assert loaded.tidy().equals(result.tidy())
    with pytest.raises(rf.Error, match=NEEDS_ROWS):
        loaded.t_test("x = z")


def test_the_file_does_not_grow_with_the_rows(tmp_path):
    random = np.random.default_rng(0)
    d = pd.DataFrame(random.normal(size=(5000, 6)), columns=list("yabcde"))
    d["g"], d["who"] = random.integers(14, size=5000), [f"secret{i // 2}" for i in range(5000)]
    for model in (rf.ols, rf.rlm):
        result = model("y ~ a + b + c + d + e + C(g)", d.astype({"who": "category"})).fit(
            cluster="who"
        )
        result.save(tmp_path / "model.json")
        text = (tmp_path / "model.json").read_text()
        assert len(result.params) == 19 and len(text) < 15_000 and "secret" not in text


def test_the_callers_functions_are_given_again(reload):
    def f(x):
        return x**3

    result = rf.ols("y ~ f(x) + erf(z)", DATA, env={"f": f, "erf": special.erf}).fit()
    check_same(reload(result, {"f": f, "erf": special.erf}), result)
    with pytest.raises(rf.FormulaError, match=r"f\(\) is unknown.*env="):
        reload(result, {"erf": special.erf})
    with pytest.raises(rf.DataError, match="function has changed"):
        reload(result, {"f": np.abs.__call__, "erf": special.erf}).predict(NEW)


@pytest.mark.parametrize("term", ["share(u)", "above(u)", "u.shift(1)"])
def test_a_term_that_looks_at_other_rows_predicts_nothing(term, reload):
    env = {"share": lambda u: u / u.max(), "above": lambda u: u > u.median()}
    result = rf.ols(f"y ~ {term}", DATA, env=env).fit()
    loaded = reload(result, env)
    assert repr(loaded) == repr(result)
    with pytest.raises(rf.DataError, match=NEEDS_ROWS):
        loaded.predict(NEW)


def test_a_formula_that_env_forbids_is_refused_at_once(reload):
    with pytest.raises(rf.FormulaError, match="cannot be saved.*apply"):
        reload(rf.ols("y ~ u.apply(np.log)", DATA).fit())


class Ridge:
    def __init__(self, **more):
        self.more = more

    def fit(self, design):
        inverse = np.linalg.inv(design.gram() + np.eye(len(design.names)))
        params = inverse @ design.tdot(design.response)
        statistics = {"penalty": 1.0, "each_row": design.response}
        return rf.Estimate(params, inverse, design.nobs - 2, statistics=statistics, **self.more)


class Doubled(rf.Predictor):
    def index(self, eta):
        return 2 * eta


def test_plug_ins(reload):
    result = rf.model("y ~ x", DATA, Ridge()).fit()
    check_same(reload(result), result)
    with pytest.raises(rf.Error, match=NEEDS_ROWS):
        _ = reload(result).each_row
    with pytest.raises(rf.Error, match="cannot be saved: it needs Doubled"):
        reload(rf.model("y ~ x", DATA, Ridge(predictors={"mean": Doubled()})).fit())
