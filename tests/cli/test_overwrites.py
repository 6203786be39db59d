"""No command overwrites or deletes what it reads, or what is someone else's."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.scribe import scribe
from warmbatch import Client, Refused
from warmbatch.errors import StoreError
from warmbatch.models import resolve
from warmbatch.storage import keys
from warmbatch.storage.addresses import folder_at
from warmbatch.storage.files import drafts
from warmbatch.storage.files.local import LocalFile
from warmbatch.storage.files.ownership import LISTING
from warmbatch.storage.s3.client import ObjectWriter
from warmbatch_worker.checkpoints.source import ModelSource

RECIPE = """
name: r
model: scribe
source: {source}
sample: {{shots: {{examples: shots.csv, count: 1}}}}
steps: [generate: {{column: a, prompt: "{{{{ text }}}}", json_schema: schema.json}}]
"""
ASK = "--model scribe --prompt {{text}}"


@pytest.fixture
def command(warmbatch, tmp_path, monkeypatch):
    """Runs a command line on the scribe, in a folder that has every kind of file that commands read."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(resolve, "start_worker", lambda *_: scribe("scribe", "v1"))
    monkeypatch.setattr(resolve, "find_model", lambda name, *_: ModelSource(name, "v1"))
    files = dict.fromkeys(("in.csv", "shots.csv", "data/a.csv", "set/data/train-00000.csv"), "text\nred\n")
    files |= dict.fromkeys(("text.jsonl", "schema.json", "model/config.json", "config.yaml"), "{}")
    files |= {"r.yaml": RECIPE.format(source="in.csv"), "inner.yaml": RECIPE.format(source="set/data")}
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    Path("link.csv").symlink_to("in.csv")
    Path("data/b.csv").symlink_to("../shots.csv")
    return lambda line: warmbatch(*line.split())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "run in.csv --model scribe --prompt-file text.jsonl -o out.csv --stats text.jsonl",
        "run in.csv --model scribe --prompt-file text.jsonl -o ./data/../text.jsonl",
        f"run in.csv {ASK} --system-file text.jsonl -o text.jsonl",
        f"run in.csv {ASK} --json-schema schema.json -o out.csv --stats schema.json",
        f"run in.csv {ASK} --grammar text.jsonl -o text.jsonl",
        f"run in.csv {ASK} --config config.yaml -o out.csv --stats config.yaml",
        f"run in.csv {ASK} --quantize fp8 --calibration-data text.jsonl -o text.jsonl",
        f"run in.csv {ASK} --adapter a=model -o out.csv --stats model/config.json",
        "run in.csv --model model --prompt {{text}} -o out.csv --stats model/config.json",
        f"run in.csv {ASK} -o link.csv",
        f"run data {ASK} -o shots.csv",
        f"run data {ASK} -o out.csv --store data/store",
        f"run in.csv {ASK} -o out/ --store out/store",
        f"run in.csv {ASK} -o out.csv --store model --stats model/fleet.json",
        f"run in.csv {ASK} -o .warmbatch/",
        "submit in.csv --model scribe --prompt-file text.jsonl --wait --stats text.jsonl",
        "wait e5d4b475ed6b23eb530 --config config.yaml --stats config.yaml",
        "results e5d4b475ed6b23eb530 --store store -o store/jobs/e5d4b475ed6b23eb530/shards/00000000.jsonl",
        "recipe run inner.yaml -o set",
        "recipe submit inner.yaml -o set --wait",
        "recipe run inner.yaml -o set/data/out",
        *(f"recipe run r.yaml -o out --stats {name}" for name in ("r.yaml", "in.csv", "shots.csv", "schema.json")),
        "recipe results r --store store -o store/datasets/r/e5d4b475ed6b23eb530",
    ],
)
def test_an_output_that_meets_what_is_read_is_refused(command, tmp_path, line):
    before, done = contents(tmp_path), command(line)
    assert (done.status, contents(tmp_path)) == (2, before)
    assert any(
        words in done.err for words in ("different files", "inside the folder", "records of the store", "would be read")
    )


def test_outputs_may_lie_beside_a_model_and_a_store(command):
    for _ in range(2):
        assert command("run in.csv --model model --prompt {{text}} -o model/out.csv --store model").status == 0
    client = Client("model")
    (status,) = client.jobs()
    with pytest.raises(Refused, match="records of the store"):
        client.job(status.job).save(f"model/jobs/{status.job}/shards/00000000.jsonl")


def test_every_folder_of_a_store_is_protected():
    stores = [path for name in ("store", "tables") for path in Path(__file__).parents[1].glob(f"*/format-*/{name}")]
    names = {path.name for store in stores for path in store.iterdir() if not path.name.startswith(".")}
    assert {"jobs", "recipes", "teams"} < names <= set(keys.TOP_LEVEL)


def test_two_models_are_refused_and_a_setting_that_is_overridden_is_said(command):
    done = command(f"run in.csv {ASK} -o out.csv --model other")
    assert (done.status, "--model is given more than once" in done.err) == (2, True)
    done = command(f"run in.csv {ASK} -o out.csv --model=scribe --prompt {{{{text}}}}! --stop a --stop b")
    said = [line for line in done.err.splitlines() if "more than once" in line]
    assert (done.status, said) == (0, ["--prompt is given more than once; the last one holds."])
    assert "red!" in Path("out.csv").read_text()


