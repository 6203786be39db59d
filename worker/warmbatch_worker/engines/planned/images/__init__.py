"""Images in the planned engine: each is encoded once, and its features replace the embeddings of its tokens."""
