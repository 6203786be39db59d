"""The second part of a job's life: running a shard on a warm worker."""