class Place:
    """A folder that is written as an output is, locally or in a bucket."""

    def __init__(self, address):
        self.folder = folder_at(address)

    def write(self, **parts):
        self.folder.check_writable("--output")
        with self.folder.replace_whole("--output") as part:
            for name, content in parts.items():
                with part(name).replace_whole("--output") as file:
                    file.write(content() if callable(content) else content)

    def read(self):
        parts = {}
        for name, file in self.folder.files().items():
            with file.open() as stream:
                parts[name] = stream.read()
        return {name: content for name, content in parts.items() if name not in (LISTING, "_SUCCESS")}


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.slow)])
def place(request, tmp_path):
    if request.param == "local":
        (tmp_path / "out").mkdir()
        place = Place(str(tmp_path / "out"))
        place.put = lambda name, content: (tmp_path / "out" / name).write_bytes(content)
    else:
        s3 = request.getfixturevalue("s3")
        place = Place(f"{s3.url}/out/")
        place.put = lambda name, content: s3.client.put_object(Bucket=s3.bucket, Key=f"out/{name}", Body=content)
    return place


@pytest.mark.parametrize("ours", [[], ["part-00000.parquet"], ["part-00000.parquet", "part-00001.parquet"]])
def test_someone_elses_part_is_refused(place, ours):
    if ours:
        place.write(**dict.fromkeys(ours, b"ours"))
    place.put("_SUCCESS", b"")
    place.put("part-00001.parquet", b"theirs")
    with pytest.raises(Refused, match=r"holds part-00001\.parquet"):
        place.write(**{"part-00000.parquet": b"new"})
    assert place.read()["part-00001.parquet"] == b"theirs"


def test_a_file_that_arrives_while_the_parts_are_made_is_kept(place):
    with pytest.raises(Refused, match="holds theirs"):
        place.write(a=lambda: place.put("theirs", b"x") and b"new")
    assert place.read() == {"theirs": b"x"}


def test_the_old_parts_stay_unless_all_new_ones_are_made(place):
    place.write(a=b"old", b=b"old")
    with pytest.raises(ZeroDivisionError):
        place.write(a=b"newer", b=lambda: 1 / 0)
    assert place.read() == {"a": b"old", "b": b"old"}
    place.write(a=b"newest")
    assert place.read() == {"a": b"newest"}


@pytest.mark.slow
def test_an_upload_that_stopped_half_way_is_still_ours(s3, monkeypatch):
    place, finish = Place(f"{s3.url}/out/"), ObjectWriter.finish
    place.write(a=b"old", b=b"old")

    def failing(upload):
        if upload._key.endswith("/b"):
            raise StoreError("gone")
        finish(upload)

    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(ObjectWriter, "finish", failing)
        place.write(a=b"newer", b=b"newer")
    assert "_SUCCESS" not in place.folder.files()
    place.write(c=b"newest")
    assert place.read() == {"c": b"newest"}


def test_a_dataset_without_a_list_is_told_by_its_mark(command):
    Path("r.yaml").write_text("name: r\nsource: in.csv\nsteps: [filter: text]")
    assert command("recipe run r.yaml -o out").status == 0
    Path("out", LISTING).unlink()
    assert command("recipe run r.yaml -o out").status == 0
    Path("out/README.md").write_text("My own words.")
    assert "holds README.md" in command("recipe run r.yaml -o out").err


SWAP = """
import os, signal, sys
from pathlib import Path
from warmbatch.storage.addresses import folder_at
from warmbatch.storage.files import drafts

signal.signal(signal.SIGINT, signal.default_int_handler)  # A process in the background starts out ignoring it.
if sys.argv[3] == "renames":
    drafts.exchange = lambda *_: False
rename = Path.rename

def signalled(path, target):
    rename(path, target)
    Path.rename = rename
    os.kill(os.getpid(), int(sys.argv[2]))

Path.rename = signalled
with folder_at(sys.argv[1]).replace_whole("-o") as part, part("a").replace_whole("-o") as file:
    file.write(b"new")
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_between_two_renames_leaves_the_old_folder(tmp_path, how):
    (place := Place(str(tmp_path / "out"))).write(a=b"old")
    assert subprocess.run([sys.executable, "-c", SWAP, tmp_path / "out", f"{how:d}", "renames"]).returncode == -how
    if how == signal.SIGKILL:
        place.folder.check_writable("--output")
    assert (place.read(), os.listdir(tmp_path)) == ({"a": b"old"}, ["out"])  # noqa: PTH208


def test_where_folders_can_be_exchanged_there_is_no_moment_without_one(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    if not drafts.exchange(tmp_path / "a", tmp_path / "b"):
        pytest.skip("This file system cannot exchange two folders.")
    (place := Place(str(tmp_path / "out"))).write(a=b"old")
    subprocess.run([sys.executable, "-c", SWAP, tmp_path / "out", "9", "exchange"], check=True)
    assert place.read() == {"a": b"new"}


def test_the_drafts_of_private_outputs_are_private(tmp_path):
    (tmp_path / "file").touch(0o600)
    (tmp_path / "folder").mkdir(0o700)
    with LocalFile(tmp_path / "file").replace_whole("-o"), folder_at(f"{tmp_path}/folder").replace_whole("-o"):
        assert [path.stat().st_mode & 0o077 for path in tmp_path.iterdir()] == [0] * 4
    assert [path.stat().st_mode & 0o077 for path in tmp_path.iterdir()] == [0] * 2


def test_a_trial_overwrites_no_file_in_its_folder(command):
    shutil.copy("in.csv", "data/env")
    assert ("would overwrite" in command("up --folder data").err, Path("data/env").exists()) == (True, True)
