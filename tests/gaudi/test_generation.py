"""The padded engine on optimum-habana gives stock transformers' tokens, in slots and through `generate()`."""

import json
import shutil
import sys
from dataclasses import replace

import pytest

from support.models import adapters
from support.workers import ROWS, SEARCH_ROWS, choices, request, tokens, with_own_code, worker_for
from warmbatch_worker.config.settings import DecodingOptions, GaudiOptions
from warmbatch_worker.engines.padded.slots.engine import SlotEngine
from warmbatch_worker.errors import Refused

FLASH = {"use_flash_attention": True}
CAUSAL = FLASH | {"flash_attention_causal_mask": True, "reuse_cache": True}
GENERATE = {"reuse_cache": False}  # Llama then runs through `generate()`, like the models that have no slots.
REQUESTS = [request(*row) for row in ROWS]


def on_gaudi(folder, decoding=None, assistant=None, static_shapes=None, adapter=None, **options):
    return worker_for(
        folder,
        assistant,
        adapter,
        device="hpu",
        engine="padded",
        static_shapes=static_shapes,
        decoding=decoding or DecodingOptions(),
        gaudi=GaudiOptions(**options),
        max_num_seqs=12 if decoding else 4,
    )


def graphs(calls):
    return [call for call in calls if call["call"] == "graph"]


@pytest.mark.parametrize(
    "variant",
    [
        *(pytest.param(name, marks=pytest.mark.self_checked) for name in ("llama", "gpt2", "t5")),
        *("qwen2-plain", "qwen3", "mpt", "bloom", "falcon", "persimmon", "phi3"),
    ],
)
def test_each_family_gives_stock_tokens_and_meets_no_shape_after_the_warm_up(stock, calls, variant):
    folder, expected = stock[variant]
    worker = on_gaudi(folder, DecodingOptions(max_new_tokens=135) if variant == "t5" else None)
    calls.clear()
    assert tokens(worker, REQUESTS) == expected
    assert bool(worker.engine.shapes) == (variant != "phi3")  # optimum-habana has no static shapes for it.
    assert bool(graphs(calls)) == (variant == "phi3")


@pytest.mark.parametrize(
    ("in_slots", "options"),
    [
        (True, {"bucket_size": 48, "bucket_internal": True, "reuse_cache": True}),
        (True, {"limit_hpu_graphs": False}),
        (True, FLASH),
        (True, FLASH | {"flash_attention_recompute": False, "flash_attention_fast_softmax": False}),
        (True, CAUSAL),
        (True, {"hpu_mode": "lazy"}),
        (False, {"trim_logits": False, "reuse_cache": True}),
        (False, {"trim_logits": False, "reuse_cache": True, "bucket_size": 32, "bucket_internal": True}),
        (False, GENERATE | {"limit_hpu_graphs": False}),
        (False, {"bucket_size": 48, "bucket_internal": False}),
        (False, {"bucket_size": 32, "reduce_recompile": True}),
        (False, GENERATE | {"bucket_size": 48, "bucket_internal": True}),
        (False, GENERATE | FLASH | {"flash_attention_causal_mask": True, "bucket_size": 32, "bucket_internal": True}),
        (False, GENERATE | {"hpu_mode": "lazy"}),
    ],
    ids=str,
)
def test_an_option_changes_no_token_and_adds_no_shape(stock, calls, in_slots, options):
    folder, expected = stock["llama"]
    worker = on_gaudi(folder, **options)
    assert isinstance(worker.engine, SlotEngine) == in_slots
    calls.clear()
    assert tokens(worker, REQUESTS) == expected
    if "bucket_size" in options and not options.get("bucket_internal"):  # Padding to the next bucket is a graph too.
        calls[:] = [call for call in calls if "linear" in call.get("operators", "linear")]
    assert not graphs(calls)
    is_padded_later = options.get("bucket_internal", False) and not options["reuse_cache"]
    assert bool([call for call in calls if call["call"] == "clear_inputs"]) == is_padded_later
    kernels = {
        (c["is_causal"], c["softmax_mode"].lower(), c["recompute_mode"]) for c in calls if c["call"] == "FusedSDPA"
    }
    is_plain = "flash_attention_recompute" in options
    asked = "flash_attention_causal_mask" in options, "none" if is_plain else "fast", not is_plain
    assert kernels == ({asked} if "use_flash_attention" in options else set())


def test_internal_buckets_are_refused_if_graphs_would_decode_into_a_copy_of_the_cache(stock, monkeypatch):
    monkeypatch.setenv("PT_HPUGRAPH_DISABLE_TENSOR_CACHE", "0")
    with pytest.raises(Refused, match="PT_HPUGRAPH_DISABLE_TENSOR_CACHE"):
        on_gaudi(stock["llama"][0], bucket_size=32, bucket_internal=True)


