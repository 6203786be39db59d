"""The first part of a job's life: finding or storing the job, and splitting its input into shards."""
