"""A job's life: cut into shards, run, ended, exported, retried."""
