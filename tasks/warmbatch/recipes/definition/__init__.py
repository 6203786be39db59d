"""From a recipe's file to its pipeline: the keys, their checks, and the steps that are built from them."""
