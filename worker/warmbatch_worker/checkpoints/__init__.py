"""Finds a model's files, in a folder or on the hub, and reads them. Nothing here knows a worker's settings."""
