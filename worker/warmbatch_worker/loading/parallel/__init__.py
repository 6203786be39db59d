"""Loads one rank's share of a model."""
