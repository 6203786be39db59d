"""A worker's settings, and the rules that say which of them can work together."""
