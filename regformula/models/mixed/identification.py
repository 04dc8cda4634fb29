"""Find the variances that no response could determine.

The rows' covariance is V = Σᵢ ψᵢVᵢ, where ψ lists the entries of each term's Σ, and σ². Those are
identified if the Vᵢ are linearly independent, which the matrix of the tr(VᵢVⱼ) tells. In
``(1 | g) + (x | g)``, for example, only the sum of the two variances of the intercept is.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from regformula.data.values import Array
from regformula.errors import DataError, SeparationError
from regformula.models.mixed.batches import outer
from regformula.models.mixed.parameters import Parameters
from regformula.models.mixed.structure import Blocks, Effects
from regformula.models.mixed.terms import RandomDesign

# An eigenvalue of standardised cross-products below this is rounding error.
_SINGULAR = 1e-12
# A parameter with less than this share in a flat direction is not part of it.
_UNINVOLVED = 1e-5


@dataclass(frozen=True, eq=False)
class Identification:
    """The number of variance parameters that count, and each term's ``unknown`` raw entries."""

    count: int
    unknown: list[Array]


def identify(random: RandomDesign, gram: Blocks, nobs: float | None) -> Identification:
    """Check the entries of each Σ. With the number of rows, check a residual variance too."""
    widths = [term.width for term in random.structure.terms]
    identity = Parameters.start(widths, np.empty(0))
    bases, spans = [spread.directions for spread in identity.spreads], identity.spans
    traces = np.zeros((identity.size + 1, identity.size + 1))
    for (f, g), block in gram.items():
        entries = block.reshape(-1, block.shape[2])
        products = (entries @ entries.T).reshape(block.shape[:2] * 2).swapaxes(1, 2)
        left, right = bases[f].reshape(len(bases[f]), -1), bases[g].reshape(len(bases[g]), -1)
        traces[spans[f], spans[g]] = left @ products.reshape(left.shape[1], -1) @ right.T
        traces[spans[g], spans[f]] = traces[spans[f], spans[g]].T
        if f == g and nobs is not None:
            traces[-1, spans[f]] = traces[spans[f], -1] = left @ block.sum(axis=2).ravel()
    traces[-1, -1] = nobs or 1.0

    sizes = np.sqrt(np.maximum(traces.diagonal(), _SINGULAR * traces.diagonal().max()))
    values, vectors = np.linalg.eigh(traces / sizes / sizes[:, None])
    flat = vectors[:, values < _SINGULAR]
    if np.abs(flat[-1]).max(initial=0) > _UNINVOLVED:
        raise DataError(
            "The random effects cannot be told from the residuals, since they can give each row "
            "a value of its own. Remove the term with the most effects."
        )
    flat = flat / sizes[:, None]
    flat /= np.linalg.norm(flat, axis=0)
    unknown = []
    for coding, basis, span in zip(random.codings, bases, spans, strict=True):
        lost = coding.aliased | coding.aliased[:, None]
        for direction in flat[span].T:
            change = coding.to_raw @ np.tensordot(direction, basis, 1) @ coding.to_raw.T
            lengths = np.linalg.norm(coding.to_raw, axis=1)
            lost |= np.abs(change) > _UNINVOLVED * np.outer(lengths, lengths)
        unknown.append(lost)
    return Identification(identity.size - flat.shape[1], unknown)


def check_not_fixed(random: RandomDesign, gram: Blocks, sums: Effects) -> None:
    """Raise if X spans some effect of every level. ``sums`` is Z'WX, where X'WX = I."""
    for f, (coding, batch) in enumerate(zip(random.codings, sums, strict=True)):
        if batch.shape[1] < 2:
            continue
        total = gram[f, f].sum(axis=2)
        if np.linalg.eigvalsh(total - outer(batch, batch))[0] < _SINGULAR * total[0, 0]:
            raise DataError(
                f"The fixed effects already give each level of {coding.group} its own "
                f"coefficient, which leaves nothing to estimate the variance in {coding.label} "
                "from. Keep either the fixed term or the random one."
            )


def check_outcomes_vary(random: RandomDesign, response: Array) -> None:
    """Raise if some term's intercepts can predict every binary outcome.

    The likelihood then rises for ever with their variance, or with one row in each level is flat.
    Laplace's approximation has a maximum all the same, which means nothing.
    """
    if ((response > 0) & (response < 1)).any():
        return
    for term, coding in zip(random.structure.terms, random.codings, strict=True):
        if "Intercept" not in coding.names:
            continue
        if np.array_equal(term.levels.spread(response[term.levels.examples]), response):
            raise SeparationError(
                f"The response is all 0 or all 1 within each level of {coding.group}, so the "
                f"variance in {coding.label} has no finite estimate. Remove the term, and keep one "
                "row of each level or cluster the errors."
            )
