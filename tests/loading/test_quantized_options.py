"""A quantized checkpoint beside the other options, and in the check of memory."""

import json
from dataclasses import replace
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers

from support.batches import bodies, chat, completion, write_batch
from support.fork_server import run_forked
from support.models.adapters import save_adapter
from support.models.decoders import save_model, tiny_model
from support.models.quantized import MIXTURE_SIZES, SIZES, library_model, quantized, save_compressed, scheme_named
from support.workers import prompt_of, request, stock_tokens, tokens, worker_for
from warmbatch.models.worker_options import WorkerOptions
from warmbatch_worker.checkpoints.model import load_config
from warmbatch_worker.config.engine_choice import with_gaudi_default
from warmbatch_worker.config.fingerprint import run_digest, variant_of
from warmbatch_worker.config.settings import Fp8Settings, LoadingOptions, WorkerSettings
from warmbatch_worker.engines.fp8_linear import Fp8Linear, Fp8Support, scaled_product
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading import fit
from warmbatch_worker.loading.loaders import load_model
from warmbatch_worker.startup import resolve
from warmbatch_worker.startup.resolve import resolve_without_device, with_weight_bytes

ROWS = [(3, 5), (7, 4)]  # In a long row, a last bit would tip the rounding of some activation.
BATCH = [completion(prompt_of(length), max_tokens=limit, return_token_ids=True) for length, limit in ROWS]
EXPANDED = LoadingOptions(load_format="expanded")
GIB = 2**30


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {name: save_compressed(tmp_path_factory.mktemp(name), name) for name in ("w4a16", "fp8-tensor")}


def answers(worker, **options):
    return tokens(worker, [request(*row, **options) for row in ROWS])


def test_an_adapter_for_all_rows_or_for_some_is_applied_to_the_expanded_weights(saved, tmp_path):
    save_adapter(tmp_path, "lora", **SIZES)
    dense = library_model(saved["w4a16"], quantization_config=transformers.CompressedTensorsConfig(dequantize=True))
    without = stock_tokens(dense, ROWS)
    adapted = stock_tokens(peft.PeftModel.from_pretrained(dense, tmp_path).get_base_model(), ROWS)
    assert answers(worker_for(saved["w4a16"], adapter=tmp_path)) == adapted != without
    worker = worker_for(saved["w4a16"], adapter={"own": tmp_path})
    assert (answers(worker, adapter="own"), answers(worker)) == (adapted, without)


def test_an_adapter_takes_the_rounded_inputs_whether_it_is_merged_or_not(saved, tmp_path):
    save_adapter(tmp_path, "lora", **SIZES)
    worker = worker_for(saved["fp8-tensor"], adapter={"own": tmp_path})
    assert answers(worker, adapter="own") == answers(worker_for(saved["fp8-tensor"], adapter=tmp_path))
    assert answers(worker, adapter="own") != answers(worker) == stock_tokens(quantized("fp8-tensor"), ROWS)


def test_disk_offload_reads_the_expanded_weights_from_the_scratch_folder(saved, tmp_path):
    loading = LoadingOptions(disk_offload=True, offload_memory_bytes=260_000)
    worker = worker_for(saved["fp8-tensor"], loading=loading, scratch_dir=str(tmp_path))
    assert any(each.is_meta for each in worker.engine.backend._model._model.parameters())
    assert answers(worker) == stock_tokens(quantized("fp8-tensor"), ROWS)


@pytest.mark.slow
def test_two_ranks_read_the_weights_that_one_has_expanded(saved, tmp_path, output):
    folder = saved["fp8-tensor"]  # Its scales are static, so they do not depend on a rank's share.
    (scratch := tmp_path / "scratch").mkdir()
    files = write_batch(tmp_path / "batch.jsonl", BATCH), "-o", output, "--scratch-dir", scratch
    done = run_forked("run", *files, "--model", folder, "--dtype", "float32", "--tensor-parallel", 2)
    assert (done.returncode, done.stdout, list(scratch.iterdir())) == (0, "", []), done.stderr
    assert [body["choices"][0]["token_ids"] for body in bodies(output)] == stock_tokens(library_model(folder), ROWS)


