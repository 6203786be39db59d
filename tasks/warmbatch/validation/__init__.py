"""Reads the JSON and YAML that users write, and says in plain words what is wrong with their values."""
