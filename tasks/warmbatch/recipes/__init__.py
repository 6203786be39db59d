"""Recipes: datasets made in rounds of steps, of which those that need a model are ordinary jobs."""
