"""Offline LLM batches. The public surface is the `warmbatch` command; these modules are internal."""
