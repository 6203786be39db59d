"""Tensor parallel: rank 0 starts the other ranks, and has them repeat each call that touches the model."""
