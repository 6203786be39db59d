"""Finds a model's files, in a folder or on the Hub, and reads them. Nothing here knows a worker's settings."""
