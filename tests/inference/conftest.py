"""Data and fits that the tests of inference share."""

import numpy as np
import pandas as pd
import pytest
import support

import regformula as rf

LINEAR = (
    "body_mass_g ~ species * sex + bill_depth_mm + log(flipper_length_mm) + species:bill_depth_mm"
)


LOGIT = "sex ~ species * bill_depth_mm + island + log(flipper_length_mm)"


@pytest.fixture(scope="module")
def births():
    return rf.datasets.load("MASS::birthwt")


@pytest.fixture
def balanced():
    """Eight units over seven periods."""
    random, row = np.random.RandomState(3), np.arange(56)
    x, noise = random.normal(size=(2, 56))
    return pd.DataFrame({"id": row // 7, "t": row % 7, "x": x, "y": 0.3 * x + noise})


@pytest.fixture
def birds(penguins):
    row = penguins.index + 1
    return penguins.assign(w=1 + row % 4, site=row // 9)


@pytest.fixture(params=["linear", "logit"])
def case(request, birds):
    make, formula = (rf.ols, LINEAR) if request.param == "linear" else (rf.logit, LOGIT)
    return make(formula, birds, var_weights="w"), support.R[request.param]
