"""The questions that two writings of a model must answer alike.

An answer is a dict of numbers under labels such as "x:treated/std_error", or a `Refusal`.
"""

import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

import regformula as rf

STATISTICS = (
    "nobs df_resid df_model llf llnull aic bic deviance scale rsquared rsquared_adj prsquared "
    "fvalue f_pvalue llr_pvalue pearson_chi2 concordance"
).split()
IN_UNITS_OF_X = re.compile(r"/(estimate|std_error|conf_low|conf_high|dy/dx|Std. Err.)$")


@dataclass(frozen=True)
class Refusal:
    reason: str


def statistics(res, _):
    return {name: getattr(res, name) for name in STATISTICS if hasattr(res, name)}


def under(**covariance):
    return lambda res, writing: res.model.fit(**writing.kind.fit, **covariance).tidy()


def terms_of_x(res):
    return [name for name in res.tidy().index if re.search(r"\bx\b", name)]


def joint_test(res, _):
    test = res.wald_test(", ".join(f"{name} = 0" for name in terms_of_x(res)))
    return {"statistic": test.statistic, "p_value": test.pvalue}


def against_smaller_model(res, writing):
    smaller = replace(writing, formula=re.sub(r" [+*] (treated:)?g\b", "", writing.formula))
    table = rf.anova(smaller.model().fit(**writing.kind.fit), res)
    return table.reset_index(drop=True).iloc[1:]


def attribute(name):
    def ask(res, _):
        if not hasattr(res, name):
            raise rf.Error(f"No {name}")
        return getattr(res, name)

    return ask


def clustered_anova(res, writing):
    return res.model.fit(**writing.kind.fit, cluster="town").anova()


def wild_test(res, writing):
    clustered = res.model.fit(**writing.kind.fit, cluster="wave")
    return {"p_value": clustered.wild_test(f"{terms_of_x(res)[-1]} = 0", weights="webb").pvalue}


def survival(res, writing):
    return res.survival(writing.new, times=2.5)


QUESTIONS = {
    "coefficients": lambda res, _: res.tidy(),
    "statistics": statistics,
    **{name: under(cov_type=name) for name in ("HC0", "HC1", "HC2", "HC3")},
    **{name: under(cov_type=name, cluster="town") for name in ("CR2", "CR3")},
    "clusters": under(cluster="town"),
    "two-way clusters": under(cluster=["town", "month"]),
    "HAC": under(cov_type="HAC", cov_kwds={"maxlags": 2}),
    "bootstrap": under(cov_type="bootstrap", cluster="town", cov_kwds={"reps": 4, "seed": 1}),
    "joint test": joint_test,
    "anova 1": lambda res, _: res.anova(1),
    "anova 2": lambda res, _: res.anova(2),
    "anova 3": lambda res, _: res.anova(3),
    "clustered anova": clustered_anova,
    "nested models": against_smaller_model,
    "predictions": lambda res, writing: res.predict(writing.new),
    "intervals": lambda res, writing: res.get_prediction(writing.new).summary_frame(),
    "fitted values": attribute("fittedvalues"),
    "residuals": attribute("resid"),
    "slopes": lambda res, _: res.slopes(["x", "treated", "g"]),
    "slopes by group": lambda res, _: res.slopes("x", by="g").set_index("g", append=True),
    "ratios": lambda res, _: res.slopes("treated", comparison="ratio"),
    "means": lambda res, _: res.means("g"),
    "standardised means": lambda res, _: res.means("g", over="rows"),
    "pairs of means": lambda res, _: res.means("g", pairwise=True, adjust="holm"),
    "diagnostics": lambda res, _: res.diagnostics(),
    "influence": lambda res, _: res.get_influence().summary_frame(),
    "vif": lambda res, _: res.vif(),
    "wild bootstrap": wild_test,
    "survival": survival,
    "variances": lambda res, _: res.variances(),
    "margins": lambda res, _: res.get_margeff(dummy=True).summary_frame().iloc[:, :2],
    "cross-validation": lambda res, _: res.cross_validate("fold"),
}


def incidence(res, writing):
    return res.incidence(writing.new, times=[2.5, 7]).reset_index(drop=True)


def logrank(res, _):
    return {rho: res.logrank(rho=rho).statistic for rho in (0, 1)}


# These are asked only of the kinds that name them.
OF_CURVES = {
    "incidence": incidence,
    "log-rank": logrank,
    "median times": lambda res, w: res.get_prediction(w.new, which="median").summary_frame(),
    "standardised curves": lambda res, _: res.survival(times=[2.5], over="rows"),
}


class Respondent:
    """A writing's fit, which answers each question once. Only an `rf.Error` is a refusal."""

    def __init__(self, writing):
        self.writing, self.answers = writing, {}
        try:
            self.result = writing.model().fit(**writing.kind.fit)
        except rf.Error as error:
            self.answers = dict.fromkeys(QUESTIONS | OF_CURVES, Refusal(str(error)))

    def answer(self, question):
        if question not in self.answers:
            try:
                answer = labelled(
                    (QUESTIONS | OF_CURVES)[question](self.result, self.writing), self.writing
                )
            except rf.Error as error:
                answer = Refusal(str(error))
            self.answers[question] = answer
        return self.answers[question]


def labelled(answer, writing):
    """Return an answer's numbers under the plain writing's labels, and in its units."""
    if isinstance(answer, dict):
        answer = pd.Series(answer, dtype=float)
    table = answer.to_frame("") if isinstance(answer, pd.Series) else answer
    table = table.select_dtypes("number")
    rows = [rename(str(row), writing) for row in table.index]
    columns = [rename(str(column), writing) for column in table.columns]
    numbers = {}
    for row, values in zip(rows, table.to_numpy(float, na_value=np.nan).tolist(), strict=True):
        power = 2 if re.search(r"x ?\*\* ?2", row) else len(re.findall(r"\bx\b", row))
        for column, value in zip(columns, values, strict=True):
            label = f"{row}/{column}"
            is_per_unit = power and IN_UNITS_OF_X.search(label)
            numbers[label] = value / writing.unit**power if is_per_unit else value
    return numbers


def rename(label, writing):
    for pattern, plain in writing.renamed.items():
        label = re.sub(pattern, plain, label)
    return label
