"""Models of independent rows, fitted to clustered ones with ``cluster=``."""

from calibration.designs import FEW_TREATED, MANY_CLUSTERS, UNEQUAL_CLUSTERS
from calibration.topics.glm import LOGIT, POISSON
from calibration.topics.linear import OLS
from calibration.topics.survival import COX, WEIBULL

ROWS = [
    *OLS.on(MANY_CLUSTERS, UNEQUAL_CLUSTERS, FEW_TREATED),
    *LOGIT.on(UNEQUAL_CLUSTERS, FEW_TREATED),
    *POISSON.on(UNEQUAL_CLUSTERS),
    *COX.on(FEW_TREATED),
    *WEIBULL.on(UNEQUAL_CLUSTERS),
]
