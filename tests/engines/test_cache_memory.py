"""What the KV cache holds, in which format, and how large it is made."""

import pytest
import torch
from transformers import DynamicCache

from support.models.decoders import save_model, tiny_model
from support.workers import choices, prompt_of, request, worker_for
from warmbatch_worker.errors import Refused
from warmbatch_worker.profile import DeviceMemory

pytestmark = pytest.mark.main_environment_only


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
    from warmbatch_worker.devices.cpu import Cpu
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
