"""optimum-habana imports this for one vision model. Intel's image has it; PyPI's does not load beside a CPU torch."""

transforms = None
