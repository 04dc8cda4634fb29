"""Pairs of writings that must mean the same.

Each function takes a plain writing and returns a `Pair`, or None if the model has no such pair.
"""

import atexit
import re
import tempfile
import zlib
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import statsmodels.api as sm
from drawing import Writing

import regformula as rf

FOLDER = tempfile.TemporaryDirectory()
atexit.register(FOLDER.cleanup)
BY_POSITION = r"^HAC|Durbin-Watson|Breusch-Godfrey"
BY_ROW = r"^(fitted values|residuals|influence)"
# A Cox model's risks are relative to a row with each column at its mean, or an indicator at 0.
RELATIVE = (rf.coxph, rf.finegray, rf.conditional_logit)
RELATIVE_RISKS = r"^(predictions|intervals|fitted|slopes|margins|(standardised )?means)"
COEFFICIENTS = r"^(coefficients|HC\d|HAC|CR\d|clusters|two-way clusters|bootstrap)"


@dataclass(frozen=True)
class Pair:
    """Two writings. The patterns are searched for in "question: row/column".

    `differ` matches what rightly differs between them, `one_sided` what only one of them need
    report, and `may_lack` what the second may give as NaN. Unless `may_refuse`, what one
    answers the other must answer too.
    """

    first: Writing
    second: Writing
    differ: str = "^$"
    one_sided: str = "^$"
    may_lack: str = "^$"
    may_refuse: bool = False
    tolerance: float = 0.0


# A column with two values


def boolean(plain):
    other = plain.with_columns(treated=lambda d: d.treated == 1)
    other = replace(other, renamed={r"treated\[T.True\]": "treated"})
    return Pair(plain, other, differ="^anova 3")  # A number is held at 0, and labels are averaged.


def two_labels(plain):
    other = plain.with_columns(treated=lambda d: d.treated.map({0: "no", 1: "yes"}))
    other = replace(other, renamed={r"treated\[T.yes\]": "treated"})
    return Pair(plain, other, differ="^anova 3")


def recoding(plain):
    other = plain.with_columns(treated=lambda d: 3 + 4 * d.treated)
    formula = plain.formula.replace("treated", "ifelse(treated == 7, 1, 0)")
    renamed = {r"ifelse\(treated == 7, 1, 0\)": "treated"}
    return Pair(plain, replace(other, formula=formula, renamed=renamed))


# Rows that stand for several


def frequencies(plain):
    repeated = replace(plain, data=plain.data.loc[plain.data.index.repeat(plain.data.repeats)])
    other = plain.with_keywords(freq_weights="repeats")
    return Pair(repeated, other, may_lack=BY_POSITION, may_refuse=True)


def grouped_counts(plain):
    if not plain.formula.startswith("event"):
        return None
    plain = plain.with_keywords(var_weights=None)
    trials = plain.data.loc[plain.data.index.repeat(plain.data.repeats)]
    is_flipped = np.random.RandomState(0).rand(len(trials)) < 0.25
    trials = trials.assign(event=np.where(is_flipped, 1 - trials.event, trials.event))
    grouped = plain.data.assign(events=trials.event.groupby(level=0).sum())
    formula = plain.formula.replace("event", "cbind(events, repeats - events)")
    # What takes a row as its unit differs: the saturated model, n, and the rows' own scores.
    by_unit = r"^(statistics: (?!llr_pvalue|df_model)|HC|CR|HAC|residuals|influence|cross.*/nobs)"
    corrected_by_n = r"^(clusters|two-way clusters|clustered anova)"
    differ = f"{by_unit}|{corrected_by_n}|Overdispersion|/(df_resid|(resid_)?deviance|aic|bic|llf)$"
    return Pair(replace(plain, data=trials), replace(plain, formula=formula, data=grouped), differ)


def proportions(plain):
    if not (pair := grouped_counts(plain)):
        return None
    counts = pair.second
    formula = counts.formula.replace("cbind(events, repeats - events)", "I(events / repeats)")
    return Pair(counts, replace(counts, formula=formula).with_keywords(weights="repeats"))


# Sampling weights


def sampled(plain, weights):
    return plain.with_keywords(var_weights=None, sampling_weights=weights)


def scale_of_sampling_weights(plain):
    if "sampling_weights" in plain.kind.refuses:
        return None
    return Pair(sampled(plain, "w"), sampled(plain, "1234.5 * w"))


def fractional_weights(plain):
    is_measured = re.match("(y|time) ~", plain.formula)
    if is_measured or "sampling_weights" in plain.kind.refuses:
        return None
    return Pair(sampled(plain, "w"), plain.with_keywords(var_weights=None, weights="w"))


