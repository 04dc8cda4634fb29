"""The medical layout and its forest plot."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import regformula as rf


@pytest.fixture
def trial():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"g": rng.choice(list("abc"), 400), "age": rng.normal(size=400)})
    data["y"] = rng.binomial(1, np.where(data.g == "c", 0.6, 0.3))
    return data.assign(t=rng.exponential(size=400), age=data.age.where(data.index > 9))


def medical(*fits, **options):
    return rf.compare(list(fits), layout="medical", **options)


def counts(data):
    return [f"{own.sum()}/{len(own)}" for _, own in data.groupby("g").y]


def test_levels_counts_and_ratios(trial):
    formula = "y ~ C(g, Treatment('b')) + age"
    table = medical(rf.logit(formula, trial).fit(), labels={"g": "Group"}).tables[0]
    assert list(table.index[:5]) == ["Group", "  a", "  b", "  c", "age"]
    assert list(table.columns) == ["Events/n", "Odds ratio (95% CI)", "p"]
    assert list(table.iloc[1:4, 0]) == counts(trial.dropna())
    assert table.iloc[2, 1] == "1 (reference)"
    other = smf.logit(formula, trial).fit(disp=0)
    ratio, (low, high) = np.exp(other.params["age"]), np.exp(other.conf_int().loc["age"])
    expected = ["", f"{ratio:.2f} ({low:.2f} to {high:.2f})", f"{other.pvalues['age']:.3f}"]
    assert list(table.loc["age"]) == expected


def test_counts_are_of_people_however_the_data_are_given(trial):
    cells = trial.groupby("g").y.agg(k="sum", n="size").reset_index()
    repeats = trial.groupby(["g", "y"]).size().reset_index(name="n")
    causes = trial.assign(c=np.where(trial.y, 2, trial.index % 2))
    fits = [
        rf.logit("cbind(k, n - k) ~ g", cells).fit(),
        rf.logit("I(k / n) ~ g", cells, weights="n").fit(),
        rf.logit("y ~ g", repeats, freq_weights="n").fit(),
        rf.logit("y ~ g", trial, sampling_weights="t").fit(),
        rf.logit("y ~ g", lambda: iter([trial[:150], trial[150:]])).fit(),
        rf.logit("y ~ g", trial.assign(y=np.where(trial.y, "yes", "no"))).fit(),
        rf.poisson("y ~ g", trial).fit(cov_type="HC0"),
        rf.coxph("Surv(t, y) ~ g", trial).fit(),
        rf.finegray("Surv(t, factor(c)) ~ g", causes, cause=2).fit(),
    ]
    for fit in fits:
        table = medical(fit).tables[0]
        assert list(table.iloc[1:4, 0]) == counts(trial)
        assert table.loc["Events/n"].iloc[1] == f"{trial.y.sum()}/400"


def test_each_model_has_its_own_reference_and_a_saved_one_no_counts(trial, tmp_path):
    whole, part = rf.ols("t ~ g", trial).fit(), rf.ols("t ~ g", trial, subset="g != 'a'").fit()
    part.save(tmp_path / "fit.json")
    with pytest.warns(rf.RegressionWarning, match="reference"):
        table = medical(whole, rf.load(tmp_path / "fit.json")).tables[0]
    assert list(table.columns[[0, 3]]) == ["(1): n", "(2): Coefficient (95% CI)"]
    assert table.iloc[1, 1] == table.iloc[2, 3] == "0 (reference)"
    assert table.iloc[3, 3].startswith(f"{part.params['g[T.c]']:.2f} (")


def test_the_forest_plot_has_the_tables_numbers(trial):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    res = rf.logit("y ~ g + age", trial).fit()
    table = medical(res)
    ax = table.plot().axes[0]
    assert set(table.tables[0].iloc[:5].to_numpy().flat) <= {text.get_text() for text in ax.texts}
    points = [line.get_xdata()[0] for line in ax.lines if line.get_marker() == "s"]
    assert points == pytest.approx([1, *np.exp(res.params[1:])])
    pyplot.close("all")


def cell(fit, name):
    ratio, (low, high) = np.exp(fit.params[name]), np.exp(fit.conf_int().loc[name])
    return f"{ratio:.2f} ({low:.2f} to {high:.2f})"


def test_crude_estimates_share_a_column(trial):
    crude, full = rf.logit("y ~ sw(g, age)", trial).fit(), rf.logit("y ~ g + age", trial).fit()
    report = rf.compare({"Crude": crude, "Adjusted": full}, layout="medical", rows={"Own": [1, 2]})
    table = report.tables[0]
    ratios = table["Crude: Odds ratio (95% CI)"]
    assert ratios["  c"] == cell(smf.logit("y ~ g", trial).fit(disp=0), "g[T.c]")
    assert ratios["age"] == cell(smf.logit("y ~ age", trial).fit(disp=0), "age")
    assert list(table["Crude: Events/n"].iloc[1:4]) == counts(trial)
    assert (table.shape[1], ratios["Events/n"], ratios["Own"]) == (6, "Varies", "1")
    assert crude[-1] is crude["y ~ age"]
    with pytest.raises(rf.Error, match="Several fits of the column '.1.' estimate 'a'"):
        medical(rf.logit("y ~ csw(g, age)", trial).fit(), full)
    with pytest.raises(rf.Error, match="only in a medical table"):
        rf.compare([crude, full])


def test_a_spline_is_named_and_has_no_ratios(trial):
    fits = rf.logit("y ~ g + sw0(ns(age, 3))", trial).fit().values()
    table = medical(*fits, labels={"age": "Age"}).tables[0]
    assert [label for label in table.index if "ns(" in label] == ["ns(Age, 3)"]
    assert list(filter(None, table.loc["ns(Age, 3)"])) == ["No", "Yes"]
    assert "ns(age, 3)[0]" in medical(*fits, keep="age").tables[0].index


def test_a_pooled_fit_has_counts_and_notes_for_readers(trial):
    sets = rf.Imputed([trial.fillna(0), trial.fillna(1)])
    report = medical(rf.coxph("Surv(t, y) ~ g + age", sets).fit())
    assert list(report.tables[0].iloc[1:4, 0]) == counts(trial)
    assert not any("FMI" in note or "imputations[" in note for note in report.notes)


def test_effects_keep_the_levels_together(trial):
    res = rf.logit("y ~ g", trial).fit()
    table = medical(res, res.slopes(), res.means("g")).tables[0]
    risks = trial.groupby("g").y.mean()
    differences = table["(2): Average slope (95% CI)"]
    assert differences["  a"] == "0 (reference)"
    assert differences["  c"].startswith(f"{risks['c'] - risks['a']:.2f} (")
    assert table.loc["g[c]", "(3): p"] == ""


def test_percentile_intervals(trial):
    res = rf.logit("y ~ age", trial).fit(cov_type="bootstrap", cov_kwds={"reps": 50, "seed": 0})
    low, high = np.exp(res.draws["age"].quantile([0.025, 0.975]))
    report = medical(res, interval="percentile", float_format="%.4f")
    assert report.tables[0].loc["age"].iloc[0].endswith(f"({low:.4f} to {high:.4f})")
    with pytest.raises(rf.Error, match='goes with show="ci"'):
        rf.compare([res], interval="percentile")
