"""What help() and type checkers see."""

import doctest
import inspect

import pytest

import regformula as rf

MODEL_FUNCTIONS = [name for name in rf.__all__ if "__signature__" in dir(getattr(rf, name))]


def run_examples(thing):
    tests = doctest.DocTestFinder(recurse=False).find(thing, thing.__name__, globs={})
    return doctest.DocTestRunner().run(tests[0])


@pytest.mark.parametrize("name", [n for n in MODEL_FUNCTIONS if n.islower()])
def test_a_model_function_describes_every_parameter(name):
    function = getattr(rf, name)
    headings = " ".join(line.split(" : ")[0] for line in function.__doc__.splitlines())
    parameters = inspect.signature(function).parameters
    assert {"formula", "data", "weights", "subset", "missing"} <= set(parameters)
    assert set(parameters) <= set(headings.replace(",", " ").split())


@pytest.mark.parametrize(
    "name", [*(n for n in MODEL_FUNCTIONS if n.islower()), "Statsmodels", "check_estimator"]
)
def test_its_example_runs(name):
    failed, attempted = run_examples(getattr(rf, name))
    assert attempted
    assert not failed


class Misspelt:
    def fit(self, design):
        return rf.Estimate([0.0], [[1.0]], 1, statistics={"llf": lambda fit: fit.desing.nobs})


def test_a_typo_inside_a_statistic_is_not_swallowed(d):
    res = rf.model("y ~ 1", d, Misspelt()).fit()
    for ask in (res.summary2, res.glance, lambda: res.llf, lambda: res.aic):
        with pytest.raises(AttributeError, match="desing"):
            ask()
