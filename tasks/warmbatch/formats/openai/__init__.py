"""OpenAI's Batch files: a line of JSON for each request, and a line for each result."""
