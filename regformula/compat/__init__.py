"""All that concerns statsmodels.

`twins` says how it fits each of our models, `counterpart` builds that model, and `validation`
compares the two. `methods` and `columns` let its scripts and tools use our results, and `backend`
makes any of its classes an estimator.
"""
