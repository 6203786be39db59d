"""The code that Numba compiles. It imports no torch, so that it can be compiled in a process of its own."""
