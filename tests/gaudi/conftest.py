"""The Gaudi path with the real optimum-habana and Neural Compressor, on a CPU, over the stand-in in `standin/`."""

import os
import sys
from pathlib import Path

import pytest

from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.devices.gaudi.environment import set_environment

collect_ignore = ["standin"]

STANDIN = str(Path(__file__).with_name("standin"))
sys.path.insert(0, STANDIN)
sys.path.append(str(Path(__file__).parents[2] / "bench"))
os.environ["PYTHONPATH"] = STANDIN
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # It runs `pip list`.
CLEAN_ENVIRONMENT = dict(os.environ)
# The workers in this process would share one folder of recipes, and each would store those of all before it.
os.environ["PT_HPU_RECIPE_CACHE_CONFIG"] = ""
set_environment(WorkerSettings())  # The test modules import torch.

VARIANTS = [
    "llama",
    "mistral",
    "mixtral",
    "qwen3-moe",
    "gpt2",
    "qwen2",
    "qwen2-plain",
    "qwen3",
    "mpt",
    "bloom",
    "falcon",
    "t5",
    "persimmon",
    "phi3",
    "starcoder2",
]
# These models' logits check the fused kernels. The rotary one needs an even size.
FUSED = {"gemma": {}, "gpt_neox": {"rotary_pct": 0.5}, "mistral": {}, "mixtral": {}, "qwen3-moe": {}}
EVEN = {"intermediate_size": 96}  # As optimum-habana's own tensor parallel needs it.


@pytest.fixture(scope="session", autouse=True)
def stock(tmp_path_factory):
    """Return saved models by name, with their answers from before optimum-habana patches transformers."""
    import torch

    from support.models.adapters import save_adapter, save_four_bit
    from support.models.decoders import save_model, tiny_model
    from support.workers import ROWS, SEARCH_ROWS, stock_tokens

    assert "optimum.habana" not in sys.modules
    found = {
        name: (save_model(tmp_path_factory.mktemp(name), variant=name), stock_tokens(tiny_model(name), ROWS))
        for name in VARIANTS
    }
    found["fused"] = {
        name: (
            save_model(tmp_path_factory.mktemp(name), variant=name, **changes),
            tiny_model(name, **changes)(torch.arange(9)[None]).logits.detach(),
        )
        for name, changes in FUSED.items()
    }
    searches = {
        "beams": {"num_beams": 3, "num_return_sequences": 2, "eos_token_id": None},
        "contrastive": {"penalty_alpha": 0.6, "top_k": 4},
    }
    found |= {name: stock_tokens(tiny_model(), SEARCH_ROWS, **options) for name, options in searches.items()}
    for kind in ("lora", "prompt", "prefix", "adaption"):
        found[kind] = (folder := tmp_path_factory.mktemp(kind)), save_adapter(folder, kind)
    found["four-bit"] = (folder := tmp_path_factory.mktemp("four-bit")), stock_tokens(save_four_bit(folder), ROWS)
    found["even"] = save_model(tmp_path_factory.mktemp("even"), **EVEN), stock_tokens(tiny_model(**EVEN), ROWS)
    return found | {"other": save_model(tmp_path_factory.mktemp("other"), seed=5)}


@pytest.fixture(autouse=True)
def without_the_self_check(request, monkeypatch):
    """On the stand-in it takes most of a start. These tests compare the tokens themselves."""
    if not request.node.get_closest_marker("self_checked"):
        monkeypatch.setattr("warmbatch_worker.startup.self_check.SelfChecker.run", lambda _: None)


@pytest.fixture(autouse=True)
def with_tensor_cache():
    """A worker may turn it off for its whole process, which would hide a later test's aliasing."""
    yield
    os.environ.pop("PT_HPUGRAPH_DISABLE_TENSOR_CACHE", None)


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    """Forget the recipes and calls of earlier tests, and the operations that they left without a `mark_step`."""
    from habana_frameworks.card import calls, recipes, stream

    stream.mark_step()
    recipes.loaded.clear()
    calls.forget()


@pytest.fixture
def clean_environment():
    return CLEAN_ENVIRONMENT


@pytest.fixture
def calls():
    from habana_frameworks import calls

    calls.clear()
    return calls
