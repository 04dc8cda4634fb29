"""The lasso and ridge. Their estimates are biased, so every interval must be refused or NaN."""

import regformula as rf
from calibration.designs import ORDINARY
from calibration.model import Model

ROWS = [
    row
    for function in (rf.lasso, rf.ridge)
    for row in Model(
        function.__name__, function, lambda draw: draw.eta + draw.normal, options={"penalty": 0.1}
    ).on(ORDINARY)
]
