"""The script that divides the tests among pytest processes."""

import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import run_suites
from lowest_versions import lowest_versions
from run_suites import COMPUTING, ROOT, WAITING, Suite


def selects(suite, file):
    command = run_suites.pytest_command(suite)
    ignored = [word.removeprefix("--ignore=") for word in command if word.startswith("--ignore=")]
    return any(map(file.is_relative_to, suite.paths)) and not any(map(file.is_relative_to, ignored))


def test_every_file_is_run_whole_by_exactly_one_suite():
    files = [path.relative_to(ROOT) for path in ROOT.glob("tests/**/test_*.py")]
    whole = [suite for suite in WAITING + COMPUTING if not suite.markers]
    assert Path("tests/test_run_suites.py") in files
    assert [file for file in files if sum(selects(suite, file) for suite in whole) != 1] == []
    named = [path.partition("::")[0] for suite in WAITING + COMPUTING for path in suite.paths]
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_each_dependency_is_held_at_its_floor_in_the_environment_of_lowest_versions():
    lowest = lowest_versions()
    declared = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    for each in (each for each in declared if each.specifier):
        (floor,) = (bound.version for bound in each.specifier if bound.operator == ">=")
        assert lowest[canonicalize_name(each.name)] == floor


@pytest.mark.slow
def test_one_failing_suite_fails_the_run_and_stops_no_other(tmp_path, monkeypatch, capsys):
    def suite_of(name, statement):
        (path := tmp_path / f"test_{name}.py").write_text(f"def test_it():\n    {statement}\n")
        return Suite(name=name, paths=(str(path),), environment=sys.prefix)

    monkeypatch.setattr(run_suites, "WAITING", [suite_of("good", "assert True")])
    monkeypatch.setattr(run_suites, "COMPUTING", [])
    assert run_suites.main() == 0
    monkeypatch.setattr(run_suites, "COMPUTING", [suite_of("bad", "assert False")])
    capsys.readouterr()
    assert run_suites.main() == 1
    good, bad, _ = capsys.readouterr().out.splitlines()[-3:]
    assert (good.split()[0], bad.split()[0]) == ("passed", "FAILED")
