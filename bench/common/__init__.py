"""What the benchmarks share."""

import sys
from pathlib import Path

BENCH = (sys.executable, Path(__file__).parents[1])  # `python bench`, to which a caller adds a benchmark's name.
