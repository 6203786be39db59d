"""Tables from the Hub, and datasets published to it, through `huggingface_hub` and a local server."""

import io
import json

import pyarrow.parquet as pq
import pytest

from support.hub import Repository, mock_hub
from support.tables import as_parquet, prompts_at
from warmbatch_worker.errors import Refused

CARD = b"""---
configs:
- {config_name: default, data_files: data/*.parquet}
- {config_name: other, data_files: other/*.parquet}
---
"""
RECIPE = """\
name: facts
model: scribe
source: docs.csv
steps:
  - generate: {column: fact, prompt: "{{ doc }}"}
  - filter: "fact != 'doc 3'"
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock_hub(tmp_path / "hub cache", monkeypatch) as repositories:
        files = {"data/train-0": "a", "data/train-1": "b", "data/test-0": "c", "other/all": "d"}
        files = {f"{name}.parquet": as_parquet({"text": [text]}) for name, text in files.items()}
        repositories["us/texts"] = Repository(private=True, files=files | {"README.md": CARD})
        yield repositories


@pytest.fixture
def publish(harness, warmbatch, hub):
    def call(output="", *flags, to="hf://datasets/us/facts"):
        harness.file.write_text(RECIPE + output)
        return warmbatch("recipe", "run", harness.file, "-o", to, *flags)

    return call


@pytest.mark.parametrize(
    ("path", "texts"),
    [
        ("", "cab"),
        ("@main/", "cab"),
        ("/other", "d"),
        ("/data/train-1.parquet", "b"),
        ("/data/train-*.parquet", "ab"),
        ("/**/*-0.parquet", "ca"),
    ],
)
def test_a_dataset_a_folder_a_file_or_a_pattern_is_read(hub, path, texts):
    assert prompts_at(f"hf://datasets/us/texts{path}", "{{ text }}") == list(texts)


@pytest.mark.parametrize(
    ("address", "said"),
    [
        ("hf://datasets/us/none", "Repository not found.*HF_TOKEN"),
        ("hf://datasets/us/texts/none.csv", "Cannot read hf://datasets/us/texts/none.csv"),
        ("hf://us/texts", "not an address such as hf://datasets/OWNER/NAME"),
    ],
)
def test_a_wrong_address_is_refused(hub, address, said):
    with pytest.raises(Refused, match=said):
        prompts_at(address, "{{ text }}")


def test_a_dataset_is_published_privately_in_one_commit_and_replaced_whole(publish, hub):
    assert publish().status == 0
    facts = hub["us/facts"]
    assert (facts.private, facts.commits, "rejected/part-00000.parquet" in facts.files) == (True, 1, True)
    assert len(pq.read_table(io.BytesIO(facts.files["data/train-00000.parquet"]))) == 9
    assert publish("output: {format: jsonl}").status == 0
    assert [name for name in facts.files if name.endswith(".parquet")] == []
    assert json.loads(facts.files["data/train-00000.jsonl"].splitlines()[0]) == {"doc": "doc 0", "fact": "doc 0"}
    assert len(prompts_at("hf://datasets/us/facts", "{{ fact }}")) == 9


def test_a_public_dataset_lacks_the_rejected_rows(publish, hub):
    assert publish("output: {public: true}").status == 0
    facts = hub["us/facts"]
    assert (facts.private, [name for name in facts.files if "rejected" in name]) == (False, [])
    assert b"rejected/" not in facts.files["README.md"]


def test_nothing_is_made_for_a_place_that_is_public_foreign_or_forbidden(publish, hub, harness, monkeypatch):
    hub["us/open"] = Repository(private=False)
    outcomes = [publish(to="hf://datasets/us/open"), publish(to="hf://datasets/us/texts")]
    monkeypatch.setenv("HF_TOKEN", "wrong")
    outcomes.append(publish())
    for outcome, said in zip(outcomes, ["that dataset is public", "no record of writing", "HF_TOKEN"], strict=True):
        assert (outcome.status, said in outcome.err) == (2, True), outcome.err
    assert (harness.prompts, [each.commits for each in hub.values()]) == ([], [0, 0])
