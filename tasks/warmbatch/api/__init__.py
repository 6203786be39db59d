"""`warmbatch serve`: the OpenAI Batch API and the status page, over the same jobs as the command line."""
