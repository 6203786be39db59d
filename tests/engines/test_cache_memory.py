"""What the KV cache holds, in which format, and how large it is made."""

import pytest
import torch
from transformers import AutoConfig, DynamicCache

from support.engines import generate, make_sequence, prompt_tree
from support.models.decoders import CONTEXT, save_model, tiny_model
from support.workers import choices, prompt_of, request, worker_for
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.config.settings import Fp8Settings, WorkerSettings
from warmbatch_worker.devices.cpu import Cpu
from warmbatch_worker.devices.gaudi.device import Hpu
from warmbatch_worker.devices.gaudi.kernels import GaudiFp8Kernels
from warmbatch_worker.engines.planned.backend import CacheShape
from warmbatch_worker.engines.planned.range_meter import RangeMeter
from warmbatch_worker.engines.planned.static.backend import GraphSupport, StaticBackend
from warmbatch_worker.engines.planned.static.cache import StaticCache
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading.quantization.attention_ranges import read_ranges, write_ranges
from warmbatch_worker.profile import DeviceMemory
from warmbatch_worker.runners.cache_size import planned_cache_size

pytestmark = pytest.mark.main_environment_only

LLAMA_8B = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
WEIGHTS = 16_060_522_496
GAUDI_2 = int(94.62 * 2**30)


class RoundingCache(DynamicCache):
    def update(self, keys, values, *others, **named):
        rounded = (each.clamp(-448, 448).to(torch.float8_e4m3fn).float() for each in (keys, values))
        return super().update(*rounded, *others, **named)


def blocks_of(worker):
    return worker.engine.backend.block_count


@pytest.mark.parametrize(("variant", "static"), [("llama", False), ("gemma2", False), ("llama", True)])
def test_an_fp8_cache_is_transformers_with_keys_and_values_rounded_by_torch(variant, static, tmp_path):
    worker = worker_for(save_model(tmp_path, variant=variant), kv_cache_dtype="fp8", static_shapes=static)
    assert worker.profile.variant == "cache fp8"
    for length in (7, 65, 140):
        ((choice,),) = choices(worker, [request(length, 6, logprobs=0, stopping={"ignore_eos": True})])
        text, model = torch.tensor([prompt_of(length) + choice.token_ids]), tiny_model(variant)
        rounded, exact = (
            model(text, past_key_values=cache).logits[0, length - 1 : -1].log_softmax(-1)[range(6), choice.token_ids]
            for cache in (RoundingCache(), DynamicCache())
        )
        ours = torch.tensor([position.token.logprob for position in choice.logprobs])
        # A last bit can tip a value into its neighbour, so they are near and not equal.
        assert (ours - rounded).abs().sum() < (exact - rounded).abs().sum() / 5


def test_fp8_holds_twice_the_tokens_of_bfloat16(model_folder):
    same = {"dtype": "bfloat16", "kv_cache_memory_bytes": 2**19, "max_num_seqs": 256}
    plain, small = (blocks_of(worker_for(model_folder, kv_cache_dtype=kind, **same)) for kind in ("auto", "fp8"))
    assert small // 2 == plain > 1


def test_the_cache_gets_the_share_of_memory_that_the_model_and_a_step_leave(model_folder, monkeypatch):
    from warmbatch_worker.engines.planned.cpu.backend import CpuBackend

    state = {"peak": 2**20}
    monkeypatch.setattr(Cpu, "memory", lambda _: DeviceMemory(2**20, state["peak"], 7 * 2**20, 8 * 2**20))

    def sized(share, step_bytes):
        state["peak"] = 2**20
        monkeypatch.setattr(CpuBackend, "profile_run", lambda *_: state.update(peak=2**20 + step_bytes))
        return blocks_of(worker_for(model_folder, max_num_seqs=256, gpu_memory_utilization=share))

    one_mebibyte = blocks_of(worker_for(model_folder, max_num_seqs=256, kv_cache_memory_bytes=2**20))
    assert sized(0.5, 2 * 2**20) == sized(0.375, 2**20) == one_mebibyte < sized(0.5, 2**20)
    with pytest.raises(Refused, match="--gpu-memory-utilization"):
        sized(0.25, 2**20)


def resolved_for(settings, device="hpu", dtype="bfloat16", context=4096):
    return ResolvedConfig(
        models=None, settings=settings, device=device, engine="planned", dtype=dtype, context=context, loader="plain"
    )


