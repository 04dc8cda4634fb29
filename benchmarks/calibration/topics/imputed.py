"""Models fitted to imputed data. About 25% of x is missing, more where y is high, and 10% of g."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import special

import regformula as rf
from calibration.designs import ORDINARY, SMALL, WEIGHTED
from calibration.topics.glm import LOGIT
from calibration.topics.linear import OLS


def with_gaps(respond, draw):
    y = respond(draw)
    chance = special.expit((y - y.mean()) / y.std() - 1.3)
    hides_x, hides_g = draw.rng.random((2, len(y))) < [chance, np.full(len(y), 0.1)]
    # The true slopes and means are averages over the whole of x, so that keeps its name.
    return {"y": y, "hides_x": hides_x, "hides_g": hides_g, "seed": draw.rng.integers(2**31)}


def pooled(function, formula, data, **keywords):
    gaps = data[["y", "w"]].assign(x=data.x.mask(data.hides_x), g=data.g.mask(data.hides_g))
    return function(formula, rf.impute(gaps, m=5, seed=data["seed"].iloc[0]), **keywords)


def imputed(model):
    return replace(
        model,
        name=f"{model.name}, 5 imputations",
        function=partial(pooled, model.function),
        respond=partial(with_gaps, model.respond),
        peer=None,
    )


ROWS = [*imputed(OLS).on(ORDINARY, SMALL, WEIGHTED), *imputed(LOGIT).on(ORDINARY)]
