"""Run a benchmark: `python bench NAME [ARGUMENTS]`. Without a name, list them all."""

import ast
import runpy
import sys
from pathlib import Path

HERE = Path(__file__).parent
FOLDERS = ("comparisons", "engine", "jobs", "fleet", ".", "common")


def programs() -> dict[str, Path]:
    paths = [path for folder in FOLDERS for path in sorted((HERE / folder).glob("[a-z]*.py"))]
    return {path.stem: path for path in paths if 'if __name__ == "__main__"' in path.read_text(encoding="utf-8")}


def listing() -> str:
    lines = [__doc__]
    for name, path in programs().items():
        summary = ast.get_docstring(ast.parse(path.read_text(encoding="utf-8"))).splitlines()[0]
        lines.append(f"{name:16}{summary}")
    return "\n".join(lines)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in programs():
        sys.exit(listing())
    module = ".".join(programs()[sys.argv.pop(1)].relative_to(HERE).with_suffix("").parts)
    runpy.run_module(module, run_name="__main__", alter_sys=True)
