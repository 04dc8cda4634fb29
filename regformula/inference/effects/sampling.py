"""The error that an average over a survey's rows has because those rows are only a sample.

An average Q = Σ s_i f_i of predictions estimates the population's. Even with the true coefficients
it would vary from sample to sample, as the total of the s_i (f_i - Q) does. That variance adds to
the delta method's (Graubard and Korn 1999, "Predictive margins with survey data"). As in R's
svypredmeans, the two errors are taken to be uncorrelated, which they are if the model is right.

Under any design, the variance of a total is a sum of squares |e|². The entries of e are the scaled
deviations of the sampling units from their stratum's mean, or those of the replicates. They are
linear in the quantity, so e is appended to its gradient, and contrasts and ratios inherit it.

With very many units, several share each entry, and are added with random signs. That leaves |e|²
unbiased, with a relative standard error of at most √(2 / entries) (Charikar, Chen and
Farach-Colton 2002, "Finding frequent items in data streams").
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from regformula.core.fit import Fit
from regformula.data.values import Array
from regformula.design.block import summing
from regformula.design.request import SurveyMethod
from regformula.design.rows import Rows
from regformula.inference.covariances.replicates import ratios
from regformula.inference.covariances.survey import Strata

# The most entries of e for the units, over all the groups that have an average of their own.
_MOST_ENTRIES = 2**16
# Each group may have this many, however many groups there are.
_ENTRIES_PER_GROUP = 2**11


@dataclass(frozen=True, eq=False)
class SamplingError:
    """The linear map from the rows' terms in a total to e.

    Attributes
    ----------
    sums : dense or sparse array
        For each row, its weight in the sums of the units and strata, or of the replicates.
    centring : dense or sparse array
        The matrix that takes those sums to e.
    """

    sums: Any
    centring: Any

    @classmethod
    def of(cls, fit: Fit, groups: int) -> SamplingError | None:
        """Return the map for the fitted rows, if the fit has a survey's covariance."""
        if not fit.has_covariance or fit.covariance.name != "survey":
            return None
        rows, method = fit.design.held("An average"), fit.schema.inputs.survey
        if method and rows.replicates:
            return cls._of_replicates(rows, method)
        most = max(_MOST_ENTRIES // groups, _ENTRIES_PER_GROUP)
        return cls._of_units(rows, Strata.of(fit.design), most)

    @classmethod
    def _of_replicates(cls, rows: Rows, method: SurveyMethod) -> SamplingError:
        factors = np.array(method.factors)
        centring = np.eye(len(factors))
        if not method.mse:
            centring[factors > 0] -= 1 / np.count_nonzero(factors)
        return cls(ratios(rows).T - 1, centring * np.sqrt(factors))

    @classmethod
    def _of_units(cls, rows: Rows, strata: Strata, most: int) -> SamplingError:
        in_stratum = np.zeros(rows.size, dtype=np.intp) if rows.strata is None else rows.strata
        if rows.clusters:
            _, firsts, in_unit = np.unique(rows.clusters[0], return_index=True, return_inverse=True)
            owners, repeats = in_stratum[firsts], np.ones(len(firsts))
        else:
            in_unit, owners = np.arange(rows.size), in_stratum
            repeats = np.ones(rows.size) if rows.frequencies is None else rows.frequencies
        size, count = min(len(owners), most), len(strata.units)
        entries = np.arange(len(owners)) % size
        signs = np.random.default_rng(0).choice([-1.0, 1.0], len(owners))
        # A row that counts f times stands for f units, each with 1 / f of its term.
        scales = signs * np.sqrt(strata.factors[owners] * repeats)
        to_units = summing(entries[in_unit], size, (scales / repeats)[in_unit])
        sums = sparse.vstack([to_units, summing(in_stratum, count, None)]).T.tocsr()

        # The units with no fitted row all have the same deviation, and share an entry.
        absent = np.maximum(strata.units - np.bincount(owners, repeats, count), 0)
        less_means = sparse.csr_array(
            (-scales * strata.to_means[owners], (owners, entries)), (count, size)
        )
        of_absent = sparse.diags_array(np.sqrt(strata.factors * absent) * strata.to_means)
        centring = sparse.block_array([[sparse.eye_array(size), None], [less_means, of_absent]])
        return cls(sums, centring.tocsr())

    @property
    def size(self) -> int:
        """The number of entries in e."""
        return int(self.centring.shape[1])

    def of_totals(self, terms: Any, rows: slice) -> Array:
        """Return e for each line of ``terms``, sparse with a column for each of ``rows``."""
        sums = terms @ self.sums[rows]
        return np.asarray((sums.toarray() if sparse.issparse(sums) else sums) @ self.centring)
