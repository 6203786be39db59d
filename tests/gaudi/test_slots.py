"""Rows in the slots of one cache: their tokens, and what a step costs on the stand-in's card."""

import inspect

import pytest
import torch
import transformers
from habana_frameworks import card

from support.models.decoders import save_model
from support.workers import ROWS, request, tokens, worker_for
from warmbatch_worker.architectures.table import ARCHITECTURES
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.config.settings import DecodingOptions, Fp8Settings, GaudiOptions, WorkerSettings
from warmbatch_worker.engines.padded.gaudi_repairs import patch_transformers
from warmbatch_worker.engines.padded.slots.engine import SlotEngine
from warmbatch_worker.errors import NotFinite, Refused
from warmbatch_worker.loading.quantization.calibration import run_to_end
from warmbatch_worker.runners.padded_sizing import rows_in_batch

REQUESTS = [request(*row) for row in ROWS]
ENDLESS = {"stopping": {"ignore_eos": True}}
GOOD_ROWS = [request([5, 6, 7], 6, temperature=1.0, frequency_penalty=1.0, **ENDLESS), request([9] * 20, 6, **ENDLESS)]
BAD_ROW = request([5, 77, 6] * 10, 4)
GAUDI_2 = int(94.62 * 2**30)
LLAMA_8B = {"num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256}


def kernels(calls):
    return {(call["softmax_mode"].lower(), call["recompute_mode"]) for call in calls if call["call"] == "FusedSDPA"}


@pytest.mark.parametrize("variant", ["mistral", "qwen3-moe"])
def test_stock_tokens_over_several_batches_with_the_fused_kernel(stock, variant):
    """The longest rows of this Mistral go past its sliding window."""
    folder, expected = stock[variant]
    gaudi = GaudiOptions(use_flash_attention=True, bucket_size=128)
    worker = worker_for(folder, device="hpu", engine="padded", gaudi=gaudi)
    assert isinstance(worker.engine, SlotEngine)
    with card.count() as counts:
        assert tokens(worker, REQUESTS) == expected
        assert tokens(worker, REQUESTS[7::-1]) == expected[7::-1]
    assert (counts.compilations, counts.captures) == (0, 0)


def test_rows_go_on_unchanged_in_longer_slots_and_after_a_move(stock, tmp_path):
    folder = save_model(tmp_path, max_position_embeddings=512)
    rows = [request(1 + at, 3, **ENDLESS) for at in range(3)] + [request(2, 3, **ENDLESS), request(1, 260, **ENDLESS)]
    token_bytes = 2 * 2 * 24 * 4
    worker = worker_for(folder, device="hpu", kv_cache_memory_bytes=1024 * token_bytes)
    assert worker.engine.shapes.layouts == [(4, 256), (2, 512)]
    with card.count() as counts:
        answers = tokens(worker, rows)
    assert counts.compilations == 0
    assert answers[-1] == tokens(worker_for(folder, device="hpu", max_num_seqs=1), rows[-1:])[0]

    *dropped, last = sequences = [worker.processor.to_sequences(request(7, 12), 0)[0] for _ in range(4)]
    dropped[0].prompt[0] += 1  # The slot that the last row moves into holds other keys.
    worker.engine.add(sequences)
    while not last.tokens:
        worker.engine.step()
    worker.engine.abort(dropped)
    with card.count() as counts:
        while not last.finished:
            worker.engine.step()
    assert (last.tokens, counts.compilations) == (stock["llama"][1][1], 0)


@pytest.fixture
def with_a_bad_token(tmp_path):
    """Return a worker whose model computes NaN from `BAD_ROW`, and what it answers to `GOOD_ROWS` alone."""
    folder = save_model(tmp_path, tie_word_embeddings=False)
    worker = worker_for(folder, device="hpu", max_model_len=48)
    expected = tokens(worker, GOOD_ROWS)
    worker.swapper._runner.generator.model.get_input_embeddings().weight.data[77:78].fill_(torch.nan)
    return worker, expected


def test_a_nan_in_a_packed_prefill_gives_no_row_a_token_and_a_reset_removes_it(with_a_bad_token):
    worker, expected = with_a_bad_token
    sequences = [worker.processor.to_sequences(row, 0)[0] for row in (*GOOD_ROWS, BAD_ROW)]
    with pytest.raises(NotFinite):
        run_to_end(worker.engine, sequences)
    assert [sequence.tokens for sequence in sequences] == [[], [], []]
    worker.engine.reset()
    assert tokens(worker, GOOD_ROWS) == expected


def test_the_nan_of_a_row_that_is_aborted_after_its_prefill_fails_no_other(with_a_bad_token):
    worker, expected = with_a_bad_token
    engine = worker.engine
    early, late, bad = (worker.processor.to_sequences(row, 0)[0] for row in (*GOOD_ROWS, BAD_ROW))
    engine.add([early])
    while not early.tokens:
        engine.step()
    engine.add([late, bad])
    engine.step()
    engine.abort([bad])
    while not (early.finished and late.finished):
        engine.step()
    assert [early.tokens, late.tokens] == expected
    with pytest.raises(NotFinite):
        tokens(worker, [BAD_ROW])


def test_by_default_prefill_is_fused_and_exact_and_only_a_decode_step_waits_for_the_card(stock, calls):
    worker = worker_for(stock["llama"][0], device="hpu", dtype="auto")
    engine = worker.engine
    rows = [request(60, 9, temperature=1.0, top_p=0.9, repetition_penalty=1.3, logit_bias={5: 1}, **ENDLESS)] * 4
    engine.add([worker.processor.to_sequences(row, 0)[0] for row in rows])
    calls.clear()
    with card.count() as prefill:
        engine.step()
    with card.count() as decode:
        engine.step()
    assert kernels(calls) == {("none", True)}
    assert (prefill.host_syncs, prefill.captures, engine.padded_share) == (0, 0, 1 - 4 * 59 / 256)
    assert (decode.host_syncs, decode.bytes_to_host, decode.compilations) == (1, 4 * 8, 0)


def test_fp8_keeps_the_measurements_of_plain_attention_and_holds_twice_the_tokens(stock, calls, tmp_path):
    def start(**options):
        settings = {"device": "hpu", "dtype": "auto", "store": tmp_path, "kv_cache_memory_bytes": 512 * 192}
        return worker_for(stock["llama"][0], fp8=Fp8Settings(min_agreement=0.3), **settings, **options)

    plain = start(gaudi=GaudiOptions(use_flash_attention=False))
    assert not kernels(calls)
    worker = start()
    assert (worker.profile.variant, kernels(calls)) == (plain.profile.variant, {("none", True)})
    assert worker.engine.shapes.layouts == [(4, 256)]


def test_a_prefix_records_no_graph_for_a_later_batch(stock):
    worker = worker_for(stock["llama"][0], adapter=stock["prefix"][0], device="hpu", engine="padded")
    with card.count() as counts:
        for _ in range(2):
            tokens(worker, REQUESTS[:1])
    assert counts.captures == 0


def rows_of(kind="llama", prompt=1024, answer=256, weights=18 * 2**30, **settings):
    resolved = ResolvedConfig(
        models=None,
        settings=WorkerSettings(**settings),
        device="hpu",
        engine="padded",
        dtype="bfloat16",
        context=4096,
        loader="plain",
        weight_bytes=weights,
    )
    config = transformers.AutoConfig.for_model(kind, max_position_embeddings=32768, **LLAMA_8B)
    return rows_in_batch(config, resolved, GAUDI_2, prompt, answer)


def test_the_rows_of_an_8b_model_follow_the_memory_that_is_left():
    assert rows_of() == rows_of("mistral") == 256
    assert 100 < rows_of(prompt=3840) < 128 < 200 < rows_of(prompt=3840, fp8=Fp8Settings(), weights=10 * 2**30)
    assert rows_of(prompt=3840, gaudi=GaudiOptions(limit_hpu_graphs=False)) < rows_of(prompt=3840)
    assert rows_of(prompt=3841) == rows_of(decoding=DecodingOptions(max_new_tokens=100)) == 0
    assert rows_of(weights=int(0.91 * GAUDI_2), prompt=3840) == 1  # The default share gives way to one row.
    with pytest.raises(Refused, match="raise --gpu-memory-utilization"):
        rows_of(gpu_memory_utilization=0.2)


def test_under_generate_the_rows_follow_what_graphs_keep():
    plain = rows_of(gaudi=GaudiOptions(reuse_cache=False))
    assert 1 < rows_of(gaudi=GaudiOptions(reuse_cache=False, limit_hpu_graphs=False)) < plain / 2 < 20
    assert 1 <= rows_of(gaudi=GaudiOptions(bucket_size=128, bucket_internal=False)) < plain / 4


def test_the_table_says_which_models_can_trim_their_logits():
    patch_transformers()
    for kind, row in ARCHITECTURES.items():
        if row.gaudi.trim_logits:
            model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[kind]]
            assert "trim_logits" in inspect.signature(model.forward).parameters, kind
