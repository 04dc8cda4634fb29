"""Residuals that are correlated or differ in variance, as `gls` and `mixedlm` may have them.

Their covariance is σ²R, with R = DCD: D is diagonal, and C has a correlation matrix for each group.

1. `terms` reads ``correlation=`` and ``variance=``.
2. `correlations` gives C as a function of its parameters, and `variances` gives D.
3. `criterion` whitens the rows by R, and hands them to the criterion of the linear mixed model.
4. `problem` sets that up from a design, and finds its minimum.
5. `fitted` says what a fit knows of its residuals, and `report` what it shows of them.
"""
