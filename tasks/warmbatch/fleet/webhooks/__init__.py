"""Tells each team's receiver when its batches and runs have ended."""