def sampled_frequencies(plain):
    return None if "sampling_weights" in plain.kind.refuses else frequencies(sampled(plain, "w"))


def sampled_chunks(plain):
    if "sampling_weights" in plain.kind.refuses or absorbs(plain):
        return None
    if plain.kind.function in (*RELATIVE, rf.survfit, rf.quantreg, rf.ridge, rf.rlm):
        return None
    return chunks(sampled(plain, "w"))


def surveyed(plain):
    survey = rf.Survey("w", strata="wave", clusters="town")
    return plain.with_keywords(var_weights=None, survey=survey)


def survey_domain(plain):
    """A subset and weights of zero both keep all the design's units."""
    if "sampling_weights" in plain.kind.refuses:
        return None
    inside = plain.data.town > 1
    domain = surveyed(plain).with_keywords(subset=inside)
    weightless = replace(surveyed(plain), data=plain.data.assign(w=plain.data.w * inside))
    return Pair(domain, weightless, one_sided=BY_ROW)


# Absorbed factors


def absorbs(plain):
    return re.search(r" \| site(?!\))", plain.formula) is not None


def dummies(plain):
    if not absorbs(plain) or "site[" in plain.formula:
        return None
    formula = plain.formula.replace(" | site", " + C(site)").replace("+ wave", "+ C(wave)")
    # With absorbed factors, those terms come first, and tests of the whole model are of the
    # regressors alone. Two-way clusters then have fixest's correction, not statsmodels'.
    whole_model = r"^statistics: (df_model|fvalue|f_pvalue|llr_pvalue)|Breusch|White|RESET"
    differ = f"{whole_model}|^anova 1|^vif|^two-way"
    if plain.kind.function is rf.logit:
        # A fold may leave a site one outcome. Its dummy is then infinite, and its effect unknown.
        differ += "|^cross-validation"
    errors = r"^(slopes|ratios|standardised|margins).*/(std_error|Std|statistic|p_value|conf_)"
    only_dummies = r"Intercept|C\((site|wave)\)|^margins: (site|wave)"
    written_out = replace(plain, formula=formula)
    return Pair(written_out, plain, differ, only_dummies, errors, may_refuse=True)


