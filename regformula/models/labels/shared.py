"""What the models for a response of labels share: the levels' shares, and their probabilities."""

from __future__ import annotations

from abc import abstractmethod

import numpy as np

from regformula.core.capabilities import Residuals
from regformula.core.fit import Fit
from regformula.core.predictor import Predictor
from regformula.data.values import Array
from regformula.design.block import Block
from regformula.design.design import Design
from regformula.errors import SeparationError, listing
from regformula.inference.prediction import fitted
from regformula.numerics.links import LINKS

# Beyond this logit a probability has rounded to 0 or 1.
_FAR = 800.0


def level_totals(design: Design) -> Array:
    """Return the total weight of each level of the response."""
    levels = len(design.schema.outcomes)

    def totals(block: Block) -> Array:
        return np.bincount(block.response.astype(np.intp), block.rows.weights, levels)

    found = np.asarray(design.reduce(totals), dtype=float)
    # Only a sample of the fitted rows, as in a bootstrap, can lack a level.
    if empty := [design.schema.outcomes[k] for k in np.flatnonzero(found == 0)]:
        raise SeparationError(
            f"No row has {design.schema.response} = {listing(empty)}, so no finite estimate "
            "exists. Merge the rare levels."
        )
    return found


def null_loglik(totals: Array) -> float:
    """Return the log-likelihood if each level has the same probability in every row."""
    return float(totals @ np.log(totals / totals.sum()))


def _residuals(fit: Fit) -> Array:
    """Return 1 - p for each row's own level and -p for the others, with a line for each level."""
    probabilities = fitted(fit, "mean")
    is_own_level = fit.design.response == np.arange(len(probabilities))[:, None]
    return np.asarray(is_own_level - probabilities)


RESIDUALS = Residuals({"response": _residuals})


class LevelProbabilities(Predictor):
    """The probability of each level. Intervals are symmetric in its logit."""

    link = LINKS["logit"]

    @abstractmethod
    def values(self, eta: Array) -> Array:
        """Return the probabilities, with a line for each level."""

    @abstractmethod
    def gradient(self, eta: Array) -> Array:
        """Return their derivatives in each linear predictor."""

    def index(self, eta: Array) -> Array:
        """Return their logits."""
        probabilities = self.values(eta)
        with np.errstate(divide="ignore"):
            logits = np.log(probabilities) - np.log(rest_of(probabilities))
        return np.asarray(np.clip(logits, -_FAR, _FAR))

    def index_gradient(self, eta: Array) -> Array:
        """Return the derivatives of the logits, and 0 where a probability is at its limit."""
        probabilities = self.values(eta)
        variances = probabilities * rest_of(probabilities)
        return np.asarray(self.gradient(eta) / np.where(variances > 0, variances, np.inf)[:, None])


def rest_of(probabilities: Array) -> Array:
    """Return 1 - p as the sum of the other levels, which keeps its digits when p is near 1."""
    return np.asarray((1 - np.eye(len(probabilities))) @ probabilities)
