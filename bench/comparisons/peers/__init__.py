"""The engines that `speed.py` compares with. Each `run_` script runs in an environment of its own."""
