"""The criteria of mixed models against dense matrices, integrals and differences."""

import numpy as np
import pytest
from scipy import integrate, stats
from support import close

import regformula as rf
from regformula.models.mixed import system
from regformula.models.mixed.laplace import LaplaceCriterion, Observations
from regformula.models.mixed.linear import LinearCriterion
from regformula.models.mixed.parameters import Parameters, RelativeCovariance
from regformula.models.mixed.structure import Partition, Structure, Term
from regformula.numerics.glm.families import family_of

ROWS = 200
RANDOM = np.random.default_rng(0)
ONE, X, Y, WEIGHTS = np.ones(ROWS), *RANDOM.normal(size=(2, ROWS)), RANDOM.uniform(1, 2, ROWS)
FIXED = np.array([ONE, X])


def levels(codes):
    return Partition(codes, codes.max() + 1)


CLASSES = levels(RANDOM.permutation(ROWS) % 40)
# Two terms for classes, within schools, within districts, and two groups that cross them all.
TERMS = [
    Term(levels(RANDOM.permutation(ROWS) % 7), FIXED),
    Term(CLASSES, FIXED),
    Term(levels(CLASSES.codes // 4), np.array([ONE, X, X**2])),
    Term(CLASSES, X[None] ** 2),
    Term(levels(CLASSES.codes // 8), ONE[None]),
    Term(levels(RANDOM.permutation(ROWS) % 5), ONE[None]),
]
SPREADS = [
    RelativeCovariance.of(0.4 * RANDOM.normal(size=(term.width, term.width))) for term in TERMS
]


def check_gradient(criterion, at):
    steps = 1e-5 * np.random.default_rng(1).normal(size=(3, at.size))
    rises = [criterion(at.moved(step)).value - criterion(at.moved(-step)).value for step in steps]
    close(2 * steps @ criterion(at).gradient, rises, 1e-6)


def test_nested_terms_stay_out_of_the_dense_matrix():
    structure = Structure.of(TERMS)
    assert (structure.nested, structure.crossed) == ([1, 3, 2, 4], [0, 5])


@pytest.mark.parametrize("reml", [True, False], ids=["reml", "ml"])
@pytest.mark.parametrize("coupling", ["dense", "sparse"])
def test_the_linear_criterion_is_that_of_the_marginal_covariance(monkeypatch, coupling, reml):
    if coupling == "sparse":
        monkeypatch.setattr(system, "_CACHED", 1)
        monkeypatch.setattr(system, "_SPARSE_BELOW", 10)
    structure, both = Structure.of(TERMS), np.vstack([FIXED, Y])
    products = structure.gram(WEIGHTS), structure.tdot(both * WEIGHTS), both * WEIGHTS @ both.T
    criterion = LinearCriterion(structure, *products, ROWS, -np.log(WEIGHTS).sum(), reml)
    at = Parameters(SPREADS, np.array([0.3]))

    covariance = np.diag(1 / WEIGHTS)
    for term, cov in zip(TERMS, SPREADS, strict=True):
        is_shared = term.levels.codes[:, None] == term.levels.codes
        covariance += is_shared * (term.columns.T @ cov.matrix @ term.columns)
    covariance *= np.exp(2 * 0.3)
    whitened = np.linalg.solve(covariance, FIXED.T).T
    coef = np.linalg.solve(whitened @ FIXED.T, whitened @ Y)
    expected = -2 * stats.multivariate_normal.logpdf(Y, coef @ FIXED, covariance)
    if reml:
        expected += np.linalg.slogdet(whitened @ FIXED.T / (2 * np.pi))[1]
    close(criterion(at).value, expected)
    close(criterion(at).coef, coef)
    check_gradient(criterion, at)


@pytest.mark.parametrize("points", [1, 5], ids=["laplace", "quadrature"])
@pytest.mark.parametrize(
    ("family", "link"), [("binomial", "logit"), ("binomial", "cloglog"), ("negbin", "log")]
)
def test_generalised_gradients_are_those_of_the_criterion(family, link, points):
    chosen, has_alpha = slice(None) if points == 1 else slice(3, 4), family == "negbin"
    y = np.floor(np.exp(Y)) if has_alpha else 1.0 * (Y > 0)
    structure = Structure.of(TERMS[chosen])
    rows = Observations(structure, FIXED, y, WEIGHTS, X / 3, *family_of(family, link), 0, has_alpha)
    covariances = SPREADS[chosen] + [RelativeCovariance.of(np.full((1, 1), 0.5))] * has_alpha
    check_gradient(LaplaceCriterion(rows, points), Parameters(covariances, np.array([0.1, 0.2])))


def test_quadrature_converges_to_the_integral():
    g = np.repeat(np.arange(6), 3)
    y = np.array([0, 0, 1, 2, 1, 3, 9, 7, 5, 0, 1, 0, 2, 4, 1, 0, 0, 0])
    res = rf.mixedglm("y ~ (1 | g)", {"y": y, "g": g}, family="poisson").fit(points=40)
    mean, deviation = res.params.item(), np.sqrt(res.cov_re.iloc[0, 0])

    def integrand(u, counts):
        return stats.poisson.pmf(counts, np.exp(mean + deviation * u)).prod() * stats.norm.pdf(u)

    integrals = [integrate.quad(integrand, -8, 8, (y[g == j],), epsabs=0)[0] for j in range(6)]
    close(res.llf, np.log(integrals).sum())
