"""Time models and their methods on other sources and shapes of data, to find what scales badly."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import patsy
import polars as pl
import statsmodels.api as sm
import statsmodels.formula.api as smf
from lifelines import AalenJohansenFitter, KaplanMeierFitter
from lifelines.statistics import multivariate_logrank_test
from measure import duration, publish, ratio, show, table, timed
from methods import drawn
from scipy import special
from statsmodels.discrete.conditional_models import ConditionalLogit
from statsmodels.gam.api import BSplines, GLMGam
from statsmodels.imputation import mice
from statsmodels.othermod.betareg import BetaModel

import regformula as rf

PERIODS = 6
OTHER_COLUMNS = "group place stratum unit period cohort w y b share days cause z seen died".split()
SURVEY = rf.Survey("w", "stratum", "group")


@dataclass(frozen=True)
class Shape:
    """The numbers of rows, of numeric columns, of a factor's levels, and of rows in a group."""

    rows: int
    columns: int = 4
    levels: int = 3
    group: int = 60

    @property
    def terms(self):
        return " + ".join(["f", *(f"x{i}" for i in range(self.columns))])

    def data(self):
        rng, row = np.random.default_rng(0), np.arange(self.rows)
        group, place = np.divmod(row, self.group)
        unit, period = np.divmod(row, PERIODS)
        x = rng.normal(size=(self.columns, self.rows))
        noise, other = rng.normal(size=(2, self.rows))
        eta = 0.5 * x[0] - 0.3 * x[1]
        y = eta + 0.5 * rng.normal(size=group[-1] + 1)[group] + noise
        mean = special.expit(eta)
        columns = {
            "f": np.char.add("level ", rng.integers(self.levels, size=self.rows).astype(str)),
            "group": group,
            "place": place,
            "stratum": group // 2,
            "unit": unit,
            "period": period,
            "cohort": np.array([2, 3, 4, 100])[unit % 4],
            "w": rng.lognormal(5, 0.5, self.rows),
            "y": y,
            "b": 1.0 * (y > 0),
            "gappy": np.where(rng.random(self.rows) < 0.1, np.nan, y),
            "share": rng.beta(20 * mean, 20 * (1 - mean)),
            "days": np.ceil(300 * rng.exponential(np.exp(-eta))),
            "cause": rng.integers(3, size=self.rows),
            "z": (z := rng.normal(size=self.rows)),
            "seen": 1.0 * (z + x[0] + 0.5 * noise + other > 0),
        }
        data = pd.DataFrame({f"x{i}": values for i, values in enumerate(x)} | columns)
        return data.assign(died=1.0 * (data.cause > 0))


@dataclass(frozen=True)
class Work:
    """Our call and its nearest peer's. Each takes the terms of a formula and the data.

    A peer returns the same number as we do, to ``tolerance``. It runs on the large data only if
    ``peer_scales``. With ``fitted``, our call takes that fit in place of the terms.
    """

    ours: Callable
    peer: Callable | None = None
    tolerance: float = 1e-3
    peer_scales: bool = True
    fitted: Callable | None = None


def fit(function, formula, *arguments, options=None, **keywords):
    """Return a call that fits a formula in which {} stands for the terms."""
    return lambda terms, data: function(formula.format(terms), data, *arguments, **keywords).fit(
        **(options or {})
    )


def slope(call):
    def of_x0(terms, data):
        result = call(terms, data)
        return np.asarray(result.bse).size and result.params["x0"]

    return of_x0


def gee(api, structure):
    return slope(
        lambda terms, data: api.gee(
            f"b ~ {terms}", "group", data, family=sm.families.Binomial(), cov_struct=structure()
        ).fit()
    )


def imputed(terms, data):
    sets = rf.impute(data, m=5, exclude=OTHER_COLUMNS)
    return rf.ols(f"gappy ~ {terms}", sets).fit().params["x0"]


def their_imputed(terms, data):
    numbers = pd.get_dummies(data[["gappy", *terms.split(" + ")]], drop_first=True, dtype=float)
    numbers.columns = numbers.columns.str.replace(" ", "_")
    formula = f"gappy ~ {' + '.join(numbers.columns[1:])}"
    return mice.MICE(formula, sm.OLS, mice.MICEData(numbers)).fit(5, 5).params[1]


