"""What the store holds of a run, and what can be read from it without building the recipe."""
