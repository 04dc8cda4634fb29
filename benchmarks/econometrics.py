"""Time instruments and absorbed factors beside fixest and pyfixest."""

from cases import Case
from contests import run_contests
from peers import contest

M = 1_000_000
# The numbers of levels of two factors.
MANY, FEWER = (100_000, 1000), (20_000, 1000)
CASES = [
    Case("iv", 300, 5),
    Case("ols", 300, 5, (30, 10), absorbed=True),
    Case("iv", 300, 5, (30, 10), absorbed=True),
    Case("poisson", 300, 5, (30, 10), absorbed=True),
    Case("ols", M, 5, MANY, absorbed=True, goals={"fixest": 4, "pyfixest": 4}),
    # With so few links between the factors, pyfixest does not converge.
    Case("ols", M, 5, MANY, absorbed=True, movers=0.02, without=("pyfixest",)),
    Case("ols", M, 5, (*MANY, 20), absorbed=True, goals={"pyfixest": 1}),
    Case("iv", M, 5, goals={"fixest": 8, "pyfixest": 10}),
    Case("iv", M, 5, FEWER, absorbed=True, goals={"fixest": 3, "pyfixest": 5}),
    Case("poisson", M, 5, FEWER, absorbed=True, goals={"fixest": 2, "pyfixest": 2.5}),
]


def run(options):
    contests = [contest(case, options) for case in CASES]
    run_contests("econometrics", contests, ["pyfixest", "fixest"], options)
