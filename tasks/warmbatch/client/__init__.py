"""The Python client. It reaches a fleet through its store and Redis, or through its HTTP API."""
