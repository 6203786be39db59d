"""The parts of `bench/gpu.py`. Each module with a `run` function is a stage, which gets a process of its own."""
