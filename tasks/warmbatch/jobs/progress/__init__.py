"""How far a job has got: the counters of its shards, its statistics and its status."""
