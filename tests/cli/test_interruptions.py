"""A real process that is killed or runs out of room, and then the same command again."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time

import pytest

from support.batches import answers, completion, write_batch
from support.fork_server import ForkedProcess

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")]

ROWS = [
    completion(
        "The sky is" if at < 5 else f"Row {at}", max_tokens=1 + at % 7, temperature=1, logprobs=1, ignore_eos=True
    )
    for at in range(20)
]


@pytest.fixture
def arguments(tmp_path, output, model_folder):
    batch = write_batch(tmp_path / "batch.jsonl", ROWS)
    return ["run", batch, "-o", output, "--model", model_folder, "--dtype", "float32", "--shard-rows", "8"]


@pytest.fixture
def clean_answers(run, tmp_path, output):
    run(ROWS, "--store", tmp_path / "clean")
    expected = answers(output)
    output.write_text("an earlier output")
    return expected


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (9, -9)])
def test_a_killed_run_resumes_to_the_same_answers(run, arguments, clean_answers, tmp_path, output, how, status):
    stdout, stderr = tmp_path / "stdout", tmp_path / "stderr"
    with ForkedProcess("support.stalling_main", arguments, stdout=stdout, stderr=stderr) as process:
        while process.poll() is None and not list(tmp_path.glob(".warmbatch/jobs/*/chunks/*/*")):
            time.sleep(0.05)
        process.send_signal(how)
        process.wait()
    errors = stderr.read_text()
    assert (process.returncode, output.read_text()) == (status, "an earlier output"), errors
    assert "Traceback" not in errors
    assert ("same command resumes" in errors) == (status > 0)

    assert 0 < run(ROWS).stats["rows"]["reused"] < 20
    assert answers(output) == clean_answers


@pytest.mark.parametrize(("largest_file", "kept"), [(700, 0), (15_000, 20)], ids=["storing", "exporting"])
def test_running_out_of_room_loses_nothing(run, arguments, clean_answers, tmp_path, output, largest_file, kept):
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))

    command = [sys.executable, "-B", "-m", "warmbatch", *arguments]
    done = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True)
    assert (done.returncode, output.read_text()) == (1, "an earlier output")
    assert "make room and run the same command again" in done.stderr.splitlines()[-1]
    assert not list(tmp_path.glob(".*draft*"))

    assert run(ROWS).stats["rows"]["reused"] == kept
    assert answers(output) == clean_answers


def test_a_terminal_gets_a_bar(arguments):
    import pty

    reader, writer = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if name != "TTY_COMPATIBLE"} | {"TERM": "xterm"}
    with subprocess.Popen([sys.executable, "-m", "warmbatch", *arguments], stderr=writer, env=environment) as process:
        os.close(writer)
        screen = b""
        with contextlib.suppress(OSError):  # Linux ends a terminal's output with an error.
            while part := os.read(reader, 4096):
                screen += part
    os.close(reader)
    assert process.returncode == 0
    assert re.search(r"━.* 20/20 rows \(100%\), [\d,.]+ rows/s, [\d,]+ tokens/s, 0:00:00 left", screen.decode())
