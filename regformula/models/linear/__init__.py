"""The linear model by `least_squares`, and its `partitioned` and `polynomial` forms."""
