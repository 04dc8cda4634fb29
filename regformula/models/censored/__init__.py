"""Censored regression: Tobin's model and accelerated failure times, on one likelihood."""

from regformula.models.censored.survreg import survreg
from regformula.models.censored.tobit import tobit

__all__ = ["survreg", "tobit"]
