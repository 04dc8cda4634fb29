"""How a model is declared: how to draw its data, how to fit it, and what is true."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from calibration.designs import Design

# In every model the linear predictor is η = intercept + SLOPE · x, and g has no effect.
SLOPE = 0.5


def terms(intercept=None, slope=SLOPE, prefix=""):
    """Return the true coefficients of ``x + g``, with the intercept if there is one."""
    values = {"Intercept": intercept, "x": slope, "g[T.b]": 0.0, "g[T.c]": 0.0}
    return {prefix + name: value for name, value in values.items() if value is not None}


class Draw(NamedTuple):
    """What a response is made from.

    ``u`` is uniform, and correlated within clusters if the design says so. A response that is the
    quantile of its distribution at ``u`` therefore follows the model under every design.
    """

    eta: np.ndarray
    u: np.ndarray
    rows: pd.DataFrame
    rng: np.random.Generator

    @property
    def normal(self):
        """``u`` as standard normals."""
        return special.ndtri(self.u)

    def group_effects(self, deviation):
        """Return a normal effect of each cluster, for each row."""
        cluster = self.rows["id"].to_numpy()
        return self.rng.normal(0, deviation, cluster.max() + 1)[cluster]


@dataclass(frozen=True)
class Model:
    """A model, with the equations that its data come from.

    Attributes
    ----------
    name : str
    function : callable
        Such as ``rf.logit``. It is given ``formula``, the data and ``keywords``, and its ``fit``
        is given ``options``.
    respond : callable
        From a `Draw` to the response ``y``, or to a dict of columns.
    mean : callable
        From η to what ``predict`` estimates; with several outcomes, a row for each.
    intercept : float
        That of η.
    parameters : mapping, optional
        The true parameters by name, if they are not ``terms(intercept)``.
    questions : mapping
        Replacements for some of `questions.OURS`. None leaves a method out.
    peer : callable, optional
        From the data, patsy's matrix of ``1 + x + g`` and the design's options to statsmodels' fit.
    peer_names : sequence, optional
        Our name for each of the peer's parameters, if they do not come in the order of ours.
    peer_lacks : tuple of str
        The methods that the peer does not have.
    """

    name: str
    function: Callable
    respond: Callable
    mean: Callable = np.positive
    intercept: float = 0.0
    formula: str = "y ~ x + g"
    keywords: Mapping[str, object] = field(default_factory=dict)
    options: Mapping[str, object] = field(default_factory=dict)
    parameters: Mapping[str, float] | None = None
    questions: Mapping[str, Callable | None] = field(default_factory=dict)
    peer: Callable | None = None
    peer_names: tuple[str, ...] | None = None
    peer_lacks: tuple[str, ...] = ()

    @property
    def truths(self):
        """The true parameters by name."""
        return terms(self.intercept) if self.parameters is None else self.parameters

    def eta(self, x):
        """Return the true linear predictor."""
        return self.intercept + SLOPE * np.asarray(x, dtype=float)

    def on(self, *designs):
        """Return a row of the table for each design."""
        return [Row(self, design) for design in designs]


class Row(NamedTuple):
    model: Model
    design: Design

    @property
    def key(self):
        """The row's first two cells."""
        return self.model.name, self.design.name
