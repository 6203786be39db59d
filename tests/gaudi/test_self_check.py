"""The self-check on Gaudi: the faults of graphs and caches that it catches, its advice, and the bridge's counts."""

import os
import re
from pathlib import Path

import habana_frameworks
import pytest
import torch

from support.workers import worker_for
from warmbatch.models.worker_options import WorkerOptions
from warmbatch.storage.store.directory import DirectoryStore
from warmbatch_worker.config.settings import Fp8Settings, GaudiOptions
from warmbatch_worker.engines.padded.slots.engine import SlotEngine
from warmbatch_worker.engines.padded.slots.model import SlotModel
from warmbatch_worker.errors import Refused, WrongAnswers
from warmbatch_worker.request import Request
from warmbatch_worker.startup import sequence

pytestmark = pytest.mark.self_checked

ROOT = Path(__file__).parents[2]
STALE_CACHE = {"reuse_cache": False, "bucket_size": 16, "bucket_internal": True, "limit_hpu_graphs": False}


def on_gaudi(folder, gaudi=None, **settings):
    return worker_for(folder, device="hpu", max_model_len=48, gaudi=GaudiOptions(**gaudi or {}), **settings)


@pytest.fixture
def stale_graph_input(monkeypatch):
    """Return a function after which decode steps read the tokens that their graph was recorded with."""
    decode = SlotModel.decode

    def stale(self, step):
        return decode(self, step._replace(tokens=[0] * len(step.tokens)))

    return lambda: monkeypatch.setattr(SlotModel, "decode", stale)


def test_decoding_over_an_earlier_batchs_cache_is_caught_and_the_advice_works(stock, monkeypatch):
    monkeypatch.setattr(sequence, "check_settings", lambda _: None)  # It knows of this fault.
    advice = r"first token of an answer is right.*cause is the KV cache's internal buckets; use --no-bucket-internal\."
    with pytest.raises(WrongAnswers, match=advice):
        on_gaudi(stock["llama"][0], STALE_CACHE)
    assert on_gaudi(stock["llama"][0], STALE_CACHE | {"bucket_internal": False}).profile.self_check


def test_a_graphs_stale_input_is_caught_and_every_flag_that_is_named_exists(stock, stale_graph_input):
    stale_graph_input()
    with pytest.raises(WrongAnswers, match="HPU graphs; use --hpu-mode lazy") as refusal:
        on_gaudi(stock["llama"][0])
    named = set(re.findall(r"--[\w-]+", str(refusal.value)))
    assert len(named) > 2
    assert named <= set(re.findall(r"--[\w-]+", (ROOT / "docs/reference/flags.md").read_text()))


def test_a_failed_check_leaves_no_recipe_in_the_store(stock, stale_graph_input, tmp_path, monkeypatch):
    for variables in (os.environ, habana_frameworks.environment):
        monkeypatch.setitem(variables, "PT_HPU_RECIPE_CACHE_CONFIG", f"{tmp_path / 'bridge'},false,1")
    store = DirectoryStore(tmp_path / "store")
    on_gaudi(stock["llama"][0], store=store.root)
    assert list(store.list("cache/recipes/"))
    stale_graph_input()
    with pytest.raises(WrongAnswers):
        on_gaudi(stock["llama"][0], store=store.root)
    assert list(store.list("cache/recipes/")) == []


def test_new_weights_are_checked_too(stock, stale_graph_input):
    worker = on_gaudi(stock["llama"][0])
    worker.swap_weights(WorkerOptions().find_models(str(stock["other"])))
    version = worker.profile.version
    stale_graph_input()
    with pytest.raises(Refused, match=r"Cannot use the weights of .*: The self-check failed"):
        worker.swap_weights(WorkerOptions().find_models(str(stock["llama"][0])))
    assert worker.profile.version == version


def test_fp8_passes_with_attention_that_calibration_never_ran(stock):
    fp8 = Fp8Settings(prompts=tuple(Request([list(range(at, at + 30))], seed=0) for at in (3, 50, 90)), min_agreement=0)
    check = on_gaudi(stock["llama"][0], {"use_flash_attention": True}, fp8=fp8).profile.self_check
    assert check.difference < 0.75 * check.tolerance


def test_a_gap_in_the_warm_up_and_a_cpu_fallback_show_at_the_start(stock, monkeypatch, caplog):
    monkeypatch.setattr(SlotEngine, "warm_up", lambda _: torch.ones(3).to("hpu").histc(2, 0, 1).cpu())
    counts = on_gaudi(stock["llama"][0], max_num_seqs=13).profile.device_counts
    assert counts.late_compilations > 0
    assert counts.cpu_fallbacks["histc"] > 0
    assert re.search("on the CPU, which is slow: .*histc", caplog.text)
