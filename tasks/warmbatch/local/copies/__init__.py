"""Several copies of a model that generates, each a whole worker in a process of its own: `--data-parallel`."""
