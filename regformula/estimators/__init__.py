"""Design to Estimate: least squares, generalised linear models and their relatives."""
