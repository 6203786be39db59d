"""Continuous batching over a paged KV cache, with every shared prefix computed once."""
