"""The engine for embeddings, cross-encoders and classifiers."""
