"""Each format of quantized checkpoint gives the answers that its own library gives."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import images, servers
from support.models.decoders import tiny_model
from support.models.quantized import (
    GROUP,
    MIXTURE_SIZES,
    SIZES,
    describe,
    difference,
    library_model,
    quantized,
    save_compressed,
    save_fp8,
    save_mxfp4,
    scheme_named,
    stored_weights,
)
from support.models.vision import save_vision_model
from support.workers import prompt_of, request, stock_tokens, tokens, worker_for
from warmbatch_worker.checkpoints.model import load_weights
from warmbatch_worker.checkpoints.source import find_model
from warmbatch_worker.config.settings import LoadingOptions
from warmbatch_worker.errors import Refused

ROWS = [(7, 10), (30, 6), (65, 10)]
EXPANDED = LoadingOptions(load_format="expanded")
CLOSE = 1e-3  # Leaving out the rounding of inputs, or of weights, makes a difference of ten times that or more.
LAYER = "model.layers.1.mlp.up_proj"
# Transformers 4.55 cannot itself load what the current compressed-tensors writes, or FP8 without a GPU.
with_transformers_5 = pytest.mark.main_environment_only


def answers(folder, engine="planned", **settings):
    worker = worker_for(folder, **settings)
    assert worker.profile.engine == engine
    return tokens(worker, [request(*row) for row in ROWS])


def expanded(folder):
    return load_weights(find_model(str(folder)), torch.float32)


@pytest.fixture(scope="module")
def original():
    return stock_tokens(tiny_model(**SIZES), ROWS)


@with_transformers_5
@pytest.mark.parametrize("scheme", ["fp8-tensor", "fp8-channel", "fp8-block", "w8a8", "w8a8-asymmetric", "w8a8-static"])
def test_compressed_tensors_rounds_the_inputs_as_in_transformers(tmp_path, scheme):
    worker = worker_for(save_compressed(tmp_path, scheme))
    assert (worker.profile.engine, worker.profile.variant == "checkpoint in int8") == ("planned", scheme == "w8a8")
    assert difference(worker, library_model(tmp_path)) < CLOSE < difference(worker, expanded(tmp_path)) / 10


@with_transformers_5
@pytest.mark.parametrize("scheme", ["w4a16", "w4a16-asymmetric"])
def test_compressed_tensors_gives_transformers_tokens(tmp_path, scheme, original):
    save_compressed(tmp_path, scheme)
    assert answers(tmp_path) == stock_tokens(library_model(tmp_path), ROWS) != original


@pytest.mark.parametrize(
    ("scheme", "settings"),
    [("w4a16-asymmetric", {}), ("fp8-block", {}), ("w8a8", {"engine": "padded"}), ("w8a8", {"static_shapes": True})],
    ids=str,
)
def test_every_path_gives_the_answers_of_the_model_that_was_saved(tmp_path, scheme, settings):
    assert difference(worker_for(save_compressed(tmp_path, scheme), **settings), quantized(scheme)) < CLOSE


@with_transformers_5
def test_the_load_format_expanded_rounds_no_inputs_as_transformers_dequantize(tmp_path):
    save_compressed(tmp_path, "fp8-channel")
    dense = library_model(tmp_path, quantization_config=transformers.CompressedTensorsConfig(dequantize=True))
    assert difference(worker_for(tmp_path, loading=EXPANDED), dense) < CLOSE


def test_each_layer_has_the_scheme_of_its_most_exact_target(tmp_path):
    def schemes():
        named = scheme_named("fp8-tensor", [LAYER])
        return scheme_named("w8a8"), scheme_named("w4a16", [r"re:model\.layers\.\d\.mlp\..*proj"]), named

    assert difference(worker_for(save_compressed(tmp_path, *schemes())), quantized(*schemes())) < CLOSE


def test_weights_that_were_saved_before_they_were_rounded(tmp_path):
    assert answers(save_compressed(tmp_path, "w4a16", is_rounded=False)) == stock_tokens(quantized("w4a16"), ROWS)


@with_transformers_5
@pytest.mark.parametrize("options", [{"block": (GROUP, GROUP)}, {"is_static": True}], ids=str)
def test_fp8_gives_transformers_tokens(tmp_path, options, original):
    save_fp8(tmp_path, **options)
    assert answers(tmp_path) == stock_tokens(library_model(tmp_path), ROWS) != original


@pytest.mark.parametrize(("scheme", "block"), [("fp8-tensor", None), ("fp8-channel", None), ("fp8-block", [48, GROUP])])
def test_fp8_with_autofp8s_names_and_with_blocks_that_are_not_whole(tmp_path, scheme, block):
    ours = expanded(save_compressed(tmp_path, scheme)).state_dict()
    describe(tmp_path, {"quant_method": "fp8", "weight_block_size": block})
    with stored_weights(tmp_path) as weights:
        weights["model.layers.0.self_attn.k_scale"] = torch.ones(())
    torch.testing.assert_close(expanded(tmp_path).state_dict(), ours, rtol=0, atol=0)


@with_transformers_5
@pytest.mark.parametrize(
    ("variant", "scheme"),
    [("mixtral", "w4a16"), ("qwen2-moe", "fp8-channel"), ("qwen3-moe", "fp8"), ("llama4", "w4a16")],
)
def test_a_mixture_of_experts(tmp_path, variant, scheme):
    model = tiny_model(variant, **MIXTURE_SIZES)
    if scheme == "fp8":
        save_fp8(tmp_path, (GROUP, GROUP), model=model)
    else:
        save_compressed(tmp_path, scheme, model=model)
    worker = worker_for(tmp_path)
    assert (worker.profile.engine, difference(worker, library_model(tmp_path)) < CLOSE) == ("planned", True)


def test_a_quantized_gemma_3_answers_about_text_and_images(tmp_path):
    rows = [[images.picture(1, size=(16, 24)), "a"], ["b"]]
    theirs = quantized("w8a16", model=save_vision_model(tmp_path, "gemma3"))
    worker = worker_for(save_compressed(tmp_path, "w8a16", model=save_vision_model(tmp_path, "gemma3")))
    assert images.scored_answers(worker, rows) == images.stock_answers(theirs, tmp_path, rows)


def test_the_text_model_of_a_composite_checkpoint_rounds_its_inputs(tmp_path):
    theirs = quantized("fp8-channel", model=save_vision_model(tmp_path, "qwen2_5_vl"))
    worker = worker_for(save_compressed(tmp_path, "fp8-channel", model=save_vision_model(tmp_path, "qwen2_5_vl")))
    assert difference(worker, theirs) < CLOSE


def test_mxfp4_gives_transformers_tokens(tmp_path):
    theirs = library_model(save_mxfp4(tmp_path), quantization_config=transformers.Mxfp4Config(dequantize=True))
    theirs.float()  # Transformers 4.55 leaves the experts in bfloat16.
    torch.testing.assert_close(expanded(tmp_path).state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert tokens(worker_for(tmp_path), [request(*row) for row in ROWS]) == stock_tokens(theirs, ROWS)


@pytest.mark.slow
def test_awq_gives_the_logits_of_gptqmodel_which_made_it(tmp_path):
    python = Path(sys.prefix, "gptq/bin/python")  # It pins another NumPy.
    servers.require(str(python))
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "GPTQMODEL_CPU_WORKERS": "2"}
    command = [python, "-m", "support.models.awq", tmp_path]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    theirs = torch.tensor(json.loads((tmp_path / "logits.json").read_text()))
    ours = expanded(tmp_path / "awq")
    prompt = torch.tensor([prompt_of(30)])
    # That library computes in float16.
    assert (ours(prompt).logits - theirs).abs().max() < 0.1
    assert (expanded(tmp_path / "original")(prompt).logits - theirs).abs().max() > 1
    assert answers(tmp_path / "awq") == stock_tokens(ours, ROWS)


def test_a_weight_and_its_scales_may_be_in_different_files(tmp_path):
    whole = expanded(save_compressed(tmp_path, "w4a16")).state_dict()
    weights = {key: each.clone() for key, each in load_file(tmp_path / "model.safetensors").items()}
    files = {key: "scales.safetensors" if key.endswith("scale") else "rest.safetensors" for key in weights}
    for name in set(files.values()):
        save_file({key: weights[key] for key in files if files[key] == name}, tmp_path / name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (tmp_path / "model.safetensors").rename(tmp_path / "consolidated.safetensors")
    torch.testing.assert_close(expanded(tmp_path).state_dict(), whole, rtol=0, atol=0)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    names = ("fp8-tensor", "w4a16-asymmetric", "mxfp4")
    return {name: save_compressed(tmp_path_factory.mktemp(name), name) for name in names}


@with_transformers_5
class TestRefusals:
    @pytest.fixture
    def copy_of(self, saved, tmp_path):
        return lambda name: shutil.copytree(saved[name], tmp_path / "model")

    @pytest.mark.parametrize(
        ("scheme", "lost"),
        [
            *(("fp8-tensor", [part]) for part in ("weight", "weight_scale", "input_scale")),
            ("fp8-tensor", ["weight_scale", "input_scale"]),
            *(("w4a16-asymmetric", [f"weight_{part}"]) for part in ("packed", "scale", "zero_point", "shape")),
        ],
    )
    def test_a_missing_part(self, copy_of, scheme, lost):
        with stored_weights(folder := copy_of(scheme)) as weights:
            for part in lost:
                del weights[f"{LAYER}.{part}"]
        with pytest.raises(Refused, match=f"has no (weights|scales) for {LAYER}.*; use a whole checkpoint"):
            worker_for(folder)

    def test_a_missing_part_of_an_expert(self, tmp_path):
        save_compressed(tmp_path, "w4a16", model=tiny_model("mixtral", **MIXTURE_SIZES))
        with stored_weights(tmp_path) as weights:
            del weights[lost := "model.layers.1.block_sparse_moe.experts.2.w3.weight_scale"]
        with pytest.raises(Refused, match=f"has no weights for {lost}"):
            worker_for(tmp_path)

    def test_a_tensor_that_the_format_has_no_place_for(self, copy_of):
        with stored_weights(folder := copy_of("w4a16-asymmetric")) as weights:
            weights[f"{LAYER}.weight_g_idx"] = torch.arange(64) // GROUP
        with pytest.raises(Refused, match=r"weight_g_idx, which .* would drop"):
            worker_for(folder)

    def test_scales_of_another_shape(self, copy_of):
        folder = describe(copy_of("fp8-tensor"), {"quant_method": "fp8", "weight_block_size": [32, 32]})
        with stored_weights(folder) as weights:
            weights[f"{LAYER}.weight_scale"] = torch.ones(2, 4)
        with pytest.raises(Refused, match=rf"Cannot read {LAYER}.weight .* \[2, 4\], and not \[4, 2\]"):
            worker_for(folder)

    @pytest.mark.parametrize(
        ("fields", "said"),
        [
            ({"quant_method": "hqq"}, r"quantized checkpoint \(hqq\)"),
            ({"quant_method": "gptq", "bits": 8}, r"\(gptq, 8 bits\)"),
            ({"quant_method": "awq", "version": "GEMV"}, "in the layout gemv"),
            ({"quant_method": "fp8", "weight_block_size": [128]}, "not two sizes"),
            ({"config_groups": {"group": {"targets": ["Linear"], "weights": {"actorder": "group"}}}}, "actorder"),
            ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "its weights are sparse"),
            (
                {"transform_config": {"config_groups": {"u": {"type": "hadamard", "apply": [{"location": "input"}]}}}},
                "transforms its activations",
            ),
            ({"kv_cache_scheme": {"num_bits": 8, "type": "float"}}, "rounds its KV cache.*--load-format expanded"),
        ],
    )
    def test_a_description_that_cannot_be_honoured_names_vllm(self, copy_of, fields, said):
        with pytest.raises(Refused, match=f"{said}.*--engine vllm"):
            worker_for(describe(copy_of("fp8-tensor"), fields))

    def test_a_rounding_that_we_lack_is_left_out_only_on_request(self, saved):
        with pytest.raises(Refused, match=r"inputs to 4 bits.*--load-format expanded"):
            worker_for(saved["mxfp4"])
        assert answers(saved["mxfp4"], loading=EXPANDED) == stock_tokens(quantized("mxfp4-weights"), ROWS)

    def test_a_missing_library_names_the_extra(self, saved, monkeypatch):
        monkeypatch.setitem(sys.modules, "compressed_tensors", None)
        with pytest.raises(Refused, match=r'needs compressed_tensors.*pip install "warmbatch\[quantized\]"'):
            worker_for(saved["fp8-tensor"])
