"""Models of independent rows, fitted to clustered ones with ``cluster=``."""

from dataclasses import replace

from calibration.designs import FEW_TREATED, MANY_CLUSTERS, UNEQUAL_CLUSTERS
from calibration.topics.glm import LOGIT, POISSON
from calibration.topics.labels import MULTINOMIAL
from calibration.topics.linear import OLS, ROBUST, instrumented
from calibration.topics.quantiles import quantile
from calibration.topics.survival import COX, WEIBULL

# These peers are not set up for clusters.
_WITHOUT_PEERS = [
    replace(model, peer=None) for model in (instrumented(50), quantile(0.5), ROBUST, MULTINOMIAL)
]

ROWS = [
    *OLS.on(MANY_CLUSTERS, UNEQUAL_CLUSTERS, FEW_TREATED),
    *LOGIT.on(UNEQUAL_CLUSTERS, FEW_TREATED),
    *POISSON.on(UNEQUAL_CLUSTERS),
    *COX.on(FEW_TREATED),
    *WEIBULL.on(UNEQUAL_CLUSTERS),
    *(row for model in _WITHOUT_PEERS for row in model.on(UNEQUAL_CLUSTERS, FEW_TREATED)),
]
