"""Tukey's and Dunnett's adjustments, against SciPy's integrals and exact cases."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from statsmodels.stats.multitest import multipletests
from support import close, reference, repeated

import regformula as rf
from regformula.inference.effects import multiplicity


def one_way(levels, size):
    random = np.random.default_rng(0)
    codes = np.append(np.arange(2 * levels) // 2, random.integers(0, levels, (size - 2) * levels))
    x, noise = random.normal(size=(2, len(codes)))
    return pd.DataFrame({"f": codes, "x": x, "y": noise + 2 * codes / levels})


@pytest.mark.parametrize(("means", "df"), [(3, 1), (5, 2.5), (50, 450), (200, 12), (10, np.inf)])
def test_the_tail_of_pairs_is_the_studentised_range(means, df):
    t = np.array([0.3, 2, 3.3, 6])
    expected = stats.studentized_range.sf(np.sqrt(2) * t, means, df)
    close(multiplicity.of_pairs(means).tail(t, df), expected, atol=1e-10)


def test_the_far_tail_of_one_pair_is_that_of_t():
    t = np.array([5, 8, 14])
    close(multiplicity.of_pairs(2).tail(t, 30), 2 * stats.t.sf(t, 30))


def test_all_pairs_of_fifty_levels():
    table = rf.ols("y ~ C(f)", one_way(50, 10)).fit().means("f", pairwise=True).iloc[::200]
    distribution = stats.studentized_range(50, 450)
    close(table.p_value, distribution.sf(np.sqrt(2) * table.statistic.abs()), atol=1e-10)
    critical = (table.conf_high - table.estimate) / table.std_error
    close(distribution.sf(np.sqrt(2) * critical.iloc[0]), 0.05, 1e-8)


def test_two_hundred_independent_contrasts_follow_sidak():
    z = np.array([2, 3, 4, 7])
    expected = -np.expm1(200 * np.log1p(-2 * stats.norm.sf(z)))
    close(multiplicity.of_contrasts(np.eye(200)).tail(z, np.inf), expected, 1e-8)


@pytest.mark.parametrize(
    ("levels", "formula"),
    [(6, "y ~ C(f)"), (12, "y ~ C(f) + x"), (35, "y ~ C(f) + I(x + sin(f))")],
)
def test_dunnett_is_the_multivariate_t(levels, formula):
    res = rf.ols(formula, one_way(levels, 12)).fit()
    rows = res.means("f", contrasts="control").iloc[[1, -2]]
    errors, cov = res.bse.to_numpy()[1:levels], res.cov_params().to_numpy()[1:levels, 1:levels]
    joint = stats.multivariate_t(shape=cov / np.outer(errors, errors), df=res.df_resid, seed=1)
    ends = np.outer(rows.statistic.abs(), np.ones(levels - 1))
    expected = [1 - joint.cdf(end, lower_limit=-end, maxpts=50_000) for end in ends]
    close(rows.p_value, expected, atol=5e-4)


DETAILS = reference("details")


def test_bonferroni():
    res = rf.ols("weight ~ group", rf.datasets.load("datasets::PlantGrowth")).fit()
    table = res.means("group", pairwise=True, adjust="bonferroni")
    close([table["p_value"], table["conf_high"] - table["conf_low"]], DETAILS["bonferroni"])


def test_holms_p_values_never_fall_as_the_plain_ones_rise():
    y = np.add.outer([0, 2, 4.1], [0, 1, 2, 3]).ravel()
    data = pd.DataFrame({"g": np.repeat(list("abc"), 4), "y": y})
    plain = smf.ols("y ~ 0 + g", data).fit().t_test([[1, -1, 0], [1, 0, -1], [0, 1, -1]]).pvalue
    table = rf.ols("y ~ g", data).fit().means("g", pairwise=True, adjust="holm")
    close(table.p_value, multipletests(plain, method="holm")[1])


def test_an_empty_cell_is_not_among_tukeys_means(d):
    cells = repeated(d, "w").query("g == 'a' or g == 'b' and h == 'u'")
    with pytest.warns(rf.RegressionWarning):
        table = rf.ols("y ~ g * h", cells).fit().means(["g", "h"], pairwise=True)
    expected = stats.tukey_hsd(*(cell.y for _, cell in cells.groupby(["g", "h"]))).pvalue
    close(np.sort(table.p_value.dropna()), np.sort(expected[np.triu_indices(3, 1)]), 1e-6)
