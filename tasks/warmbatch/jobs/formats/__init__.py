"""The formats of a job, from its input to its output. `base.py` has the interface, and `registry.py` the list."""
