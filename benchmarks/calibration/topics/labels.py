"""Multinomial and ordinal models."""

import numpy as np
import statsmodels.api as sm
from scipy import special
from statsmodels.miscmodels.ordinal_model import OrderedModel

import regformula as rf
from calibration.designs import INDEPENDENT
from calibration.model import SLOPE, Model, terms
from calibration.topics.glm import discrete

CUTS = {"0|1": -0.5, "1|2": 1.5}


def labelled(probabilities):
    """Return how to draw a label, given the probabilities as a function of η."""
    return lambda draw: (draw.u > probabilities(draw.eta).cumsum(axis=0)[:-1]).sum(axis=0)


def multinomial(eta):
    return special.softmax([0 * eta, eta, -0.5 - eta], axis=0)


def cumulative(eta):
    below = special.expit(np.subtract.outer(list(CUTS.values()), eta))
    return np.diff(below, axis=0, prepend=0, append=1)


def ordered_model(data, X, **options):
    model = OrderedModel(data["y"].to_numpy(), X[:, 1:], distr="logit")
    return model.fit(method="bfgs", disp=0, **options)


MULTINOMIAL = Model(
    "mnlogit",
    rf.mnlogit,
    labelled(multinomial),
    multinomial,
    parameters=terms(0, prefix="y=1:") | terms(-0.5, -SLOPE, prefix="y=2:"),
    peer=discrete(sm.MNLogit),
    peer_lacks=("Slopes", "Predictions"),
)
ORDINAL = Model(
    "ordinal",
    rf.ordinal,
    labelled(cumulative),
    cumulative,
    parameters=terms() | CUTS,
    peer=ordered_model,
    peer_names=(*terms(), "0|1", "the log of the cuts' distance"),
    peer_lacks=("Slopes", "Predictions"),
)

ROWS = [*MULTINOMIAL.on(*INDEPENDENT), *ORDINAL.on(*INDEPENDENT)]
