"""Models for counts: the negative binomial, and counts with a model for their zeros."""
