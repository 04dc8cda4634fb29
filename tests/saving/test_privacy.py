"""No row of the data can be rebuilt from a saved file.

Each fit is saved, and each of the `ATTACKS` then guesses rows from what the file holds. A new
model is attacked once it is in `saved_models.FITS`. Add to `AWKWARD` any fit of it that has small
groups, and to `ATTACKS` any way to undo its own sums.
"""

import contextlib
import dataclasses

import numpy as np
import pandas as pd
import pytest
from saved_models import DATA, FILES, FITS

import regformula as rf
from regformula.interface.model import fit_of
from regformula.records import RECORD_OF
from regformula.saving import file
from regformula.saving.codec import Decoder
from regformula.saving.functions import Functions
from regformula.saving.snapshot import Snapshot
from regformula.saving.upgrades import upgrade

pytestmark = pytest.mark.filterwarnings("ignore::regformula.RegressionWarning")

# No two rows share a value of these, so a guess that has two of a row's values has found it.
SECRETS = ["x", "z", "y", "w", "u"]
ROW = np.arange(len(DATA))
ROWS = DATA.assign(
    # Thirty groups of five rows, ten of two and ten of one.
    person=np.select([ROW < 150, ROW < 170], [ROW // 5, ROW // 2], ROW),
    half=ROW % 4,
    # Four clusters, in one of which a single row is marked.
    marked=((ROW == 0) | ((ROW % 4 > 0) & (ROW % 3 == 0))).astype(int),
    time=np.random.RandomState(1).exponential(np.exp(DATA.x / 2)),
    entry=10.0 * (ROW // 2),
    never=DATA.b * (DATA.g != "c"),
    uneven=np.where(ROW % 5 == 0, 1e12, 1.5),
)


def sloped(d):
    a, b, c = np.random.RandomState(2).normal(size=(3, len(d)))[:, d.person]
    return d.assign(y=d.y + 2 * (a + b * d.x + c * d.z))


AWKWARD = {
    "coxph-untied": lambda d: rf.coxph("Surv(time, e) ~ x + z + w", d).fit(),
    "coxph-weights": lambda d: rf.coxph("Surv(time, e) ~ x + z", d, weights="u").fit(),
    "coxph-strata": lambda d: rf.coxph("Surv(time, e) ~ x + z + strata(person)", d).fit(),
    "coxph-aliased": lambda d: rf.coxph("Surv(time, e) ~ x + twice + z + strata(person)", d).fit(),
    "coxph-entry": lambda d: rf.coxph("Surv(entry, entry + time, e) ~ x + z", d).fit(),
    "coxph-monotone": lambda d: rf.coxph("Surv(time, e * (g != 'c')) ~ g * (x + z)", d).fit(),
    "coxph-ordered": lambda d: rf.coxph(
        "Surv(np.where(g == 'c', exp(x + z), time), e) ~ w + I(x * (g == 'c')) + I(z * (g == 'c'))"
        " + strata(g)",
        d,
    ).fit(),
    "ols-singletons": lambda d: rf.ols("y ~ x + z | person", d).fit(),
    "ols-two-way": lambda d: rf.ols("y ~ x + twice + z | person + k", d).fit(),
    "ols-uneven": lambda d: rf.ols("y ~ x + z | person", d, weights="uneven").fit(),
    "iv-singletons": lambda d: rf.iv("y ~ x | person | w ~ z", d).fit(),
    "poisson-singletons": lambda d: rf.poisson("t ~ x + z | person", d).fit(),
    **{
        f"ols-{name}-{cluster}": lambda d, name=name, cluster=cluster: rf.ols(
            "y ~ x + z + marked", d
        ).fit(cov_type=name, cluster=cluster)
        for name in ("cluster", "CR2", "CR3")
        for cluster in ("half", "person")
    },
    "logit-slopes": lambda d: rf.logit("never ~ g * (x + z)", d).fit(),
    "mnlogit-slopes": lambda d: rf.mnlogit("I(never + e * never) ~ g * (x + z)", d).fit(),
    "mixedlm-slopes": lambda d: rf.mixedlm("y ~ x + (x + z | person)", sloped(d)).fit(),
    "gls-serial": lambda d: rf.gls("y ~ x + z", d, correlation="ar1(time | person)").fit(),
    "mixedglm-slopes": lambda d: rf.mixedglm("t ~ x + (x + z | person)", d, "poisson").fit(),
    "quantreg-splines": lambda d: rf.quantreg("y ~ bs(x, df=5) + ns(z, 3)", d).fit(),
    "ols-bootstrap": lambda d: rf.ols("y ~ x + z", d).fit(
        cov_type="bootstrap", cov_kwds={"reps": 12, "progress": False}
    ),
}


def parts(value):
    """Yield a value and all that a file holds within it."""
    yield value
    if record := RECORD_OF.get(type(value)):
        value = [getattr(value, name) for name in record.fields]
    elif isinstance(value, (pd.DataFrame, pd.Series)):
        value = [value.to_numpy()]
    elif isinstance(value, dict):
        value = [*value.keys(), *value.values()]
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from parts(item)


def tagged(saved, tag):
    return [part for part in parts(saved) if getattr(RECORD_OF.get(type(part)), "tag", "") == tag]


def lines(saved):
    """Each line of each array, as it is and as the step from the line before."""
    for part in parts(saved):
        if isinstance(part, np.ndarray) and part.dtype.kind == "f" and part.size and part.ndim > 1:
            for table in (part.reshape(-1, part.shape[-1]), part.reshape(len(part), -1).T):
                yield from (table, np.diff(table, axis=0))


def risk_sets(saved):
    """The sums over two risk sets differ by the row that left."""
    for baseline in tagged(saved, "coxph.baseline"):
        totals = np.exp(baseline.log_totals)
        sums = totals[:, None] * baseline.slope / baseline.hazard[:, None]
        yield np.diff(sums, axis=0) / np.diff(totals)[:, None] + baseline.means[0, 1:]


def absorbed_levels(saved):
    """A row alone in its level is the sum of what its levels explain."""
    tables = saved.working.main.basis.effects
    if len(tables) == 2:
        yield (tables[0][:, None] + tables[1]).reshape(-1, tables[0].shape[1])


def cross_products(saved):
    """Where a dummy marks one row of a cluster, its line of X'X is that row."""
    working, matrices = saved.working, []
    for axes in tagged(saved, "cluster-axes"):
        vectors = axes.vectors[:, : len(working.coef)] @ np.linalg.inv(working.triangle)
        outer = np.einsum("j,jk,jl->jkl", axes.squares, vectors, vectors)
        matrices += [outer[axes.owners == owner].sum(axis=0) for owner in np.unique(axes.owners)]
    for shares in tagged(saved, "cluster-shares"):
        inverse = np.linalg.pinv(shares.root)
        matrices += list(inverse.T @ shares.heavy @ inverse)
    if len(working.predictors) == 1:
        basis = working.main.basis
        to_raw = np.linalg.pinv(basis.to_raw(np.eye(len(basis.kept))))
        for matrix in matrices:
            raw = to_raw.T @ matrix @ to_raw
            yield raw / raw[:, :1]


def separated_rows(saved):
    """A ray is a separated row, up to its scale and the units of the directions."""
    for separation in tagged(saved, "separation") + tagged(saved, "joint-separation"):
        null, rays = separation.null, separation.cone.rays
        if type(separation).__name__ == "Separation":
            rays = rays * (null.sizes @ np.abs(null.vectors))
        # The least row that departs so along each direction.
        rows = rays @ np.linalg.pinv(null.raw())
        yield from (rows / rows[:, [j]] for j in range(rows.shape[1]))
        own = rays / np.abs(null.vectors).max(axis=0)
        yield from (own / own[:, [j]] for j in range(own.shape[1]))


def random_slopes(saved):
    """A level with one row has the modes D z r, and has gained the information z z'."""
    for levels in tagged(saved, "mixed.levels"):
        roots = [c.root for c in tagged(saved, "mixed.component") if c.group == levels.group]
        if len(roots) == 1:
            prior = roots[0] @ roots[0].T
            for along_z in (levels.modes, prior[0, :, None] - levels.covariances[0]):
                rows = (np.linalg.pinv(prior) @ along_z).T
                yield rows / rows[:, :1]


ATTACKS = [lines, risk_sets, absorbed_levels, cross_products, separated_rows, random_slopes]


def rebuilt(saved, data):
    """Return the attacks that find two secret values of a row, be they raw or centred."""
    centres = {0.0, *(c for layout in tagged(saved, "layout") for c in layout.centres)}
    secrets = data[SECRETS].to_numpy()
    targets = np.concatenate([(secrets - centre).ravel() for centre in centres])
    cells = np.tile(np.arange(secrets.size), len(centres))
    # Each centre is a value of its own column, which makes zeros that prove nothing.
    cells, targets = cells[targets != 0], targets[targets != 0]
    order = np.argsort(targets)
    cells, targets, found = cells[order], targets[order], set()
    for attack in ATTACKS:
        with np.errstate(all="ignore"):
            guesses = list(attack(saved))
        for table in guesses:
            places = np.searchsorted(targets, table - 1e-7).clip(max=len(targets) - 1)
            line, column = np.nonzero(np.abs(targets[places] - table) < 1e-7)
            hits = {*zip(line, cells[places[line, column]], strict=True)}
            if len(hits) > len({(line, cell // len(SECRETS)) for line, cell in hits}):
                found.add(attack.__name__)
    return found


def contents(path):
    """Return the records in a file, as they were read."""
    model, version = file.read(path)
    names = (model[key] for key in ("formula", "expressions", "columns", "constants"))
    return Decoder(Functions(*names, {})).read(upgrade(model["fit"], version))


@pytest.mark.parametrize("name", FITS | AWKWARD)
def test_no_row_can_be_rebuilt(name, tmp_path):
    result = (FITS | AWKWARD)[name](ROWS)
    result.save(tmp_path / "model.json")
    saved = contents(tmp_path / "model.json")
    assert rebuilt(saved, ROWS) == set()
    assert not any(len(ROWS) in p.shape for p in parts(saved) if isinstance(p, np.ndarray))


@pytest.mark.parametrize(
    ("name", "attack"),
    [
        ("coxph-untied", risk_sets),
        ("coxph-strata", lines),
        ("ols-singletons", lines),
        ("ols-two-way", absorbed_levels),
        ("ols-CR2-half", cross_products),
        ("ols-cluster-half", cross_products),
        ("logit-slopes", separated_rows),
        ("mnlogit-slopes", separated_rows),
        ("mixedlm-slopes", random_slopes),
    ],
)
def test_each_attack_succeeds_on_the_fit_in_memory(name, attack):
    fit = fit_of(AWKWARD[name](ROWS))
    degrees = fit.covariance.degrees
    covariance = dataclasses.replace(fit.covariance, degrees=degrees and degrees.without_rows(fit))
    whole = dataclasses.replace(
        Snapshot.of(fit),
        working=fit.working,
        covariance=covariance,
        capabilities=fit.estimate.capabilities,
    )
    assert attack.__name__ in rebuilt(whole, ROWS)


@pytest.mark.parametrize("name", [name for name in AWKWARD if name.startswith("coxph")])
def test_a_saved_curve_has_five_digits_and_no_errors(name, tmp_path):
    result = AWKWARD[name](ROWS)
    result.save(tmp_path / "model.json")
    expected = result.survival(ROWS[:8])
    with pytest.warns(rf.RegressionWarning, match="no standard errors"):
        found = rf.load(tmp_path / "model.json").survival(ROWS[:8])
    assert found.time.equals(expected.time)
    assert found[["std_error", "conf_low", "conf_high"]].isna().all(axis=None)
    # Beside an infinite coefficient, a limit that rests on single rows is not saved.
    kept = found.survival.notna() if name.endswith(("ordered", "monotone")) else slice(None)
    assert len(found.survival[kept]) > len(found) / 2
    np.testing.assert_allclose(found.survival[kept], expected.survival[kept], atol=5e-6)


def test_saving_an_old_cox_file_again_drops_its_sums(tmp_path):
    old = rf.load(FILES / "coxph.v1.json")
    old.save(tmp_path / "once.json")
    rf.load(tmp_path / "once.json").save(tmp_path / "twice.json")
    assert "coxph.baseline" not in (tmp_path / "once.json").read_text()
    expected, found = (r.survival(ROWS[:3]) for r in (old, rf.load(tmp_path / "twice.json")))
    assert expected.std_error.notna().all()
    np.testing.assert_allclose(found.survival, expected.survival, atol=5e-6)


@pytest.mark.parametrize("name", AWKWARD)
def test_what_is_kept_stays_right(name, tmp_path):
    result = AWKWARD[name](ROWS)
    result.save(tmp_path / "model.json")
    loaded = rf.load(tmp_path / "model.json")
    assert loaded.tidy().equals(result.tidy())
    options = {"groups": True} if name.startswith("mixed") else {}
    found, expected = (np.array(r.predict(ROWS, **options)) for r in (loaded, result))
    kept = ~np.isnan(found)
    np.testing.assert_array_equal(found[kept], expected[kept])
    lost = np.mean(~kept & ~np.isnan(expected))
    assert lost <= (0.3 if name.endswith(("slopes", "monotone", "ordered")) else 0)


@pytest.mark.parametrize("function", [rf.ols, rf.poisson])
@pytest.mark.parametrize(("clusters", "size"), [(12, 20), (12, 5), (30, 10), (60, 5)])
def test_clustered_answers_are_the_fits_own_or_refused(function, clusters, size, tmp_path):
    rng, rows = np.random.default_rng(clusters), clusters * size
    d = pd.DataFrame({"id": np.arange(rows) // size, "x": rng.normal(size=rows)})
    d = d.assign(w=rng.lognormal(size=clusters)[d.id], rare=1.0 * (rng.random(rows) < 0.15))
    result = function("y ~ x + w + rare", d.assign(y=rng.poisson(3, rows))).fit(cluster="id")
    result.save(tmp_path / "model.json")
    loaded, answered = rf.load(tmp_path / "model.json"), 0
    questions = [lambda r, i=i: r.get_prediction(d[i : i + 1]).conf_int() for i in range(0, 60, 4)]
    questions += [lambda r, h=h: r.wald_test(h).pvalue for h in ("x, rare", "x, w", "x + w")]
    for ask in questions:
        with contextlib.suppress(rf.DataError):
            np.testing.assert_allclose(ask(loaded), ask(result), rtol=1e-12)
            answered += 1
    assert loaded.tidy().equals(result.tidy())
    # With many clusters, sums over all of them show that most of the usual tests hold.
    assert clusters < 60 or answered > len(questions) / 2


def test_sums_over_clusters_do_not_point_to_a_far_row(tmp_path):
    rng = np.random.default_rng(0)
    d = pd.DataFrame(rng.normal(size=(400, 3)), columns=["x", "z", "y"]).assign(id=range(400))
    d.loc[0, ["x", "z"]] = 7, -3
    rf.ols("y ~ x + z", d).fit(cluster="id").save(tmp_path / "model.json")
    [shares] = rf.load(tmp_path / "model.json")._fit.covariance.shares
    for matrix in (*shares.totals, *shares.correlated):
        np.testing.assert_array_equal(matrix, matrix[0, 0] * np.eye(3))


def test_net_effects_predict_as_dummies_do(tmp_path):
    d = ROWS.assign(trait=np.sin(ROWS.person))[:170]
    rf.ols("y ~ x + twice + trait | person + k", d).fit().save(tmp_path / "model.json")
    loaded = rf.load(tmp_path / "model.json")
    dummies = pd.get_dummies(d[["person", "k"]].astype(str), dtype=float).assign(x=d.x)
    expected = dummies @ np.linalg.lstsq(dummies, d.y, rcond=None)[0]
    np.testing.assert_allclose(loaded.predict(d), expected, atol=1e-7)
    assert loaded.predict(d.assign(trait=d.trait + 1)).isna().all()
