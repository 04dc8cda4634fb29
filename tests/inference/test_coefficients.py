"""Intervals of coefficients, and coefficients as ratios or in standard deviations."""

import statsmodels.formula.api as smf
import support
from support import close, reference

import regformula as rf

DETAILS = reference("details")


LOGIT = "sex ~ species * bill_depth_mm + island + log(flipper_length_mm)"


def test_errors_of_odds_ratios(births):
    table = rf.logit("low ~ age + lwt", births).fit().odds_ratios()
    close(table["std_error"][1:], DETAILS["odds_ratio_errors"], 1e-7)


def test_a_logits_coefficient_per_sample_standard_deviation(d):
    expected = smf.logit("b ~ standardize(x, ddof=1)", d).fit(disp=0).params.iloc[1]
    close(rf.logit("b ~ x", d).fit().tidy(standardize=True).estimate["x"], expected, 1e-7)


def test_profile_intervals(birds):
    # R interpolates its profile by a spline.
    close(
        rf.logit(LOGIT, birds, var_weights="w").fit().conf_int(method="profile"),
        support.R["logit"]["profile"],
        1e-6,
    )
