"""The engine for embeddings."""
