"""The padded engine on stock transformers."""

import json
import sys
from collections import Counter
from itertools import chain, islice

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from support.models.decoders import PADDED_VARIANTS, save_model, tiny_model
from support.workers import (
    ROWS,
    SEARCH_ROWS,
    choices,
    prompt_of,
    request,
    stock_tokens,
    tokens,
    with_own_code,
    worker_for,
)
from warmbatch_worker.config.settings import DecodingOptions
from warmbatch_worker.engines.base import SamplingParams, Sequence
from warmbatch_worker.engines.padded.shapes import ShapeLimits, fixed_shapes
from warmbatch_worker.engines.padded.slots.scheduler import SlotScheduler
from warmbatch_worker.engines.padded.slots.shapes import SlotLimits, SlotShapes
from warmbatch_worker.errors import BadRequest, NotFinite, Refused
from warmbatch_worker.request import Sampling

IS_OLD = transformers.__version__.startswith("4.")
SHORT = ROWS[:7]
VARIED = [
    request(9, 20, n=3, seed=1, temperature=0.9, top_p=0.9),
    request(9, 150, seed=2, temperature=1.3, top_k=9, stopping={"ignore_eos": True}),
    request(70, 12, repetition_penalty=1.8, frequency_penalty=1.0),
    request(3, 9, logprobs=2, logit_bias={1: 100}, stopping={"min_tokens": 4}),
    request("The sky is", 40, seed=3, temperature=1.0, bad_words=["the"], stopping={"stop": ["e"]}),
    request(20, 0),
]


@pytest.fixture(scope="module")
def padded(model_folder):
    return worker_for(model_folder, engine="padded")


@pytest.mark.parametrize("variant", ["llama", "gpt2", "mistral", *PADDED_VARIANTS])
def test_rows_in_a_batch_have_the_tokens_that_transformers_gives_each_alone(tmp_path, variant):
    takes_planned = variant in ("starcoder2", "persimmon") or variant not in PADDED_VARIANTS
    engine = "padded" if takes_planned else "auto"
    worker = worker_for(
        save_model(tmp_path, variant=variant),
        engine=engine,
        decoding=DecodingOptions(max_new_tokens=135 if variant == "t5" else None),
    )
    assert worker.profile.engine == "padded"
    assert tokens(worker, [request(*row) for row in ROWS]) == stock_tokens(tiny_model(variant), ROWS)


@pytest.mark.slow
def test_each_row_keeps_its_own_settings_and_answers_as_on_the_planned_engine(padded, model_folder):
    ours, theirs = choices(padded, VARIED), choices(worker_for(model_folder, engine="planned"), VARIED)
    for one, other in zip(sum(ours, []), sum(theirs, []), strict=True):  # noqa: RUF017
        assert (one.token_ids, one.text, one.finish_reason) == (other.token_ids, other.text, other.finish_reason)
    logprobs = [[position.token.logprob for position in answers[3][0].logprobs] for answers in (ours, theirs)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)
    assert [choices(padded, [alone])[0][0].token_ids for alone in VARIED] == [own[0].token_ids for own in ours]


@pytest.mark.parametrize(
    ("generation", "tokenizer_pad"),
    [
        ({"eos_token_id": [1, 2], "pad_token_id": None}, None),
        ({"eos_token_id": [2, 1], "pad_token_id": 9999}, None),
        ({"eos_token_id": 2, "pad_token_id": 1, "do_sample": True, "repetition_penalty": 9.0, "num_beams": 3}, "</s>"),
    ],
)
def test_any_end_token_ends_a_row_whatever_the_pad_token_and_the_models_defaults(tmp_path, generation, tokenizer_pad):
    folder = save_model(tmp_path)
    (folder / "generation_config.json").write_text(json.dumps(generation))
    described = json.loads((folder / "tokenizer_config.json").read_text()) | {"pad_token": tokenizer_pad}
    (folder / "tokenizer_config.json").write_text(json.dumps(described))
    (folder / "special_tokens_map.json").unlink(missing_ok=True)
    ending = [request(5, 9, logit_bias={end: 100}, stopping={"min_tokens": end}) for end in (1, 2)]
    *ended, plain = choices(worker_for(folder, engine="padded"), [*ending, request(7, 12)])
    assert [(len(c.token_ids), c.token_ids[-1], c.finish_reason) for (c,) in ended] == [(2, 1, "stop"), (3, 2, "stop")]
    assert [plain[0].token_ids] == stock_tokens(tiny_model(), [(7, 12)])


@given(
    context=st.integers(2, 9000),
    spare=st.sampled_from([0, 1, 10**6, None]),
    is_resumable=st.booleans(),
    budget=st.integers(1, 10**5),
)
def test_a_few_shapes_hold_every_prompt_within_the_models_positions(context, spare, is_resumable, budget):
    positions = None if spare is None else context + spare
    shapes = fixed_shapes(
        ShapeLimits(context - 1, min(context - 1, 1024), positions, is_resumable, 256, budget, 10**6, (1, 4, 16))
    )
    assert max(shape.prompt for shape in shapes) == context - 1
    assert all(shape.answer >= 1 and shape.prompt + shape.answer <= (positions or 10**9) for shape in shapes)
    assert all(shape.rows == 1 or shape.rows * shape.prompt <= budget for shape in shapes)
    assert len(shapes) <= (30 if is_resumable else 90)


