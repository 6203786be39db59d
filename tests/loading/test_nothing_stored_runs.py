"""Whoever can write to the store cannot run code on a worker."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy
import pytest
import torch

from support.models.decoders import save_model
from support.workers import request, tokens, worker_for
from warmbatch.models.startup_cache import StoreCache
from warmbatch.storage.store.directory import DirectoryStore
from warmbatch_worker.checkpoints import model as loading
from warmbatch_worker.checkpoints.published import published_source
from warmbatch_worker.checkpoints.source import find_model
from warmbatch_worker.config.settings import Fp8Settings
from warmbatch_worker.errors import Refused


class Touching:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.slow
def test_fp8_measurements_are_not_unpickled(model_folder, tmp_path):
    def answer(store):
        worker = worker_for(model_folder, store=store, fp8=Fp8Settings(min_agreement=0), max_model_len=256)
        return tokens(worker, [request(9, 8)]), worker.profile.agreement

    def stored_in(name):
        StoreCache(DirectoryStore(tmp_path / name)).save(key, files)
        return tmp_path / name

    expected = answer(tmp_path / "store")
    key = "fp8/" + next((tmp_path / "store/cache/fp8").iterdir()).name
    (files := tmp_path / "files").mkdir()
    assert StoreCache(DirectoryStore(tmp_path / "store")).restore(key, files)
    (pickled,) = files.glob("*.npz")
    numpy.savez(pickled, numpy.array(Touching(tmp_path / "ran")))
    assert answer(stored_in("changed")) == expected
    pickled.with_suffix(".json").unlink()
    with pytest.raises(Refused, match="FP8 measurements are damaged"):
        answer(stored_in("without-json"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("file", "classes"),
    [("config.json", {"AutoConfig": "own.Own"}), ("tokenizer_config.json", {"AutoTokenizer": [None, "own.Own"]})],
)
def test_published_code_does_not_run_even_for_a_trusted_model(model_folder, tmp_path, monkeypatch, file, classes):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(model_folder, tmp_path / "published")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | {"auto_map": classes}))
    source = published_source(find_model(str(model_folder), trust_remote_code=True), "w-1", folder)
    with contextlib.suppress(Refused):
        loading.read_config(source)
        loading.load_tokenizer(source)
    assert not (tmp_path / "ran").exists()


def test_published_pickled_weights_do_not_run(model_folder, tmp_path):
    (folder := tmp_path / "published").mkdir()
    torch.save({"weight": Touching(tmp_path / "ran")}, folder / "pytorch_model.bin")
    with pytest.raises(Refused, match="Cannot load the weights"):
        loading.load_weights(published_source(find_model(str(model_folder)), "w-1", folder), torch.float32)
    assert not (tmp_path / "ran").exists()


def test_published_weights_keep_named_chat_templates(tmp_path):
    base = save_model(tmp_path / "base")
    (base / "additional_chat_templates").mkdir()
    for name in ("tool_use", "rag"):
        (base / f"additional_chat_templates/{name}.jinja").write_text("The base's.")
    (folder := tmp_path / "published").mkdir()
    (folder / "rag.jinja").write_text("Published.")
    templates = loading.load_tokenizer(published_source(find_model(str(base)), "w-1", folder)).chat_template
    assert (templates["tool_use"], templates["rag"]) == ("The base's.", "Published.")
