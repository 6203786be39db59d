"""The steps of the start-up for a model that is served in 8 bits."""