def their_gam(terms, data):
    """Fit at a given smoothness. statsmodels' search for one takes hundreds of such fits."""
    spline = BSplines(data[["z"]], df=[10], degree=[3])
    return GLMGam.from_formula(f"y ~ {terms}", data, smoother=spline, alpha=1.0).fit()


def their_curves(_, data):
    fits = [KaplanMeierFitter().fit(rows.days, rows.died) for _, rows in data.groupby("f")]
    return fits[0].predict(200)


def their_incidence(_, data):
    fitter = AalenJohansenFitter(seed=0).fit(data.days, data.cause, event_of_interest=1)
    return fitter.predict(200.5)


def their_matched(terms, data):
    columns = patsy.dmatrix(terms, data, return_type="dataframe").iloc[:, 1:]
    return ConditionalLogit(data.b, columns, groups=data.unit).fit(disp=0).params["x0"]


LOGIT = fit(rf.logit, "b ~ {}")
COX = fit(rf.coxph, "Surv(days, died) ~ {}")
CURVES = fit(rf.survfit, "Surv(days, died) ~ f")
GAM = fit(rf.gam, "y ~ {} + s(z)")
MIXED = fit(rf.mixedlm, "y ~ {} + (1 | group)")
SUNAB = fit(rf.ols, "y ~ {} + sunab(cohort, period) | unit + period", options={"cluster": "unit"})
MODELS = {
    "Sampling weights, logit": Work(slope(fit(rf.logit, "b ~ {}", sampling_weights="w"))),
    "Survey, logit": Work(slope(fit(rf.logit, "b ~ {}", survey=SURVEY))),
    "Survey, Cox": Work(slope(fit(rf.coxph, "Surv(days, died) ~ {}", survey=SURVEY))),
    "impute and pool, m = 5": Work(imputed, their_imputed, 0.1),
    "gls, AR(1)": Work(slope(fit(rf.gls, "y ~ {}", correlation="ar1(place | group)"))),
    "gls, unstructured": Work(slope(fit(rf.gls, "y ~ {} + us(period | unit)"))),
    "gls, a variance by level": Work(slope(fit(rf.gls, "y ~ {}", variance="by(f)"))),
    "mixedlm, AR(1)": Work(
        slope(fit(rf.mixedlm, "y ~ {} + (1 | group)", correlation="ar1(place | group)"))
    ),
    "gee, exchangeable": Work(*(gee(api, sm.cov_struct.Exchangeable) for api in (rf, smf))),
    "gee, AR(1)": Work(gee(rf, lambda: "ar1")),
    "gam": Work(slope(GAM), slope(their_gam), 0.05),
    "lasso": Work(lambda terms, data: fit(rf.lasso, "y ~ {}")(terms, data).params["x0"]),
    "ridge, logit": Work(lambda t, data: fit(rf.ridge, "b ~ {}", "binomial")(t, data).params["x0"]),
    "nls": Work(fit(rf.nls, "share ~ SSlogis(x0, top, middle, width)")),
    "betareg": Work(
        slope(fit(rf.betareg, "share ~ {}")),
        slope(fit(BetaModel.from_formula, "share ~ {}", options={"disp": 0})),
    ),
    "survfit": Work(
        lambda terms, data: CURVES(terms, data).survival(times=200)["survival"].iloc[0],
        their_curves,
    ),
    "survfit and logrank": Work(
        lambda terms, data: CURVES(terms, data).logrank().pvalue,
        lambda _, data: multivariate_logrank_test(data.days, data.f, data.died).p_value,
    ),
    "survfit and incidence": Work(
        lambda _, data: (
            rf.survfit("Surv(days, factor(cause)) ~ 1", data).fit().incidence(times=200).incidence
        ).iloc[0],
        their_incidence,
        tolerance=0.01,
        peer_scales=False,
    ),
    "finegray": Work(slope(fit(rf.finegray, "Surv(days, factor(cause)) ~ {}", cause=1))),
    "coxph, tt()": Work(
        slope(fit(rf.coxph, "Surv(days, died) ~ {} + tt(z)", tt=lambda x, t: x * np.log(t)))
    ),
    "conditional_logit": Work(
        slope(fit(rf.conditional_logit, "b ~ {} + strata(unit)")),
        their_matched,
        peer_scales=False,
    ),
    "sunab and att": Work(lambda terms, data: SUNAB(terms, data).att()),
    "A trend for each group": Work(slope(fit(rf.ols, "y ~ {} | group[place] + place"))),
    "heckman": Work(
        slope(lambda t, data: rf.heckman(f"y ~ {t}", data, selection=f"seen ~ {t} + z").fit())
    ),
    "Six estimations": Work(fit(rf.ols, "c(y, b) ~ {} + csw0(z, w)")),
}
METHODS = {
    "slopes, per 10 units": Work(lambda r, _: r.slopes({"x0": 10}), fitted=LOGIT),
    "slopes, pairs of groups": Work(
        lambda r, _: r.slopes("x0", by="f", pairwise=True), fitted=LOGIT
    ),
    "means, as ratios": Work(
        lambda r, _: r.means("f", pairwise=True, exponentiate=True), fitted=LOGIT
    ),
    "evaluate": Work(lambda r, data: r.evaluate(data)["auc"], fitted=LOGIT),
    "plot, effect over the rows": Work(
        lambda r, _: drawn(r.plot("effect", "x0", over="rows")), fitted=LOGIT
    ),
    "A medical table in Word": Work(
        lambda r, _: rf.compare([r], layout="medical").save(FOLDER / "table.docx"), fitted=LOGIT
    ),
    "smooths": Work(lambda r, _: r.smooths(), fitted=GAM),
    "plot, terms": Work(lambda r, _: drawn(r.plot("terms")), fitted=GAM),
    "plot, Kaplan-Meier": Work(lambda r, _: drawn(r.plot()), fitted=CURVES),
    "plot, Schoenfeld": Work(lambda r, _: drawn(r.plot("schoenfeld")), fitted=COX),
    "Cox curves over the rows": Work(
        lambda r, _: r.survival({"f": ["level 0", "level 1"]}, [100, 200], over="rows"), fitted=COX
    ),
    "Cox medians": Work(lambda r, data: r.predict(data, which="median"), fitted=COX),
    "Prediction intervals, known groups": Work(
        lambda r, data: r.get_prediction(data, groups=True).summary_frame(), fitted=MIXED
    ),
    "The interval of a wild test": Work(
        lambda r, _: r.wild_test("x0").conf_int(),
        fitted=fit(rf.ols, "y ~ {}", options={"cluster": "group"}),
    ),
}
_KEPT = tempfile.TemporaryDirectory()
FOLDER = Path(_KEPT.name)


