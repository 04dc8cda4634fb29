"""Additive models. The truth is a line in x, or that plus a wave, and either is fitted by s(x)."""

from dataclasses import dataclass

import numpy as np
from scipy import special, stats

import regformula as rf
from calibration import questions
from calibration.designs import GROUPS, MANY_CLUSTERS, ORDINARY, SMALL, WEIGHTED
from calibration.model import SLOPE, Model

CONTRASTS = {"g[T.b]": 0.0, "g[T.c]": 0.0}
# The step in x of the central difference that gives the true slope.
_STEP = 1e-5


@dataclass(frozen=True)
class Curved(Model):
    """A model whose η has a wave in x."""

    wave: float = 0.0

    def eta(self, x):
        x = np.asarray(x, dtype=float)
        return self.intercept + SLOPE * x + self.wave * np.sin(2 * x)


def slopes(res, model, data):
    x = data["x"].to_numpy()
    rise = model.mean(model.eta(x + _STEP)) - model.mean(model.eta(x - _STEP))
    truths = [np.average(rise / (2 * _STEP), weights=data["w"]), 0, 0]
    return questions.covers(["x", *CONTRASTS], questions.ends_of(res.slopes(["x", "g"])), truths)


def smooth_test(res, model, data):
    return {"s(noise)": questions.accepts(res.smooths().at["s(noise)", "p_value"])}


def additive(name, respond, wave, terms="", mean=np.positive, **keywords):
    def with_noise(draw):
        y = respond(draw._replace(eta=model.eta(draw.rows["x"])))
        return {"y": y, "noise": draw.rng.normal(size=len(y))}

    def predictions(res, model, data):
        ends = res.get_prediction(questions.NEW | {"noise": 0.5}).conf_int()
        return questions.covers("ac", ends, model.mean(model.eta(questions.NEW["x"])))

    asked = {
        "Joint tests": questions.together(questions.wald_test, questions.anova, smooth_test),
        "Slopes": slopes,
        "Predictions": predictions,
    }
    # With random effects, means and predictions are those of the groups that were drawn.
    asked |= {"Means": None, "Predictions": None} if terms else {}
    model = Curved(
        f"gam, {name}",
        rf.gam,
        with_noise,
        mean,
        formula=f"y ~ g + s(x) + s(noise){terms}",
        keywords=keywords,
        parameters=CONTRASTS,
        questions=asked,
        wave=wave,
    )
    return model


def normal(draw):
    return draw.eta + draw.normal


def grouped(draw):
    return normal(draw) + draw.group_effects(0.7)


def binary(draw):
    return (draw.u < special.expit(draw.eta)).astype(float)


def counts(draw):
    return stats.poisson.ppf(draw.u, np.exp(draw.eta))


ROWS = [
    *additive("a line", normal, 0).on(ORDINARY),
    *additive("a wave", normal, 1).on(ORDINARY, SMALL, WEIGHTED, MANY_CLUSTERS),
    *additive("logit", binary, 1, mean=special.expit, family="binomial").on(ORDINARY),
    *additive("Poisson", counts, 1, mean=np.exp, family="poisson").on(ORDINARY),
    *additive("random effects", grouped, 1, ' + s(C(id), bs="re")').on(GROUPS),
]
