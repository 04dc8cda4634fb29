import os

import hypothesis
import matplotlib
import pytest
import samples
import statsmodels.formula

import regformula as rf

matplotlib.use("Agg")
if hasattr(statsmodels.formula, "options"):
    statsmodels.formula.options.formula_engine = "patsy"
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def d():
    return samples.small()


@pytest.fixture
def panel():
    return samples.panel()


@pytest.fixture
def penguins():
    return rf.datasets.load("penguins")


@pytest.fixture
def reference_data():
    folder = os.environ.get("REGFORMULA_REFERENCE_DATA")
    if not folder:
        pytest.skip(
            "REGFORMULA_REFERENCE_DATA does not name the folder with the NIST and NSFG files"
        )
    return folder
