"""Reads quantized checkpoints. GPTQ is left to its libraries, which bring layers of their own."""
