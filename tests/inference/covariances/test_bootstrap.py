"""The pairs and the cluster bootstrap."""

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
