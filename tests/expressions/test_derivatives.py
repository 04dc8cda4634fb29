"""Derivatives of expressions, against calculus and against differences of their own values."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from support import close

from regformula.data.frame import Frame
from regformula.data.source import Chunk
from regformula.expressions import vocabulary
from regformula.expressions.derivatives import Differentiator, Variation, verified_slopes
from regformula.expressions.learning import Learner
from regformula.expressions.nodes import Column, evaluate, spell_node
from regformula.expressions.scope import Resolver, Scope
from regformula.formula.expressions import read
from regformula.formula.tokens import tokenize

RANDOM = np.random.default_rng(0)
DATA = pd.DataFrame({"x": RANDOM.uniform(0.1, 0.9, 40), "z": RANDOM.uniform(1, 2, 40)})
DATA["k"] = np.arange(40) % 5 - 2
DATA["day"] = pd.date_range("2020-01-01", periods=40)


def learned(text, name):
    frame = Frame(DATA)
    scope = Scope({"own": np.sinc, "erf": special.erf}, trusted=True)
    node = Resolver(frame, scope).resolve(read(tokenize(text)))
    head = frame.head(list(DATA))
    return Learner(frame, head).learn(node), Differentiator(Column(name), head), head


UNARY = [
    f"np.{name}(x)"
    for name in "log log2 log10 log1p sqrt exp expm1 exp2 cbrt abs fabs sin cos tan sinh cosh tanh "
    "arcsin arccos arctan arcsinh arctanh square reciprocal negative deg2rad degrees".split()
]
BINARY = [
    f"np.{name}(x * z, 2 - x)"
    for name in "power add subtract multiply divide mod fmin hypot logaddexp arctan2".split()
]
OTHERS = [
    "acosh(x + z)",
    "plogis(x) * qlogis(x) / pnorm(x) - qnorm(x)",
    "z - x - x**2 + 2**x + x**0 + (3 * x) %% 1",
    "log(x, 3) + log(base=x + z, x=z)",
    "scale(x) * center(x) * standardize(log(x))",
    "ifelse(x > 0.5, x**2, z * x) + ifelse(no=x, yes=3, test=z > 1.5)",
    "pmax(x, 0.4, z - 1) + pmin(x, 0.6, na.rm=TRUE) + x.clip(upper=0.7) + np.clip(x, 0.3, None)",
    "x.fillna(0) + as.numeric(x) + x.astype(float) + np.array(x) + x.replace({9: 0})",
    "x * (x > 0.5) + floor(4 * x) + sign(x - 0.5)",
    "poly(x, 4)",
    "poly(x, z, degree=2)",
    "poly(log(x), 3, raw=TRUE)",
    "bs(x, df=5) * z + x",
    "ns(x, knots=0.5, Boundary.knots=c(0.3, 0.7))",
    "cr(x, df=4, constraints='center')",
    "cc(x, df=4, lower_bound=0.2, upper_bound=0.7)",
    "cbind(x, z, exp(x))",
]


@pytest.mark.parametrize("text", UNARY + BINARY + OTHERS)
def test_the_chain_rule_agrees_with_differences(text):
    node, differentiator, head = learned(text, "x")
    step = 1e-6
    high, low = (
        evaluate(node, Chunk({**head.columns, "x": head.columns["x"] + h}, head.size))
        for h in (step, -step)
    )
    assert differentiator.variation(node) is Variation.SMOOTH
    found = np.broadcast_to(differentiator.derivative(node, head), high.shape)
    close(found, (high - low) / (2 * step), 1e-6, 1e-7)


@pytest.mark.parametrize(
    ("text", "name", "expected"),
    [
        ("k + as.numeric(k == 1)", "k", [1, 1, 1, 1, 1]),
        ("k + sign(k) + np.heaviside(k, 0.5) + k // 2", "k", [1, 1, 1, 1, 1]),
        ("round(k) + k.astype(int) + as.integer(k) + floor(k)", "k", [4, 4, 4, 4, 4]),
        ("abs(k)", "k", [-1, -1, 0, 1, 1]),
        ("pmax(k, 0)", "k", [0, 0, 0.5, 1, 1]),
        ("ifelse(k > 0, k, 0)", "k", [0, 0, 0.5, 1, 1]),
        ("ifelse(k > 0, k + 5, 0)", "k", [0, 0, 0, 1, 1]),
        ("ifelse(k > 0, log(k), 7)", "k", [0, 0, 0, 1, 0.5]),
        ("sqrt(k * (k >= 0))", "k", [np.nan, np.nan, np.inf, 0.5, 8**-0.5]),
        ("(day - day.min()).dt.days", "day", [1] * 5),
        ("(day - '2020-01-01') / pd.Timedelta(days=4)", "day", [0.25] * 5),
    ],
)
def test_steps_are_held_fixed_and_corners_take_the_mean(text, name, expected):
    node, differentiator, head = learned(text, name)
    close(np.broadcast_to(differentiator.derivative(node, head), head.size)[:5], expected)


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("ifelse(x > 0.5, 1, 0)", ["ifelse(x > 0.5, 1, 0)"]),
        ("z * (x > 0.5) + log(round(9 * x))", ["x > 0.5", "round(9 * x)"]),
        ("(x > 0.5).astype(int)", ["(x > 0.5).astype(int)"]),
        ("1 * (x %in% c(1, 2))", ["x in c(1, 2)"]),
        ("cut(x, 3, labels=FALSE)", ["cut(x, 3, labels=FALSE)"]),
        ("own(x > 0.5)", ["x > 0.5"]),
    ],
)
def test_steps_are_found(text, steps):
    node, differentiator, _ = learned(text, "x")
    assert differentiator.variation(node) is Variation.STEPS
    assert [spell_node(step) for step in differentiator.steps(node)] == steps


@pytest.mark.parametrize("text", ["own(x)", "z + erf(x)", "log(x + z.shift())", "x.rank()"])
def test_unlisted_functions_cannot_be_told(text):
    node, differentiator, _ = learned(text, "x")
    assert differentiator.variation(node) is Variation.UNKNOWN


def test_every_listed_ufunc_is_known():
    for name, function in vocabulary.NAMES.items():
        if isinstance(getattr(function, "native", None), np.ufunc):
            arguments = ", ".join(["x"] * function.native.nin)
            node, differentiator, _ = learned(f"{name}({arguments})", "x")
            assert differentiator.variation(node) is not Variation.UNKNOWN, name


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (np.log, [1e-20, 1e-6, 1, 50], [1e20, 1e6, 1, 0.02]),
        (np.sin, [0, np.pi / 2, 3], np.cos([0, np.pi / 2, 3])),
        (lambda v: v / 10 - 200, [1990, 2000, 2010], [0.1] * 3),
        (lambda v: np.maximum(v, 0), [-1, 0, 1e-7, 1], [0, 0.5, 1, 1]),
        (lambda v: v + (v > 0), [-1, 0, 1e-7, 1], [1, np.nan, 1, 1]),
        (lambda v: v + (v == 3), [2, 3, 4], [1, np.nan, 1]),
        (lambda v: v + 1e-6 * (v > 3), [2, 3, 4], [1, np.nan, 1]),
        (np.cbrt, [-1, 0, 8], [1 / 3, np.nan, 1 / 12]),
    ],
    ids=["log", "sin", "far from 0", "corner", "jump", "spike", "small jump", "cusp"],
)
def test_differences_never_cross_a_jump(function, x, expected):
    x = np.array(x, dtype=float)
    close(verified_slopes(function, x, x.std()), expected, 1e-8, 1e-9)


def test_a_function_that_rounds_finely_is_not_taken_for_flat():
    x = DATA.x.to_numpy()
    assert np.isnan(verified_slopes(lambda v: np.round(v, 6), x, x.std())).any()
