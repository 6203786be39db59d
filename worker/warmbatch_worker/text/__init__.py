"""From requests to token ids and back, the same for every engine."""
