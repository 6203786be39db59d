"""A job's results in input order, as files or as Python objects."""
