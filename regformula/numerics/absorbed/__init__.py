"""Absorbed factors: their levels and effects, their projection, and their rank."""
