"""What the benchmarks share."""

import sys
from pathlib import Path

BENCH = (sys.executable, Path(__file__).parents[1])  # A command line that a program's name completes.