@pytest.mark.parametrize(
    ("variant", "scheme", "settings"),
    [
        ("llama", "fp8-block", {}),
        ("llama", "fp8-channel", {}),
        ("mixtral", "fp8-tensor", {"enable_expert_parallel": True, "static_shapes": True}),
    ],
)
def test_the_ranks_shares_of_fp8_make_up_the_weights(tmp_path, variant, scheme, settings):
    save_compressed(tmp_path, scheme, model=tiny_model(variant, **MIXTURE_SIZES))
    models = WorkerOptions().find_models(str(tmp_path))

    def weights_of(rank, **settings):
        resolved = resolve_without_device(models, WorkerSettings(dtype="float32", **settings), "cuda")
        model = load_model(
            resolved, models.main, SimpleNamespace(rank=rank, fp8_support=lambda: Fp8Support(scaled_product))
        )
        kept = (each for each in model.named_modules() if isinstance(each[1], Fp8Linear))
        return {name.removesuffix(".part"): layer.expanded_weight() for name, layer in kept}

    whole = weights_of(0, static_shapes=True)
    first, second = (weights_of(rank, tensor_parallel=2, **settings) for rank in (0, 1))
    assert len(first) == len(second) == (20 if settings else 14)
    for name, weight in second.items():
        if settings:  # The second rank has the last two of the four experts.
            assert weight.equal(whole[name.replace("members.0", "members.2").replace("members.1", "members.3")])
        else:
            assert torch.cat([first[name], weight], int(name.endswith(("o_proj", "down_proj")))).equal(whole[name])


def test_an_adaption_prompt_is_refused_beside_rounded_inputs(saved, tmp_path):
    peft.AdaptionPromptConfig(adapter_len=4, adapter_layers=2).save_pretrained(tmp_path)
    (tmp_path / "adapter_model.safetensors").touch()
    with pytest.raises(Refused, match="an adaption prompt; use --load-format expanded"):
        worker_for(saved["fp8-tensor"], adapter=tmp_path)


def test_a_quantized_model_drafts_for_its_original(saved, tmp_path):
    worker = worker_for(save_model(tmp_path, **SIZES), speculate=str(saved["w4a16"]))
    assert answers(worker) == stock_tokens(tiny_model(**SIZES), ROWS)


def test_it_passes_the_self_check(saved):
    assert worker_for(saved["fp8-tensor"], always_check=True).profile.self_check.difference < 0.1


@pytest.mark.slow
def test_it_is_quantized_a_second_time_only_on_request(saved):
    fp8 = Fp8Settings(prompts=tuple(request(length, 1) for length in (6, 7)), min_agreement=0.3)
    with pytest.raises(Refused, match="quantized already; leave out --quantize, or add --load-format expanded"):
        worker_for(saved["w4a16"], fp8=fp8)
    assert worker_for(saved["w4a16"], fp8=fp8, loading=EXPANDED).profile.agreement < 1


def test_run_says_that_it_expands_and_another_load_format_is_another_job(run, saved):
    first = run([chat("Hi")], model=saved["fp8-tensor"])
    assert (first.status, "weights are expanded to float32, because this device" in first.err) == (0, True), first.err
    models = WorkerOptions().find_models(str(saved["fp8-tensor"]))
    assert run_digest(WorkerSettings(loading=EXPANDED), models) != run_digest(WorkerSettings(), models)


def test_a_load_format_for_another_kind_of_checkpoint_is_refused(run, saved):
    assert "is for GPTQ checkpoints" in run([chat("Hi")], "--load-format", "inc", model=saved["w4a16"]).err
    assert "is for checkpoints in fp8, " in run([chat("Hi")], "--load-format", "expanded").err


def test_new_weights_are_refused(saved):
    with pytest.raises(Refused, match="cannot take new weights with a quantized checkpoint"):
        worker_for(saved["w4a16"], takes_new_weights=True)


