"""Mixed models: regressions in which some coefficients vary at random from group to group."""
