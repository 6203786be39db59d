"""The generated pages of the reference say what the declarations say."""

import re
import runpy
from pathlib import Path

import pytest
import typer

from warmbatch.cli.app import COMMANDS, app

SCRIPT = Path(__file__).parents[2] / "docs" / "generate_reference.py"


@pytest.fixture(scope="module")
def pages():
    return runpy.run_path(str(SCRIPT))["pages"]()


def test_no_generated_page_is_stale(pages):
    stale = [path.name for path, text in pages.items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "Run `python docs/generate_reference.py`."


@pytest.mark.parametrize("name", COMMANDS)
def test_the_reference_has_every_flag_that_a_command_parses(pages, name):
    command = typer.main.get_command(app)
    for word in name.split():
        command = command.commands[word]
    parsed = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag.startswith("-")}

    page = pages[SCRIPT.parent / "reference" / "flags.md"]
    sections = dict(re.findall(r"^###? (.+)\n((?s:.*?))(?=^#|\Z)", page, re.MULTILINE))
    own = sections[f"`warmbatch {name}`"]
    listed = flags_in_table(own)
    for group, left_out in re.findall(r"^- \[(.+)\]\(.+\)(.*)", own, re.MULTILINE):
        listed |= flags_in_table(sections[group]) - set(re.findall(r"`(-[\w-]+)`", left_out))
    assert listed == parsed - {"--config"}


def flags_in_table(section):
    first_cells = re.findall(r"^\| (.+?) \|", section, re.MULTILINE)
    return set(re.findall(r"`(-[\w-]+)", " ".join(first_cells)))