def ours(work, shape, data):
    """Return the seconds and the value. Results cache, so each method gets a new fit."""
    if work.fitted is None:
        return timed(partial(work.ours, shape.terms, data))
    return timed(work.ours, lambda: (work.fitted(shape.terms, data), data))


def beside_peer(name, work, shape, data, options):
    """Return our seconds, and the cell with the peer's time over ours."""
    seconds, value = ours(work, shape, data)
    if work.peer is None or not (work.peer_scales or shape.rows < 1000):
        return seconds, ""
    their_seconds, expected = timed(partial(work.peer, shape.terms, data))
    if not np.isclose(value, expected, work.tolerance):
        return seconds, options.disagree(name, "the peer", value, expected)
    return seconds, ratio(their_seconds / seconds)


def beside_ours(work, shape, data, seconds):
    """Return the cell with our time on other data over that on the usual data."""
    try:
        return ratio(ours(work, shape, data)[0] / seconds)
    except rf.Error:
        # A plot has room for only so many panels or curves.
        return "refused"


def run(options):
    small, large = Shape(300, group=15), Shape(options.size(300_000) // 120 * 120)
    small_data, large_data = small.data(), large.data()
    large_data.to_parquet(FOLDER / "data.parquet")
    others = {
        "Polars": (large, pl.from_pandas(large_data)),
        "File": (large, FOLDER / "data.parquet"),
    }
    for title, change in [
        ("10× levels", {"levels": 30}),
        ("10× groups", {"group": 6}),
        ("10× columns", {"columns": 40}),
    ]:
        shape = replace(large, **change)
        others[title] = shape, shape.data()
    header = show(["Work", "300 rows", "Peer", f"{large.rows:,} rows", "Peer", *others])
    rows = []
    for name, work in (MODELS | METHODS).items():
        if options.wants(name):
            row = [name]
            for shape, data in (small, small_data), (large, large_data):
                seconds, peer = beside_peer(name, work, shape, data, options)
                row += [duration(seconds), peer]
            row += [beside_ours(work, *other, seconds) for other in others.values()]
            rows.append(show(row))
    if options.write:
        publish("speed.md", "scaling", table(header, rows))
