"""The two ways in which the Python client reaches a fleet: through its store and Redis, or through its API."""
