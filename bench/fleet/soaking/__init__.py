"""The parts of `fleet/soak.py`."""
