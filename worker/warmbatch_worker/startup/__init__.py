"""From a model's name to a warm worker, and the checks that `doctor` and `plan` make without one."""
