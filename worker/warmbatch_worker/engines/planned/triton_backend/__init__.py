"""The planned engine on NVIDIA cards: kernels in Triton, replayed as CUDA graphs. Only `kernels` imports Triton."""
