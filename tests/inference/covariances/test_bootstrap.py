"""The pairs and the cluster bootstrap."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from support import close, repeated

import regformula as rf


def test_the_cluster_bootstrap_has_statsmodels_clustered_df(panel):
    keywords = {"reps": 20, "progress": False}
    res = rf.ols("y ~ x", panel).fit(cov_type="bootstrap", cluster="year", cov_kwds=keywords)
    theirs = smf.ols("y ~ x", panel).fit(cov_type="cluster", cov_kwds={"groups": panel.year})
    close(res.pvalues, 2 * stats.t.sf(abs(res.tvalues), theirs.df_resid_inference))


def test_the_bootstrap_resamples_the_rows_that_frequencies_stand_for():
    """The error of a mean is then the standard deviation over the root of n."""
    data = pd.DataFrame({"y": [0.0, 1.0, 10.0], "f": [300, 90, 10]})
    model = rf.ols("y ~ 1", data, freq_weights="f")
    res = model.fit(cov_type="bootstrap", cov_kwds={"reps": 200})
    # 200 samples give an error to about 5%.
    close(res.bse, [stats.sem(repeated(data, "f").y, ddof=0)], 0.15)


@pytest.mark.parametrize("cluster", [None, "state"])
def test_the_bootstrap_is_seeded_and_near_the_sandwich(panel, cluster):
    model = rf.ols("y ~ x + z + g", panel)
    first, again, other = (
        model.fit(cov_type="bootstrap", cluster=cluster, cov_kwds={"seed": seed, "reps": 400})
        for seed in (1, 1, 2)
    )
    assert first.bse.equals(again.bse)
    assert not first.bse.equals(other.bse)
    # 400 samples give each error to about 3.5%.
    close(first.bse, model.fit(cov_type=None if cluster else "HC0", cluster=cluster).bse, 0.12)


def test_the_draws_are_the_fits_to_the_resamples(panel, tmp_path):
    data = panel.dropna()[:150]
    res = rf.ols("y ~ x + z", data).fit(cov_type="bootstrap", cov_kwds={"reps": 30, "seed": 1})
    first = data.iloc[np.random.default_rng(1).integers(150, size=150)]
    close(res.draws.iloc[0], smf.ols("y ~ x + z", first).fit().params)
    close(res.draws.cov(), res.cov_params())
    close(res.conf_int(0.2, method="percentile"), res.draws.quantile([0.1, 0.9]).T)
    res.save(tmp_path / "fit.json")
    with pytest.raises(rf.Error, match="saved model"):
        rf.load(tmp_path / "fit.json").conf_int(method="percentile")


def test_percentiles_widen_where_clusters_are_few(panel):
    data = panel.dropna().assign(few=lambda d: np.arange(len(d)) % 5)
    res = rf.ols("y ~ x", data).fit(cov_type="bootstrap", cluster="few", cov_kwds={"reps": 99})
    ends, plain = res.conf_int(method="percentile"), res.draws.quantile([0.025, 0.975]).T
    assert (ends[1] - ends[0] > plain[0.975] - plain[0.025]).all()


def test_only_the_bootstrap_has_draws(panel):
    res = rf.ols("y ~ x", panel).fit()
    assert not hasattr(res, "draws")
    with pytest.raises(rf.Error, match='cov_type="bootstrap"'):
        res.conf_int(method="percentile")
