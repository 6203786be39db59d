"""Prints constraints for pip that hold each dependency at the lowest version that `pyproject.toml` allows.

`setup.sh` installs them, without torch and what stands on it. Other packages keep their versions of `constraints.txt`.
"""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
_EXTRAS = ("excel", "hub")
# An old release of a dependency cannot have today's release of these.
_LEFT_TO_PIP = {"botocore", "pydantic-core", "python-dateutil", "s3transfer"}


def lowest_versions() -> dict[str, str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for extra in _EXTRAS for each in project["optional-dependencies"][extra]]
    floors = _versions(r"^([\w.-]+)(?:\[.*\])?>=([^,\n]+)", "\n".join(project["dependencies"] + extras))
    pins = _versions(r"^(.+)==(.+)", (ROOT / "constraints.txt").read_text())
    return {name: version for name, version in pins.items() if name not in _LEFT_TO_PIP} | floors


def _versions(pattern: str, text: str) -> dict[str, str]:
    return {re.sub("[._]", "-", name.lower()): version for name, version in re.findall(pattern, text, re.MULTILINE)}


if __name__ == "__main__":
    for name, version in lowest_versions().items():
        print(f"{name}=={version}")
