"""Likelihood-ratio tests between mixed models, or of one against a model without random effects.

REML is the likelihood of the residuals from the fixed effects, so its values can be compared only
where those are the same. Otherwise the models are fitted again by ML.
"""

from __future__ import annotations

import numpy as np

from regformula.data.values import Array
from regformula.design.design import Design
from regformula.models.mixed.batches import premultiplied
from regformula.models.mixed.parameters import Parameters
from regformula.models.mixed.terms import RandomDesign

# The share of a probe that a larger model may leave unexplained by rounding alone.
_ROUNDING = 1e-7


def is_within(smaller: Design, larger: Design) -> bool:
    """Return whether every ZΣZ' of one design is also one of another, on the same rows.

    Both are linear in the entries of Σ. So it is enough that one random Σ, applied to one random
    vector, gives a combination of what each entry of the larger design's Σ gives.
    """
    if not smaller.parts or not larger.parts:
        return not smaller.parts
    random = np.random.default_rng(0)
    vector = random.normal(size=smaller.table.tally.rows)
    own, others = _images(smaller, vector), _images(larger, vector)
    probe = own @ random.normal(size=own.shape[1])
    left = probe - others @ np.linalg.lstsq(others, probe)[0]
    return bool(np.linalg.norm(left) < _ROUNDING * np.linalg.norm(probe))


def _images(design: Design, vector: Array) -> Array:
    """Return Z (∂Σ) Z'v for each entry of each Σ, in the columns."""
    structure = RandomDesign.of(design, squares=1.0).structure
    sums, images = structure.tdot(vector[None]), []
    identity = Parameters.start([term.width for term in structure.terms], np.empty(0))
    for f, spread in enumerate(identity.spreads):
        for direction in spread.directions:
            effects = [np.zeros(batch.shape) for batch in sums]
            effects[f] = premultiplied(direction, sums[f])
            images.append(structure.dot(effects))
    return np.column_stack(images)