def redundant_factor(plain):
    if not absorbs(plain):
        return None
    other = plain.with_columns(region=lambda d: d.site // 3)
    return Pair(plain, replace(other, formula=plain.formula.replace("| site", "| region + site")))


# Units, origins and orders


def units(plain):
    other = replace(plain.with_columns(x=lambda d: d.x * 1e6), unit=1e-6)
    # The restricted likelihood has the determinant of the design's cross-products in it.
    is_reml = plain.kind.function in (rf.mixedlm, rf.gls)
    return Pair(plain, other, "^statistics: (llf|aic|bic|deviance)" if is_reml else "^$")


def origin(plain):
    # Moving x changes the coefficients of the terms within its own, and the tests of those.
    has_square = "**" in plain.formula or plain.kind.function is rf.polynomial
    highest = r"x ?\*\* ?2" if has_square else r"\bx\b"
    differ = rf"{COEFFICIENTS}: (?!.*{highest})|^anova 3|^vif|^influence: .*dfb_"
    if has_square:
        differ += r"|anova( 2)?: x/"
    if plain.kind.function in RELATIVE and " * " in plain.formula:
        differ += f"|{RELATIVE_RISKS}|hazards: (?!GLOBAL)"
    return Pair(plain, plain.with_columns(x=lambda d: d.x + 1000), differ)


def response_units(plain):
    plain = plain.with_keywords(offset=None)
    if not any(name in plain.formula.split("~")[0] for name in ("y", "time")):
        return None
    other = plain.with_columns(y=lambda d: d.y * 1e-7, time=lambda d: d.time * 1e5)
    is_logged = "time" in plain.formula
    differ = r"^(?!.*/(statistic|p_value|F|df|PR.*)$)|Log\(scale\)"
    return Pair(plain, other, differ + ("|Intercept|^(standardised )?means" if is_logged else ""))


def row_order(plain):
    shuffled = plain.data.sample(frac=1, random_state=0)
    return Pair(plain, replace(plain, data=shuffled), differ=BY_POSITION)


def reference_level(plain):
    other = plain.with_columns(g=lambda d: pd.Categorical(d.g, list("cab")))
    differ = rf"{COEFFICIENTS}|g\[T|dfb_|^pairs|^vif|^wild"
    if plain.kind.function in (rf.mixedlm, rf.gls):
        # Satterthwaite's df for several restrictions depend a little on how they are written.
        differ += r"|^anova.*g/(df_denom|PR)|^joint test: p_value"
    if plain.kind.function in RELATIVE:
        differ += f"|{RELATIVE_RISKS}|hazards: (?!GLOBAL|g/)"
    return Pair(plain, other, differ)


# Rows and columns that add nothing


def unused_rows(plain):
    """Add wild rows, which a missing value, the subset and a weight of 0 leave out."""
    weights = "freq_weights" if plain.kind.function is rf.survfit else "var_weights"
    plain = plain.with_keywords(**{weights: "w"})
    wild = plain.data.iloc[:30].assign(x=lambda d: 9 * d.x, y=-50.0, town=99)
    wild = wild.set_axis(range(1000, 1030))
    wild.loc[1000:1009, ["x", "time"]] = np.nan
    wild.loc[1010:1019, "w"] = 0.0
    rows = pd.concat([plain.data.iloc[:100], wild, plain.data.iloc[100:]])
    rows["is_kept"] = rows.index < 1020
    other = replace(plain, data=rows).with_keywords(subset="is_kept")
    return Pair(plain, other, one_sided=BY_ROW + r": 101\d")


def aliased_column(plain):
    if plain.kind.function is rf.polynomial:
        return None
    other = plain.with_columns(spare=lambda d: 1.0 + 0 * d.x)
    formula = re.sub(r"([+*] g)\b", r"\1 + spare", plain.formula)
    # A constant is aliased with the intercept, which then cannot be tested or adjusted for.
    return Pair(plain, replace(other, formula=formula), differ="spare|^vif|^anova 3: Intercept")


def offset_in_formula(plain):
    if "offset" in plain.kind.refuses:
        return None
    formula = plain.formula.replace("~ ", "~ offset(shift) + ", 1)
    return Pair(
        plain.with_keywords(offset="shift"),
        replace(plain, formula=formula).with_keywords(offset=None),
    )


# Where it is computed


def chunks(plain):
    def read():
        return iter([plain.data.iloc[:70], plain.data.iloc[70:]])

    return Pair(plain, replace(plain, data=read), may_refuse=True)


def from_file(plain):
    """A time and its event are read together, and the causes are found in a pass of their own."""
    if not plain.formula.startswith("Surv("):
        return None
    path = f"{FOLDER.name}/{zlib.crc32(plain.data.x.to_numpy().tobytes())}.csv"
    plain.data.to_csv(path, index=False)
    return Pair(plain, replace(plain, data=path))


def backend(plain):
    classes = {
        rf.ols: (sm.WLS, {}),
        rf.wls: (sm.WLS, {}),
        rf.logit: (sm.Logit, {}),
        rf.probit: (sm.Probit, {}),
        rf.poisson: (sm.Poisson, {}),
        rf.negativebinomial: (sm.NegativeBinomial, {"method": "newton", "maxiter": 200}),
        rf.rlm: (sm.RLM, {"conv": "coefs", "tol": 1e-12, "maxiter": 500}),
    }
    if plain.kind.function not in classes or "|" in plain.formula:
        return None
    model_class, options = classes[plain.kind.function]
    if model_class is not sm.WLS:
        plain = plain.with_keywords(var_weights=None)
    if model_class in (sm.WLS, sm.RLM):
        plain = plain.with_keywords(offset=None)
    estimator = rf.Statsmodels(model_class, **options)
    other = replace(plain, kind=replace(plain.kind, function=rf.model))
    # The backend's tests of terms are Wald's, and it resamples alpha, not its logarithm.
    differ = "^$" if model_class is sm.WLS else "^(anova|nested)|^bootstrap: alpha"
    other = other.with_keywords(estimator=estimator)
    one_sided = "^(statistics|anova|nested|intervals|cross.*/deviance)"
    return Pair(plain, other, differ, one_sided, may_refuse=True, tolerance=1e-5)


PAIRS = [
    boolean,
    two_labels,
    recoding,
    frequencies,
    grouped_counts,
    proportions,
    scale_of_sampling_weights,
    fractional_weights,
    sampled_frequencies,
    sampled_chunks,
    survey_domain,
    dummies,
    redundant_factor,
    units,
    origin,
    response_units,
    row_order,
    reference_level,
    unused_rows,
    aliased_column,
    offset_in_formula,
    chunks,
    from_file,
    backend,
]
