"""The Triton kernels, each with the function that launches it. None uses atomics or reads anything back."""
