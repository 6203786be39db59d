"""The example scripts, and the package away from its checkout. tests/docs runs the README's first command."""

import csv
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from support.batches import chat, read_lines, write_batch

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


def test_the_examples_for_tables(tmp_path, monkeypatch):
    from sentence_transformers import SentenceTransformer

    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.setenv("WARMBATCH", str(Path(sys.executable).with_name("warmbatch")))
    rows = list(csv.DictReader(call(examples / "classify.sh").stdout.splitlines()))
    assert [(row["id"], row["urgent"] in ("true", "false")) for row in rows] == [(n, True) for n in "123456"]
    assert {row["topic"] for row in rows} <= {"payment", "software", "delivery"}
    call(examples / "embed.sh")
    table = pq.read_table(tmp_path / "out/vectors.parquet").to_pydict()
    expected = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(table["text"])
    assert (np.array(table["embedding"]) * expected).sum(axis=1) == pytest.approx([1] * 6, abs=0.01)


def test_the_examples_for_recipes(tmp_path, monkeypatch):
    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.setenv("WARMBATCH", str(Path(sys.executable).with_name("warmbatch")))
    for recipe in (examples / "recipes").glob("*.yaml"):
        recipe.write_text(re.sub(r"rows: \d+", "rows: 2", recipe.read_text()))
        assert call(examples / "recipe.sh", recipe.stem).stderr.count("Loading") == 1
    questions, sums = (
        pq.read_table(tmp_path / "out" / name / "data").to_pylist() for name in ("questions", "arithmetic")
    )
    assert [(row["question"][-1], row["score"] >= 3) for row in questions] == [("?", True)] * 2
    assert [f"= {row['a'] + row['b']}." in row["messages"][1]["content"] for row in sums] == [True] * 2


@pytest.fixture(scope="module")
def shared_environment(tmp_path_factory):
    venv.create(folder := tmp_path_factory.mktemp("environment"), with_pip=True)
    return folder


@pytest.fixture
def home(shared_environment):
    """Yield a virtual environment without warmbatch. It keeps the dependencies that an earlier test installed."""
    yield shared_environment
    for path in shared_environment.glob("lib/*/site-packages/borrowed.pth"):
        path.unlink()
    call(shared_environment / "bin/python", "-m", "pip", "uninstall", "--yes", "warmbatch")


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_works_outside_the_checkout(tmp_path, output, model_folder, home, route):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "out", "dist"))
    if route == "wheel":
        call(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source)
        (wheel,) = (tmp_path / "dist").glob("*-py3-none-any.whl")
        address = wheel.as_uri()
    else:
        settings = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for step in (["init"], ["add", "."], ["commit", "-m", "All"]):
            call("git", *settings, *step, cwd=source)
        address = f"git+{source.as_uri()}"

    call(home / "bin/python", "-m", "pip", "install", address)
    (packages,) = home.glob("lib/*/site-packages")
    assert not {"tasks", "worker", "tests"} & {path.name for path in packages.iterdir()}
    shutil.rmtree(source)

    batch = write_batch(tmp_path / "batch.jsonl", [chat()])
    command = [home / "bin/warmbatch", "run", batch, "-o", output, "--model", model_folder]
    bare = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (bare.returncode, "[worker]" in bare.stderr) == (2, True)

    code = "import sys, warmbatch; print(list(warmbatch.Client(sys.argv[1]).jobs()))"
    assert call(home / "bin/python", "-c", code, tmp_path / "store").stdout == "[]\n"
    assert [(packages / "warmbatch" / name).exists() for name in ("py.typed", "api/page/app.js")] == [True, True]

    # The extra is gigabytes, so it is borrowed from this environment.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    call(*command, cwd=tmp_path)
    assert read_lines(output)[0]["response"]["status_code"] == 200