class TestLargeModels:
    """These have a configuration, and no weights."""

    LLAMA_70B = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
    )
    PARAMETERS = 70.55e9
    TABLES = 2 * 128256 * 8192

    @pytest.fixture
    def described(self, tmp_path):
        def save(scheme, ignore=(), config=self.LLAMA_70B):
            fields = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": list(ignore)}
            if scheme != "fp8":
                groups = {"group": scheme_named(scheme).model_dump(mode="json")}
                fields = {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": list(ignore)}
            save_model(tmp_path)
            (tmp_path / "config.json").write_text(json.dumps(config.to_dict() | {"quantization_config": fields}))
            return WorkerOptions().find_models(str(tmp_path))

        return save

    def resolved(self, models, device, free=2**50, **settings):
        resolved = resolve_without_device(models, WorkerSettings(**settings), device)
        return with_weight_bytes(replace(resolved, dtype="bfloat16"), load_config(models.main), free)

    @pytest.mark.parametrize(
        ("scheme", "device", "settings", "layer_bytes", "variant"),
        [
            ("fp8-channel", "cuda", {}, 1, "checkpoint in FP8"),
            ("fp8", "hpu", {}, 1 + 4 / 128, "checkpoint in FP8"),
            ("fp8", "hpu", {"engine": "padded"}, 2, "checkpoint expanded"),
            ("fp8", "cuda", {"loading": EXPANDED}, 2, "checkpoint expanded"),
            ("fp8-channel", "cpu", {}, 2, "checkpoint expanded with rounded inputs"),
            ("w4a16", "cuda", {}, 2, "checkpoint expanded"),
        ],
    )
    def test_memory_and_variant_follow_the_form(self, described, scheme, device, settings, layer_bytes, variant):
        resolved = self.resolved(described(scheme), device, **settings)
        weights = layer_bytes * (self.PARAMETERS - self.TABLES) + 2 * self.TABLES
        assert (resolved.weight_bytes, variant_of(resolved)) == (pytest.approx(1.1 * weights, rel=0.002), variant)

    @pytest.mark.parametrize(("scheme", "ignore"), [("fp8", "mlp"), ("fp8-channel", r"re:model\.layers\.\d+\.mlp")])
    def test_layers_that_the_checkpoint_leaves_out_count_in_full(self, described, scheme, ignore):
        all_in_fp8 = self.resolved(described(scheme), "cuda").weight_bytes
        more = self.resolved(described(scheme, [ignore]), "cuda").weight_bytes - all_in_fp8
        assert more == pytest.approx(1.1 * 80 * 3 * 8192 * 28672, rel=0.04)

    def test_experts_stay_in_fp8_only_in_static_shapes(self, described):
        models = described("fp8", config=transformers.MixtralConfig(num_hidden_layers=2, vocab_size=330))
        on_cuda, on_gaudi = (self.resolved(models, device).weight_bytes for device in ("cuda", "hpu"))
        assert on_cuda - on_gaudi == pytest.approx(1.1 * 2 * 8 * 3 * 4096 * 14336 * (1 - 4 / 128))

    def test_ranks_keep_fp8_unless_deepspeed_is_named(self, described):
        models = described("fp8")
        assert variant_of(self.resolved(models, "cuda", tensor_parallel=2)) == "checkpoint in FP8 over 2 ranks"
        named = self.resolved(models, "cuda", tensor_parallel=2, parallel_strategy="deepspeed")
        assert variant_of(named) == "checkpoint expanded"

    def test_gaudi_takes_the_engine_that_keeps_fp8(self, described):
        engines = [with_gaudi_default(WorkerSettings(), described(each)).engine for each in ("fp8-channel", "w4a16")]
        assert engines == ["planned", "padded"]

    def test_plan_refuses_what_fits_only_while_it_is_packed(self, described, warmbatch, tmp_path_factory):
        batch = write_batch(tmp_path_factory.mktemp("batch") / "batch.jsonl", BATCH)
        packed = warmbatch("plan", batch, "--model", described("w4a16").main.name, "--device", "hpu")
        assert "144.6 GiB of memory once it is expanded to bfloat16" in packed.err + packed.out
        in_fp8 = warmbatch("plan", batch, "--model", described("fp8").main.name, "--device", "hpu")
        assert (in_fp8.status, "GiB of memory" in in_fp8.err + in_fp8.out) == (0, False), in_fp8.err

    def test_a_checkpoint_too_large_to_expand_on_a_cpu_is_sent_to_vllm(self, described):
        resolved = self.resolved(models := described("w4a16"), "cpu")
        with pytest.raises(Refused, match="--engine vllm"):
            resolve.with_weight_bytes(resolved, load_config(models.main), 40 * GIB)

    def test_the_host_must_hold_only_what_it_expands(self, described, monkeypatch):
        def check(scheme):
            resolved = self.resolved(models := described(scheme), "cuda")
            fit.check_host_can_expand(resolved, resolve._weight_sizes(resolved, load_config(models.main)))

        monkeypatch.setattr(fit.psutil, "virtual_memory", lambda: SimpleNamespace(available=8 * GIB))
        check("fp8")
        with pytest.raises(Refused, match=r"131\.4 GiB of memory once it is expanded to bfloat16, and the host has 8"):
            check("w4a16")
