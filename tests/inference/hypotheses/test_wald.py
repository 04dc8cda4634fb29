"""t, F and Wald tests, against statsmodels."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
import support
from support import close

import regformula as rf

LINEAR = (
    "body_mass_g ~ species * sex + bill_depth_mm + log(flipper_length_mm) + species:bill_depth_mm"
)


def test_a_chi_squared_test_on_the_scale_of_f(d):
    ours, theirs = (m.ols("y ~ x + z", d).fit() for m in (rf, smf))
    both = "x = 1, z = 1"
    close(ours.wald_test(both, use_f=False).fvalue, theirs.f_test(both).fvalue)


def test_a_t_test_has_intervals_at_any_level(d):
    ours, theirs = (m.ols("y ~ x + z", d).fit().t_test("x - z = 1") for m in (rf, smf))
    close(ours.conf_int(alpha=0.2), theirs.conf_int(alpha=0.2))


@pytest.mark.parametrize(
    "hypothesis",
    [
        "x = z",
        "x = z, C(g)[T.b] = 0",
        "2 * x - z / 3 = 1 + C(g)[T.c]",
        "C(g)[T.b] = C(g)[T.c] = 0.1",
        "I(x ** 2), Intercept = 1",
        np.eye(6)[3:5],
        (np.eye(6)[[0, 3]], [1, 0.3]),
    ],
    ids=str,
)
def test_hypotheses_match_statsmodels(panel, hypothesis):
    ours, theirs = (
        api.ols("y ~ C(g) + x + z + I(x**2)", panel).fit(cov_type="HC1", use_t=True)
        for api in (rf, smf)
    )
    for name in ("effect", "sd", "tvalue", "pvalue"):
        close(*(np.ravel(getattr(res.t_test(hypothesis), name)) for res in (ours, theirs)), 1e-8)
    for name in ("fvalue", "pvalue", "df_num", "df_denom"):
        close(*(getattr(res.f_test(hypothesis), name) for res in (ours, theirs)), 1e-8)
    close(
        *(res.wald_test(hypothesis, use_f=False, scalar=True).statistic for res in (ours, theirs))
    )


def test_nonlinear_and_faulty_hypotheses(birds):
    res = rf.ols(LINEAR, birds, weights="w").fit()
    test, (ratio, error) = (
        res.t_test("sex[T.male] / bill_depth_mm = 1"),
        support.R["linear"]["ratio"],
    )
    close([test.effect, test.sd, test.tvalue], [[ratio], [error], [(ratio - 1) / error]])
    close(res.f_test("sex[T.male] / bill_depth_mm = 1").fvalue, ((ratio - 1) / error) ** 2)
    assert res.f_test("bill_depth_mm = 1, 2 * bill_depth_mm = 2").df_num == 1
    for text, message in (
        ("bill_depth = 0", "bill_depth_mm"),
        ("Intercept = 1, Intercept = 2", "contradict"),
        ("1 = 2", "coefficient"),
    ):
        with pytest.raises(rf.Error, match=message):
            res.f_test(text)
