"""Model runners: each holds the model in one process, and builds its engine around it."""
