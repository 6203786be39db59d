"""Runs work that a user's mistake could make endless or huge in child processes, under limits."""
