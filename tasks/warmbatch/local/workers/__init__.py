"""The warm workers of local jobs, in this process or in child processes."""
