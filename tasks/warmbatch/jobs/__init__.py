"""A job's life: it is created as shards, each shard is run, and then the job is finalized."""
