"""All that concerns statsmodels: its classes as estimators, and the check against it."""