@pytest.mark.parametrize(
    ("decoding", "options"), [(None, {"static_shapes": False}), (DecodingOptions(use_kv_cache=False), {})]
)
def test_without_static_shapes_or_a_cache(stock, decoding, options):
    folder, expected = stock["llama"]
    assert tokens(on_gaudi(folder, decoding, **options), REQUESTS[:-1]) == expected[:-1]


@pytest.mark.parametrize("options", [{}, GENERATE], ids=["slots", "generate"])
def test_rows_keep_their_seeds_stops_and_end_tokens_in_static_shapes(stock, options):
    worker = on_gaudi(stock["llama"][0], **options)
    rows = [
        request(9, 20, n=2, seed=1, temperature=1.0),
        request("The sky is", 60, seed=3, temperature=1.0, stopping={"stop": ["e"]}),
        request(5, 9, logit_bias={1: 100}, stopping={"min_tokens": 3}),
    ]
    drawn, (stopped,), (ended,) = together = choices(worker, rows)
    assert together == [choices(worker, [row])[0] for row in rows]
    assert drawn[0].token_ids != drawn[1].token_ids
    assert (stopped.stop_reason, ended.token_ids[3:], ended.finish_reason) == ("e", [1], "stop")


@pytest.mark.parametrize("variant", ["llama", "persimmon", "mpt", "gpt2"])
def test_a_list_of_end_tokens_and_no_pad_token_anywhere(stock, tmp_path, variant):
    folder = shutil.copytree(stock[variant][0], tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 1], "do_sample": true}')
    (folder / "special_tokens_map.json").unlink()
    for name, key in (("config.json", "pad_token_id"), ("tokenizer_config.json", "pad_token")):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | {key: None}))
    ending = [request(5, 9, logit_bias={end: 100}, stopping={"min_tokens": end}) for end in (1, 2)]
    *ended, plain = tokens(on_gaudi(folder), [*ending, REQUESTS[2]])
    assert ([(len(answer), answer[-1]) for answer in ended], plain) == ([(2, 1), (3, 2)], stock[variant][1][2])


def test_bfloat16_with_its_softmax(stock, calls):
    worker = worker_for(stock["llama"][0], device="hpu", dtype="auto", gaudi=GaudiOptions(attn_softmax_bf16=True))
    assert "FusedSDPA" not in {call["call"] for call in calls}  # It has a softmax of its own.
    first = [answer[0] for answer in tokens(worker, REQUESTS[:-1])]
    assert worker.profile.dtype == "bfloat16"
    assert sum(token == answer[0] for token, answer in zip(first, stock["llama"][1], strict=False)) >= 6


@pytest.mark.parametrize(
    ("search", "options"),
    [
        *(("beams", options) for options in ({}, {"static_shapes": False}, {"reuse_cache": True}, CAUSAL)),
        ("contrastive", {}),
    ],
    ids=str,
)
def test_searches(stock, calls, search, options):
    """Beams ignore end tokens here: in static shapes, optimum-habana prefers any beam that has ended."""
    decoding = (
        DecodingOptions(num_beams=3) if search == "beams" else DecodingOptions(penalty_alpha=0.6, contrastive_top_k=4)
    )
    worker = on_gaudi(stock["llama"][0], replace(decoding, max_input_tokens=128, max_new_tokens=40), **options)
    calls.clear()
    each = {"n": 2, "stopping": {"ignore_eos": True}} if search == "beams" else {}
    assert tokens(worker, [request(*row, **each) for row in SEARCH_ROWS]) == stock[search]
    assert bool(graphs(calls)) == (search == "contrastive" or "static_shapes" in options)


def test_a_reused_cache_is_the_same_tensor_whenever_its_shape_comes_back(stock):
    worker = on_gaudi(stock["llama"][0], reuse_cache=True, trim_logits=False)
    caches = []
    for length in (5, 100, 5):
        tokens(worker, [request(length, 2)])
        caches.append(worker.engine.generator.model.model.layers[0].self_attn.k_cache.cache)
    assert caches[0] is caches[2] is not caches[1]


