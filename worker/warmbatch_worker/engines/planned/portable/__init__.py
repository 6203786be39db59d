"""The planned engine in plain torch operations, for CUDA."""
