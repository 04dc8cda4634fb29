"""Nonlinear least squares: a curve with named parameters, its starting values, and its fit."""
