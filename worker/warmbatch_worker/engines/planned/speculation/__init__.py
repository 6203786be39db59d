"""Speculative decoding: draft a few tokens, and verify them in one step. No answer changes."""