@given(
    longest=st.integers(2, 9000),
    max_rows=st.integers(1, 600),
    prefill_tokens=st.integers(1, 5000),
    spare=st.integers(0, 10**6),
    data=st.data(),
)
def test_every_row_has_a_slot_and_every_step_a_shape_within_one_cache(longest, max_rows, prefill_tokens, spare, data):
    shapes = SlotShapes(
        SlotLimits(longest_row=longest, max_rows=max_rows, prefill_tokens=prefill_tokens, cache_tokens=longest + spare)
    )
    length = data.draw(st.integers(1, longest - 1))
    layout = shapes.layout_for(length, remaining=data.draw(st.integers(1, longest - length)))
    rows = data.draw(st.integers(1, layout.slots))
    step = shapes.decode_shape(layout, rows, length)
    assert length <= step.bucket <= step.slot_length == layout.length
    assert rows <= step.rows <= layout.slots <= max_rows
    assert layout.slots * layout.length <= shapes.cache_tokens <= longest + spare
    assert 0 <= shapes.prefill_length(length) - length < max(128, shapes.prefill_length(length) / 4)


def simulate(scheduler, stream):
    """Run a scheduler over a cache of plain tokens, and yield each finished sequence. `stream` feeds the queue."""
    cache = {}
    while True:
        scheduler.waiting += islice(stream, max(0, 16 - len(scheduler.waiting)))
        scheduler.admit()
        if not scheduler.running:
            return
        if work := scheduler.next_prefill():
            assert sum(map(len, work.prompts.values())) <= work.length
            cache |= work.prompts
            continue
        for source, target in scheduler.compact():
            cache[target] = cache[source]
        step, sequences = scheduler.next_decode()
        for slot, sequence in enumerate(sequences):
            cache[slot] = [*cache.get(slot, [])[: step.positions[slot]], step.tokens[slot]]
            if sequence:
                assert cache[slot] == sequence.prompt + sequence.tokens
                assert len(cache[slot]) <= step.shape.bucket
                sequence.append(len(cache[slot]))
        yield from scheduler.release()


def sequence_of(length, limit):
    return Sequence(prompt_of(length), SamplingParams(Sampling(), limit), seed=0)


TWO_LAYOUTS = SlotShapes(SlotLimits(longest_row=700, max_rows=8, prefill_tokens=256, cache_tokens=4096))


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 350), st.integers(1, 350)), min_size=1, max_size=24), st.booleans())
def test_each_slot_holds_its_own_rows_tokens_while_rows_join_move_and_leave(rows, packs_prompts):
    sequences = [sequence_of(*row) for row in rows]
    finished = list(simulate(SlotScheduler(TWO_LAYOUTS, packs_prompts), iter(sequences)))
    assert Counter(finished) == Counter(sequences)
    assert [len(sequence.tokens) for sequence in sequences] == [limit for _, limit in rows]


def test_a_row_that_needs_longer_slots_is_not_overtaken_for_ever():
    long = sequence_of(600, 2)
    stream = chain([sequence_of(5, 9), long], (sequence_of(5, 2 + at % 7) for at in range(500)))
    assert list(simulate(SlotScheduler(TWO_LAYOUTS, True), stream)).index(long) < 6 * 8


def test_the_last_rows_of_a_batch_move_into_a_smaller_step():
    scheduler = SlotScheduler(TWO_LAYOUTS, True)
    scheduler.waiting += (sequences := [sequence_of(1, 9) for _ in range(8)])
    scheduler.admit()
    scheduler.abort(sequences[:6])
    assert (scheduler.compact(), scheduler.next_decode()[0].shape.rows) == ([(6, 0), (7, 1)], 2)


@pytest.mark.slow
def test_two_hundred_different_rows_meet_only_the_fixed_shapes(model_folder, monkeypatch):
    worker, met = worker_for(model_folder, engine="padded", max_num_seqs=32), set()
    model = worker.engine.generator.model

    def generate(input_ids, max_new_tokens, real=model.generate, **options):
        met.add((*input_ids.shape, max_new_tokens))
        return real(input_ids=input_ids, max_new_tokens=max_new_tokens, **options)

    monkeypatch.setattr(model, "generate", generate)
    rows = [request(1 + at, 1 + at * 7 % 50, stopping={"ignore_eos": True}) for at in range(199)]
    rows.append(request(3, 253, stopping={"ignore_eos": True}))
    assert [len(answer) for answer in tokens(worker, rows)] == [row.stopping.max_tokens for row in rows]
    assert met <= set(worker.engine.shapes)
    assert len(met) < 20


def test_a_step_is_one_token_so_rows_leave_and_are_aborted_in_mid_batch(padded):
    short, long, dropped = (
        padded.processor.to_sequences(request(5, n, stopping={"ignore_eos": True}), 0)[0] for n in (2, 9, 99)
    )
    padded.engine.add([short, long, dropped])
    assert [padded.engine.step(), padded.engine.step()] == [[], [short]]
    padded.engine.abort([dropped])
    while not long.finished:
        padded.engine.step()
    assert (len(dropped.tokens), padded.engine.step()) == (2, [])


