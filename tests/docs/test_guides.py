"""Follows the quickstart and each guide as a reader would, on the real small model.

- In a `console` block, each line that begins with `$ ` is run, and the lines below it are its expected output.
- A `python` block is run, and the `text` block that follows it is its expected output.
- `<!-- file: NAME -->` above a block saves the block as that file.
- `<!-- background -->` leaves the command running. Guides that show the same command share its process.
- `<!-- varies: REGEX -->` marks output that depends on what the model wrote, which differs between processors.
- `<!-- not run: REASON -->` marks a block that cannot run here. test_pages.py checks its commands as far as it can.

The expected lines must all be printed, in that order. Other lines may come between them, such as progress and logs.
Run this file with `-s` to see the whole output.
"""

import io
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

import pytest

from support.deploy.chart import program
from support.manual import GUIDES, ROOT, code_blocks, page_name
from warmbatch.local.servers import free_port

PATIENCE_SECONDS = 400  # For one command. It ends before pytest's own timeout, which would leave the servers running.
FOLDER_IN_THE_GUIDES = "/home/you/warmbatch"
PORT_IN_THE_GUIDES = "8000"

# What differs from run to run, or from machine to machine.
MASKS = [
    (r"\b[0-9a-f]{19}\b", "ID"),
    (r"^\d{4}-\d\d-\d\dT\S+", ""),  # A log line's time, which the guides leave out.
    (r"\d{4}-\d\d-\d\d", "DATE"),
    (r"\b\d+:\d\d:\d\d\b", "TIME"),
    (r"[\d,.]+(?= (s|rows/s|tokens/s|generated tokens/s|with prompts)\b)", "NUMBER"),
    (r"127\.0\.0\.1:\d+", "ADDRESS"),
    (r"\s+", " "),
]


def masked(line, varies):
    if varies:
        line = re.sub(varies, "VARIES", line)
    for pattern, replacement in MASKS:
        line = re.sub(pattern, replacement, line)
    return line.strip()


def first_missing_line(shown, printed, varies=None):
    """Return the first line that the guide shows and the command did not print in its turn, or None."""
    remaining = (masked(line, varies) for line in printed.splitlines())
    for line in shown.splitlines():
        if line.strip() not in ("", "...") and masked(line, varies) not in remaining:
            return line
    return None


def commands_in(block):
    """Return each command of a console block, with the output that is shown for it."""
    return [part.split("\n", 1) for part in re.split(r"^\$ ", block.text, flags=re.MULTILINE)[1:]]


class Machine:
    """The reader's working folder, and the servers that the guides leave running in it."""

    def __init__(self, folder, stack):
        self.folder = folder
        self.port = str(free_port())
        self._stack = stack
        self._servers = {}

    def start(self, command, shown):
        """Start a server unless it is running, and wait until it has printed what the guide shows."""
        if command not in self._servers:
            log = self.folder / f"server-{len(self._servers)}.log"
            with log.open("w") as file:
                process = subprocess.Popen(["bash", "-c", f"exec {command}"], stdout=file, stderr=file)
            self._stack.callback(process.wait)
            self._stack.callback(process.terminate)
            self._servers[command] = process, log
        process, log = self._servers[command]
        deadline = time.monotonic() + PATIENCE_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            if first_missing_line(shown, self.as_in_the_guides(log.read_text())) is None:
                break
            time.sleep(0.1)
        return log.read_text()

    def as_in_the_guides(self, printed):
        return printed.replace(str(self.folder), FOLDER_IN_THE_GUIDES)


class Reader:
    """One reader's shell and Python session. Both use this process's environment and working directory."""

    def __init__(self, machine, monkeypatch):
        self._machine = machine
        self._monkeypatch = monkeypatch
        self._last_status = 0
        self._python_names = {"__name__": "__main__"}
        self._python_output = ""

    def follow(self, block):
        if "file" in block.marks:
            Path(block.marks["file"]).write_text(block.text)
        elif block.language == "console":
            self._run_commands(block)
        elif block.language == "python":
            with redirect_stdout(io.StringIO()) as output:
                exec(self._localize(block.text), self._python_names)
            self._python_output = output.getvalue()
        elif block.language == "text":
            self._compare("Python", block.text, self._python_output, block)
        else:
            assert block.marks.get("not run"), f"This block is neither run nor marked:\n{block.text}"

    def _run_commands(self, block):
        printed = ""
        for command, shown in commands_in(block):
            assert self._last_status == 0 or command == "echo $?", printed
            if "background" in block.marks:
                printed = self._machine.start(self._localize(command), shown)
            else:
                printed = self._run_in_shell(self._localize(command))
            self._compare(command, shown, printed, block)
        assert self._last_status == 0, printed

    def _run_in_shell(self, command):
        """Run one command, and keep its status and its variables for the next one."""
        script = f"set -a; (exit {self._last_status})\n{command}\nset -- $?; env -0 > .variables; exit $1"
        done = subprocess.run(
            ["bash", "-c", script],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        self._last_status = done.returncode
        for variable in Path(".variables").read_text().split("\0")[:-1]:
            self._monkeypatch.setenv(*variable.split("=", 1))
        return done.stdout

    def _localize(self, text):
        return text.replace(PORT_IN_THE_GUIDES, self._machine.port)

    def _compare(self, command, shown, printed, block):
        printed = self._machine.as_in_the_guides(printed)
        print(f"$ {command}\n{printed}")
        missing = first_missing_line(shown, printed, block.marks.get("varies"))
        assert missing is None, f"{command} did not print this line:\n{missing}\n\nIt printed:\n{printed}"


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    shutil.copytree(ROOT / "examples", folder / "examples")
    with ExitStack() as stack:
        yield Machine(folder, stack)


@pytest.mark.slow
@pytest.mark.parametrize("guide", GUIDES, ids=page_name)
def test_a_guide_gives_the_output_that_it_shows(guide, machine, monkeypatch):
    blocks = code_blocks(guide)
    folders = [Path(sys.executable).parent]
    if any("background" in block.marks for block in blocks):
        folders.append(Path(program("valkey-server")).parent)
    monkeypatch.setenv("PATH", os.pathsep.join([*map(str, folders), os.environ["PATH"]]))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(machine.folder)

    assert any(block.language == "console" for block in blocks)
    reader = Reader(machine, monkeypatch)
    for block in blocks:
        reader.follow(block)


def test_the_comparison_ignores_ids_and_times_but_not_counts_or_order():
    shown = "Job e5d3acb4cc9fb6c3cbd: 6 rows\n...\nRows   6: 6 succeeded in 0.6 s"
    first, second = "Job 0123456789abcdef012: 6 rows", "Rows 6: 6 succeeded in 1,200.5 s"
    assert first_missing_line(shown, f"{first}\nLoading\n{second}") is None
    assert first_missing_line(shown, f"{second}\n{first}").startswith("Rows")
    assert first_missing_line(shown, f"{first}\n{second.replace('6 succ', '5 succ')}").startswith("Rows")
    assert first_missing_line("1,payment", "1,software", varies="payment|software") is None
    assert first_missing_line("1,payment", "1,", varies="payment|software") == "1,payment"
