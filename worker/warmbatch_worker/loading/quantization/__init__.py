"""Loads or converts a model with FP8 or 4-bit weights."""