def test_beams_end_at_any_end_token(stock, tmp_path):
    folder = shutil.copytree(stock["llama"][0], tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    rows = [request(7, 9, logit_bias={end: 100}, stopping={"min_tokens": 2}) for end in (1, 2)]
    answers = choices(on_gaudi(folder, DecodingOptions(num_beams=2)), rows)
    assert [(choice.token_count, choice.finish_reason) for (choice,) in answers] == [(3, "stop")] * 2


def test_forced_words(stock):
    worker = on_gaudi(stock["llama"][0], DecodingOptions(num_beams=3, force_words=("sky",)))
    assert all(" sky" in choice.text for (choice,) in choices(worker, [request(*row) for row in SEARCH_ROWS]))


def test_an_assistant(stock):
    folder, expected = stock["llama"]
    with pytest.raises(Refused, match="only Llama"):
        on_gaudi(stock["qwen3"][0], DecodingOptions(assistant_model="it"), folder)
    for assistant in (stock["other"], folder):
        worker = on_gaudi(folder, DecodingOptions(assistant_model="it"), assistant)
        worker.engine.generator.assistant.generation_config.assistant_confidence_threshold = 0.0
        worker.engine.generator.assistant.generation_config.num_assistant_tokens = 2
        assert tokens(worker, REQUESTS[:4]) == expected[:4]


@pytest.mark.parametrize("kind", ["lora", "prompt", pytest.param("prefix", marks=pytest.mark.self_checked), "adaption"])
def test_an_adapter_gives_pefts_tokens(stock, kind):
    adapter, expected = stock[kind]
    assert tokens(on_gaudi(stock["llama"][0], adapter=adapter), [request(*row) for row in adapters.ROWS]) == expected


@pytest.mark.parametrize(("model", "weights"), [("gptq", None), ("original", "inc")])
def test_four_bit_weights(stock, calls, model, weights):
    folder, expected = stock["four-bit"]
    worker = worker_for(folder / model, inc_weights=weights and folder / weights, device="hpu", dtype="auto")
    first = [answer[0] for answer in tokens(worker, REQUESTS[:-1])]
    assert sum(token == answer[0] for token, answer in zip(first, expected, strict=False)) >= 6
    assert [call["call"] for call in calls if call["call"].startswith("hpu_")] == ["hpu_set_env", "hpu_initialize"]


def test_a_models_own_class_runs_without_static_shapes(stock, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    folder = with_own_code(shutil.copytree(stock["llama"][0], tmp_path / "model"))
    worker = worker_for(folder, trust_remote_code=True, device="hpu", engine="padded")
    assert (type(worker.engine.generator.model).__name__, worker.engine.shapes) == ("Own", [])
    assert tokens(worker, REQUESTS[:4]) == stock["llama"][1][:4]


@pytest.mark.parametrize(
    ("variant", "options"),
    [("bloom", FLASH), ("gpt2", {"reuse_cache": True}), ("t5", {"bucket_size": 32}), ("phi3", {"static_shapes": True})],
)
def test_an_option_that_the_model_would_ignore_is_refused(stock, variant, options):
    with pytest.raises(Refused, match=f"has no --{next(iter(options)).replace('_', '-')} for"):
        on_gaudi(stock[variant][0], **options)


@pytest.mark.parametrize(
    ("variant", "option", "message"),
    [
        ("llama", "attn_softmax_bf16", "--attn-softmax-bf16 is for plain attention"),
        ("qwen2-plain", "flash_attention_fast_softmax", "has no --flash-attention-fast-softmax for"),
    ],
)
def test_a_softmax_that_the_fused_kernel_would_not_use_is_refused(stock, variant, option, message):
    with pytest.raises(Refused, match=message):
        worker_for(stock[variant][0], device="hpu", dtype="auto", gaudi=GaudiOptions(**FLASH, **{option: True}))


def test_turning_off_a_kernel_is_refused_where_the_model_would_not_listen(stock):
    with pytest.raises(Refused, match="has no --no-use-flash-attention for"):
        on_gaudi(stock["bloom"][0], use_flash_attention=False)


@pytest.mark.self_checked
@pytest.mark.parametrize("variant", ["mistral", "mixtral"])
def test_padding_does_not_push_a_row_past_its_window(stock, variant):
    folder, expected = stock[variant]
    worker = worker_for(folder, device="hpu", max_model_len=70, gaudi=GaudiOptions(**GENERATE))
    assert tokens(worker, REQUESTS[:3]) == expected[:3]


@pytest.mark.parametrize("variant", ["mistral", "mixtral"])
def test_generate_follows_the_window_as_an_fp8_calibration_needs(stock, monkeypatch, variant):
    monkeypatch.setattr("warmbatch_worker.startup.resolve.check_sliding_window", lambda *_: None)
    folder, expected = stock[variant]
    assert tokens(on_gaudi(folder, **GENERATE), REQUESTS) == expected


def test_a_sliding_window_that_it_would_ignore_is_refused(stock):
    with pytest.raises(Refused, match="ignores the sliding window"):
        on_gaudi(stock["qwen2"][0])
    with pytest.raises(Refused, match="sliding window of mistral models; use --max-model-len 70"):
        on_gaudi(stock["mistral"][0], **GENERATE)
