"""Recipes: datasets made in rounds of steps, of which those that need a model are ordinary jobs.

A `RecipeFile` is the text that the user wrote. Validated, it is a `Recipe`. Built against the columns of its tables, it
is a `Pipeline` of steps. A `Run` is one execution of that in a store.

Each folder imports only those before it: `state`, `steps`, `definition`, `runs`.
"""