def test_a_nan_stops_the_engine_and_a_reset_mends_it(tmp_path):
    worker = worker_for(save_model(tmp_path), engine="padded")
    worker.engine.generator.model.get_input_embeddings().weight[prompt_of(5)[2]] = torch.nan
    with pytest.raises(NotFinite):
        tokens(worker, [request(5, 3)])
    assert worker.is_healthy()


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["llama", "t5"])
def test_beams_are_those_of_transformers_and_n_takes_the_best(tmp_path, variant):
    worker = worker_for(
        save_model(tmp_path, variant=variant),
        max_num_seqs=12,
        decoding=DecodingOptions(num_beams=3, length_penalty=0.5),
    )
    rows = [*SHORT, (8, 12)]
    expected = stock_tokens(tiny_model(variant), rows, num_beams=3, num_return_sequences=2, length_penalty=0.5)
    assert tokens(worker, [request(*row, n=2) for row in rows]) == expected
    banned = expected[2][0]
    assert banned not in tokens(worker, [request(*rows[1], logit_bias={banned: -100})])[0]


@pytest.mark.parametrize(
    ("row", "param"),
    [
        (request(5, 3, temperature=0.5), "temperature"),
        (request(5, 3, logprobs=0), "logprobs"),
        (request(5, 3, n=3), "n"),
        (request(5, 3, stopping={"stop_token_ids": [7]}), "stop_token_ids"),
        (request(41, 3), "prompt"),
        (request(5, 21), "max_tokens"),
    ],
)
def test_a_row_that_the_options_cannot_honour_fails_by_name(model_folder, row, param):
    worker = worker_for(model_folder, decoding=DecodingOptions(max_input_tokens=40, max_new_tokens=20, num_beams=2))
    with pytest.raises(BadRequest) as refusal:
        tokens(worker, [row])
    assert refusal.value.param == param


@pytest.mark.slow
def test_an_assistant_changes_no_token_even_when_sampling(padded, model_folder, tmp_path):
    for assistant in (save_model(tmp_path, seed=5), model_folder):
        worker = worker_for(model_folder, assistant, decoding=DecodingOptions(assistant_model="it"))
        rows = [*VARIED[:1], *VARIED[2:], request(7, 12)]
        assert tokens(worker, rows) == tokens(padded, rows)
    calls = []
    worker.engine.generator.model.register_forward_hook(lambda *_: calls.append(1))
    worker.engine.generator.assistant.generation_config.assistant_confidence_threshold = 0.0
    assert len(tokens(worker, [request(7, 12)])[0]) > len(calls)


def test_no_cache_and_the_operators_bad_words(padded, model_folder):
    assert tokens(worker_for(model_folder, decoding=DecodingOptions(use_kv_cache=False)), VARIED[2:]) == tokens(
        padded, VARIED[2:]
    )
    only = request(
        5,
        6,
        allowed_token_ids=[*padded.processor.to_sequences(request("a", 1), 0)[0].prompt, 200],
        logit_bias={200: -100},
    )
    assert choices(padded, [only])[0][0].text == "aaaaaa"
    assert tokens(worker_for(model_folder, decoding=DecodingOptions(bad_words=("a",))), [only]) == [[200] * 6]


@pytest.mark.parametrize(
    ("decoding", "options"),
    [
        (DecodingOptions(penalty_alpha=0.6, contrastive_top_k=4), {"penalty_alpha": 0.6, "top_k": 4}),
        (DecodingOptions(num_beams=3, force_words=("sky",)), {"num_beams": 3}),
    ],
    ids=["contrastive", "forced-words"],
)
def test_searches_that_exist_only_up_to_transformers_4_55(model_folder, decoding, options):
    if not IS_OLD:
        with pytest.raises(Refused, match=r"--(penalty-alpha|force-words) needs transformers 4\.55"):
            worker_for(model_folder, decoding=decoding)
        return
    worker, rows = worker_for(model_folder, max_num_seqs=12, decoding=decoding), SEARCH_ROWS
    forced = {"force_words_ids": worker.engine.forced_words} if decoding.force_words else {}
    answers = choices(worker, [request(*row) for row in rows])
    assert [choice.token_ids for (choice,) in answers] == stock_tokens(tiny_model(), rows, **options, **forced)
    assert all(" sky" in choice.text for (choice,) in answers) or not forced


@pytest.mark.parametrize("variant", ["llama", "mpt"])
def test_a_models_own_code_runs_a_row_at_a_time_and_mpts_is_passed_over(tmp_path, monkeypatch, variant):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    worker = worker_for(with_own_code(save_model(tmp_path / "model", variant=variant)), trust_remote_code=True)
    assert (type(worker.engine.generator.model).__name__ == "Own", not worker.engine.shapes) == (
        variant == "llama",
    ) * 2
    assert tokens(worker, [request(*row) for row in SHORT]) == stock_tokens(tiny_model(variant), SHORT)
