"""A warm model for Python programs and notebooks."""
