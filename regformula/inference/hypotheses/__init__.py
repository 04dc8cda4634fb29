"""Tests of restrictions (`wald`, `wild`, `score`), of terms (`anova`) and of models (`nesting`)."""
