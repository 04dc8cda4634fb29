"""Residuals that are correlated within groups, or differ in variance."""

from dataclasses import replace

import numpy as np

import regformula as rf
from calibration.designs import FEW_GROUPS, GROUPS, Design
from calibration.model import Model

VISITS = Design("30 people, 2 to 4 visits", "abc" * 10, (4, 4, 4, 3, 2) * 6)
VISITS_CLUSTERED = replace(VISITS, name="30 people, clustered", options={"cluster": "id"})
SHORT = Design("15 groups of 6", "abc" * 5, 6)
SERIES = Design("3 series of 30", "abc", 30)
CLUSTERED = replace(GROUPS, name="30 groups of 10, clustered", options={"cluster": "id"})
FEW_CLUSTERED = replace(FEW_GROUPS, name="9 groups, clustered", options={"cluster": "id"})


def serial(draw, rho=0.6):
    """Return AR(1) errors of unit variance within each group."""
    errors, ids = draw.normal.copy(), draw.rows["id"].to_numpy()
    for row in np.flatnonzero(ids[1:] == ids[:-1]) + 1:
        errors[row] = rho * errors[row - 1] + np.sqrt(1 - rho**2) * errors[row]
    return errors


def trial(draw):
    visit = draw.rows.groupby("id").cumcount().to_numpy()
    errors = (serial(draw) + draw.group_effects(0.7)) * (1 + visit / 4)
    return {"y": draw.eta + errors, "visit": visit}


AR1 = Model(
    "gls, AR(1)",
    rf.gls,
    lambda draw: draw.eta + serial(draw),
    keywords={"correlation": "ar1(1 | id)"},
)
UNSTRUCTURED = Model("gls, unstructured", rf.gls, trial, formula="y ~ x + g + us(visit | id)")
VARIANCE = Model(
    "gls, exponential variance",
    rf.gls,
    lambda draw: draw.eta + draw.normal * np.exp(draw.rows["x"].to_numpy() / 2),
    keywords={"variance": "exp(x)"},
)
BY_GROUP = Model(
    "gls, a variance for each group",
    rf.gls,
    lambda draw: draw.eta + draw.normal * (1 + draw.rows["id"].to_numpy() % 2),
    keywords={"variance": "by(id)"},
)
MIXED = Model(
    "mixedlm, AR(1)",
    rf.mixedlm,
    lambda draw: draw.eta + draw.group_effects(0.7) + serial(draw),
    formula="y ~ x + g + (1 | id)",
    keywords={"correlation": "ar1(1 | id)"},
)

ROWS = [
    *AR1.on(FEW_GROUPS, SERIES, CLUSTERED, FEW_CLUSTERED),
    *UNSTRUCTURED.on(VISITS, VISITS_CLUSTERED),
    *VARIANCE.on(VISITS),
    *BY_GROUP.on(SHORT),
    *MIXED.on(GROUPS, CLUSTERED, FEW_CLUSTERED),
]