def size_on_gaudi_2(**settings):
    memory = DeviceMemory(in_use=WEIGHTS, peak=WEIGHTS, free=GAUDI_2 - WEIGHTS, total=GAUDI_2)
    config = AutoConfig.for_model("llama", **LLAMA_8B)
    return planned_cache_size(config, resolved_for(WorkerSettings(**settings)), Hpu, memory)


def test_a_full_batch_of_llama_8b_fits_in_nine_tenths_of_a_gaudi_2():
    blocks, block_size, block_bytes = size_on_gaudi_2()
    assert blocks * block_size > 256 * 1280
    assert WEIGHTS + blocks * block_bytes < 0.9 * GAUDI_2


@pytest.mark.parametrize(
    ("config", "is_fp8"),
    [
        ({}, True),
        ({"blocklist": {"names": ["lm_head"]}}, True),
        ({"blocklist": {"types": ["KVCache"]}}, False),
        ({"blacklist": {"types": ["VLLMKVCache"]}}, False),
        ({"allowlist": {"types": ["Linear"]}}, False),
        ({"allowlist": {"types": ["Linear", "KVCache"]}}, True),
    ],
    ids=str,
)
def test_fp8_on_gaudi_halves_the_cache_unless_its_lists_leave_the_cache_out(config, is_fp8):
    quantized = size_on_gaudi_2(fp8=Fp8Settings(config=config))
    assert size_on_gaudi_2().block_bytes // quantized.block_bytes == (2 if is_fp8 else 1)


def test_a_worker_allocates_the_size_that_is_worked_out_without_it(model_folder):
    given = {"static_shapes": True, "kv_cache_memory_bytes": 2**19, "max_num_batched_tokens": 4, "max_num_seqs": 4}
    backend = worker_for(model_folder, **given).engine.backend
    resolved = resolved_for(WorkerSettings(**given), "cpu", "float32", CONTEXT)
    size = planned_cache_size(tiny_model().config, resolved, Cpu, DeviceMemory(0, 0, 2**30, 2**30))
    assert size == (backend.block_count, backend.block_size, backend.block_bytes) == (10, 128, 49152)


@pytest.mark.parametrize(("card", "scale"), [("GAUDI2", 2.0), ("GAUDI3", 1.0)])
def test_a_scale_leaves_twice_the_measured_range_within_the_cards_own(card, scale):
    ranges = torch.tensor([[0.0, 200.0, 200.0 * 64]])
    cache = StaticCache(CacheShape(1, 1, 1, 8), 1, torch.empty(0), GaudiFp8Kernels(card), ranges)
    assert [float(each) for each in cache.layers[0].scales[:3]] == [1.0, scale, 64 * scale]


def test_measured_ranges_keep_large_values_that_an_unscaled_fp8_cache_cuts_off(tmp_path):
    def scores(fp8_cache=False, **attributes):
        model = tiny_model()
        for layer in model.model.layers:
            layer.self_attn.v_proj.weight *= 1024
            layer.self_attn.o_proj.weight /= 1024
        vars(model).update(attributes)
        sequences = [make_sequence(prompt, 1, prompt_logprobs=0) for prompt in prompt_tree()[-3:]]
        generate(StaticBackend(model, CONTEXT, 4, 64, GraphSupport(), fp8_cache=fp8_cache), sequences, budget=64)
        return torch.tensor([score.logprob for each in sequences for score in each.prompt_scores])

    exact = scores(attention_observer=(meter := RangeMeter()))
    write_ranges(path := tmp_path / "ranges.json", meter.ranges())
    calibrated = scores(attention_ranges=read_ranges(path, layers=2))
    assert 0 < (calibrated - exact).abs().mean() < (scores(fp8_cache=True) - exact).abs().mean() / 4


@pytest.mark.parametrize(
    "text", ["", "[[1, 2, 3]]", "[[1, 2], [1, 2]]", "[[1, 2, 3], [1, -2, 3]]", "[[1,2,3],[1,2,1e300]]"]
)
def test_damaged_ranges_are_refused(tmp_path, text):
    (path := tmp_path / "ranges.json").write_text(text)
    with pytest.raises(Refused, match="delete cache/fp8/"):
        read_ranges(path, layers=2)
