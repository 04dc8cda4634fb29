"""The capability of an estimate that was made with a quadratic penalty."""

from __future__ import annotations

from dataclasses import dataclass

from regformula.core.capabilities import Capability
from regformula.data.values import Array


@dataclass(frozen=True, eq=False)
class Penalised(Capability):
    """The information G and the penalty S, in working columns and at unit dispersion.

    The bread is (G + S)⁻¹. A sandwich adds φS to its meat, so that robust intervals also allow for
    the bias of smoothing (Marra and Wood 2012, "Coverage properties of confidence intervals for
    generalized additive model components").
    """

    information: Array
    penalty: Array
