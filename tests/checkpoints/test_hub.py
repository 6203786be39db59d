"""Only a 404 means that a model's file is absent: not an outage, and not damage."""

import json
import re
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import transformers

from support.models.decoders import save_model
from support.models.hub import serve_hub
from warmbatch_worker.checkpoints import model as loading
from warmbatch_worker.checkpoints.file_names import OTHER_FILES, matches
from warmbatch_worker.checkpoints.source import (
    ADAPTER,
    KINDS,
    MODEL,
    files_to_stage,
    find_model,
    in_a_folder,
    optional_file,
)
from warmbatch_worker.errors import Refused

TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
OPTIONAL = ["chat_template.jinja", TOOL_TEMPLATE, "generation_config.json", "tokenizer_config.json", "modules.json"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"))
    (folder / TOOL_TEMPLATE).parent.mkdir()
    (folder / TOOL_TEMPLATE).write_text("With tools.")
    (folder / "chat_template.jinja").write_text("Plain.")
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 77]}')
    (folder / "modules.json").write_text("[]")
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    faults = {}
    with serve_hub("team/tiny", {"main": folder}, "token", faults) as (address, requested):
        constants = huggingface_hub.constants
        monkeypatch.setattr(constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        for module in ("constants", "file_download"):  # Before version 1, the latter has a copy.
            monkeypatch.setattr(f"huggingface_hub.{module}.HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        without_waits = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
        for module in ("utils._http", "file_download"):
            monkeypatch.setattr(f"huggingface_hub.{module}.time", without_waits)
        yield SimpleNamespace(faults=faults, requested=requested, cache=tmp_path / "cache")


def found(name="team/tiny", kinds=(MODEL,)):
    return find_model(str(name), token="token", kinds=kinds)


def loaded(source):
    """Return what the optional files decide."""
    model = loading.load_weights(source, "float32")
    templates = loading.load_tokenizer(source).chat_template
    return templates, model.generation_config.eos_token_id, bool(optional_file(source, "modules.json"))


WHOLE = {"default": "Plain.", "tool_use": "With tools."}, [1, 77], True


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        *((name, 503) for name in [*OPTIONAL, "/tree/"]),
        *(("chat_template.jinja", fault) for fault in (429, 403, "hang up", "cut", "no repository")),
        ("model.safetensors", 404),
    ],
)
def test_a_start_fails_while_the_hub_withholds_a_file_and_the_next_is_whole(hub, name, fault):
    hub.faults[name] = fault
    with pytest.raises(Refused, match="list the files" if name == "/tree/" else name):
        loaded(found())
    hub.faults.clear()
    assert loaded(found()) == WHOLE


def test_a_404_means_absent(hub, folder):
    (folder / "generation_config.json").unlink()
    hub.faults |= {"modules.json": 404, TOOL_TEMPLATE: 404}
    templates, ends, has_modules = loaded(found())
    assert (templates, ends == [1, 77], has_modules) == ("Plain.", False, False)
    hub.faults.clear()
    assert loaded(found())[0] == WHOLE[0]


def test_a_cached_model_needs_no_hub(hub, monkeypatch):
    loaded(found())
    hub.faults["/"] = 503
    assert loaded(found()) == WHOLE
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert (in_a_folder(found()).folder / "model.safetensors").is_file()
    shutil.rmtree(next(hub.cache.glob("*/warmbatch")))  # As if another program had filled the cache.
    assert loaded(found()) == WHOLE


def test_what_an_outage_left_in_the_cache_is_not_taken_for_the_model_offline(hub, monkeypatch):
    hub.faults["chat_template.jinja"] = 503
    with pytest.raises(Refused):
        loaded(found())
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(Refused, match=r"chat_template\.jinja"):
        loading.load_tokenizer(found())


def test_an_outage_does_not_make_an_adapter_of_a_model(hub, folder):
    (folder / "adapter_config.json").write_text("{}")
    hub.faults["/config.json"] = 503
    with pytest.raises(Refused, match=r"Cannot get config\.json"):
        found(kinds=(MODEL, ADAPTER))


def test_the_tokenizer_is_chosen_knowing_the_hub_id_and_without_the_weights(hub):
    assert loading.read_hf_config(found()).name_or_path == "team/tiny"
    loading.load_tokenizer(found())
    assert not [path for path in hub.requested if "safetensors" in path]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((name, '{"eos_token_id": [1,') for name in ("generation_config.json", "tokenizer_config.json")),
        *((name, None) for name in OPTIONAL),
        ("chat_template.jinja", ""),
    ],
)
def test_a_damaged_file_is_not_absent(folder, name, content):
    if content is None:
        (folder / name).unlink()
        (folder / name).symlink_to("nowhere")
    else:
        (folder / name).write_text(content)
    with pytest.raises(Refused):
        loaded(found(folder))


def test_staging_takes_every_tokenizer_file_and_one_copy_of_the_weights_and_names_the_rest(hub, folder):
    usual = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    rare = {"source.spm", "tekken.json", "qwen.tiktoken", "bpe.codes", "vocab-src.json", "dict.txt"}
    for name in (*rare, "consolidated.safetensors", "own-words.dat"):
        (folder / name).write_text(name)
    files, left_out = files_to_stage(found(kinds=KINDS))
    assert (files.keys(), left_out) == ({*usual, *rare, "own-words.dat"}, ["consolidated.safetensors"])
    files, left_out = files_to_stage(found(folder, KINDS))
    assert (files.keys(), left_out) == ({*usual, *rare, "consolidated.safetensors"}, ["own-words.dat"])


def test_shards_are_those_that_the_index_names(hub, folder):
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    (folder / "consolidated.safetensors").write_text("Another copy.")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "part.safetensors"}}))
    assert [path.name for path in in_a_folder(found()).folder.glob("*.safetensors")] == ["part.safetensors"]


def test_a_named_template_is_part_of_a_folders_version(folder):
    before = found(folder).version
    (folder / TOOL_TEMPLATE).write_text("Changed.")
    assert found(folder).version != before


def test_every_file_that_transformers_tokenizers_read_is_known():
    sources = (path.read_text() for path in Path(transformers.__file__).parent.glob("models/*/tokenization_*.py"))
    tables = (table for source in sources for table in re.findall(r"^VOCAB_FILES_NAMES = \{.*?\}", source, re.S | re.M))
    names = {name for table in tables for name in re.findall(r': "([\w.-]+)"', table)}
    assert len(names) > 15
    assert [name for name in names if not matches(name, *OTHER_FILES)] == []


def test_a_configuration_cannot_have_a_kernel_downloaded_and_run(folder):
    config = json.loads((folder / "config.json").read_text())
    keys = "attn_implementation", "_attn_implementation_internal"  # Versions of transformers differ in which they read.
    (folder / "config.json").write_text(json.dumps(config | dict.fromkeys(keys, "someone/kernel")))
    with pytest.raises(Refused, match="--trust-remote-code"):
        loading.read_hf_config(found(folder))
