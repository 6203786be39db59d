"""Finds a model's files, and keeps staged models, start-up products and published weights in storage."""
