"""Tests: of `restrictions` (`wald`, `wild`, `score`), terms (`anova`) and models (`nesting`)."""
