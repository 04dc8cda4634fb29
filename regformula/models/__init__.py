"""One file or folder for each model: the function that users call, and its estimator."""
