"""The regressors that models are tried on. They are drawn once, and only the response varies.

Every design has a number ``x``, a factor ``g`` with the levels a, b and c, and a cluster ``id``.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

# The share of the variance of x that lies between clusters.
_BETWEEN = 0.5


@dataclass(frozen=True)
class Design:
    """Rows to simulate on, and the keywords that such rows call for.

    Attributes
    ----------
    name : str
    levels : str
        The level of ``g`` in each cluster, a letter for each.
    sizes : int or tuple of int
        The rows in each cluster.
    correlation : float
        Of two rows of a cluster, on the normal scale of a Gaussian copula.
    keywords, options : mapping
        For the model's function, and for its ``fit``.
    weights : callable, optional
        From a generator and the number of rows to their weights.
    """

    name: str
    levels: str
    sizes: int | tuple[int, ...] = 1
    correlation: float = 0.0
    keywords: Mapping[str, object] = field(default_factory=dict)
    options: Mapping[str, object] = field(default_factory=dict)
    weights: Callable | None = None

    def rows(self, rng):
        """Return the regressors, and the weight ``w`` that each row has in the true averages."""
        cluster = np.repeat(np.arange(len(self.levels)), self.sizes)
        x = correlated_normals(rng, cluster, _BETWEEN)
        columns = {
            "x": (x - x.mean()) / x.std(),
            "g": pd.Categorical(np.array(list(self.levels))[cluster]),
            "id": cluster,
            "w": self.weights(rng, len(cluster)) if self.weights else 1.0,
        }
        return pd.DataFrame(columns)


def correlated_normals(rng, cluster, correlation):
    """Return standard normals with the given correlation within each cluster."""
    shared, own = rng.normal(size=cluster.max() + 1)[cluster], rng.normal(size=len(cluster))
    return np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * own


def clustered(name, levels, sizes):
    """Return a design whose rows are correlated within clusters, and is fitted with those."""
    return Design(name, levels, sizes, correlation=0.3, options={"cluster": "id"})


ORDINARY = Design("300 rows", "abc" * 100)
SMALL = Design("50 rows", "abc" * 16 + "ab")
RARE_LEVEL = Design("A level with 5 of 200 rows", "ab" * 97 + "a" + "c" * 5)
INDEPENDENT = (ORDINARY, SMALL, RARE_LEVEL)

WEIGHTED = Design(
    "300 rows, weights near 1,000",
    "abc" * 100,
    keywords={"sampling_weights": "w"},
    weights=lambda rng, size: 1000 * rng.lognormal(0, 0.7, size),
)

# The largest cluster has a fifth of the rows.
_UNEQUAL = tuple(2 + 100 // rank for rank in range(1, 31))
MANY_CLUSTERS = clustered("60 clusters of 5", "abc" * 20, 5)
UNEQUAL_CLUSTERS = clustered("30 clusters of 5 to 102", "abc" * 10, _UNEQUAL)
FEW_TREATED = clustered("3 of 39 clusters treated", "ab" * 18 + "ccc", 8)

# For models of the dependence itself, which draw their own group effects.
GROUPS = Design("30 groups of 10", "abc" * 10, 10)
FEW_GROUPS = Design("9 groups of 3 to 30", "abc" * 3, (30, 3, 10, 5, 20, 3, 8, 5, 15))
PAIRS = Design("150 groups of 2", "abc" * 50, 2)
