"""Speculation changes no answer, and guesses only where that pays. What a step costs is given, never timed."""

from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.batches import answers, chat, completion
from support.engines import BACKENDS, backend_for, backend_of, generate, make_sequence, prompt_tree
from support.models.decoders import save_model, tiny_model
from warmbatch_worker.engines.planned.speculation.costs import StepCosts
from warmbatch_worker.engines.planned.speculation.draft_model import DraftModel
from warmbatch_worker.engines.planned.speculation.ngram import NgramDrafter
from warmbatch_worker.engines.planned.speculation.speculator import Speculator

FLAT = StepCosts([1, 256], [1.0, 1.0])
FREE = StepCosts([1, 256], [0.0, 0.0])
FULL_AT_8 = StepCosts([1, 8], [1.0, 1.0])
FEW = {"allowed_token_ids": [5, 6, 7]}  # So that an answer repeats itself.
SAMPLINGS = [{}, {"temperature": 0.7}, FEW, FEW | {"temperature": 1.0}, {"repetition_penalty": 1.3}]

backend = cache(lambda name: backend_of("cpu", tiny_model(seed=name == "stranger")))


def speculator(drafter=None, blocks=64, budget=512, tokens=4, costs=FLAT, drafting=FREE):
    if drafter:
        drafter.allocate(blocks)
        (drafter := DraftModel(drafter, budget)).costs = drafting
    made = Speculator(drafter or NgramDrafter(), tokens)
    made.costs = costs
    return made


def rows(sampling, scored=True, length=30):
    made = [make_sequence(prompt, length, seed=at, **sampling) for at, prompt in enumerate(prompt_tree())]
    for one in made:
        one.params = one.params if scored else replace(one.params, logprobs=None)
    return made


def total(sequences, name):
    return sum(getattr(one, name) for one in sequences)


@settings(max_examples=25)
@given(
    drafter=st.sampled_from([None, "twin", "stranger"]),
    sampling=st.sampled_from(SAMPLINGS),
    scored=st.booleans(),
    shape=st.tuples(st.sampled_from([6, 64]), st.integers(1, 12), st.sampled_from([9, 50, 512])),
    tokens=st.integers(1, 9),
)
def test_tokens_and_scores_are_bit_identical(drafter, sampling, scored, shape, tokens):
    generate(backend("main"), plain := rows(sampling, scored))
    guessing = speculator(drafter and backend(drafter), shape[0], shape[2], tokens)
    generate(backend("main"), guessed := rows(sampling, scored), *shape, speculator=guessing)
    assert [(one.tokens, one.scores) for one in guessed] == [(one.tokens, one.scores) for one in plain]
    if drafter == "twin" and sampling in SAMPLINGS[:2]:  # Its cache is right, through sharing and preemption.
        assert total(guessed, "accepted") == total(guessed, "drafted")


@pytest.mark.parametrize("kind", BACKENDS)
def test_lookup_is_accepted_on_every_back_end(kind):
    generate(own := backend_for(kind), plain := rows(FEW))
    generate(own, guessed := rows(FEW), speculator=speculator())
    assert [one.tokens for one in guessed] == [one.tokens for one in plain]
    assert 30 < total(guessed, "accepted") < total(guessed, "drafted")


def test_it_backs_off_in_a_full_batch_and_from_a_drafter_that_is_wrong():
    def drafted(name, max_sequences, **costs):
        sequences = rows({}, length=50)[:8]
        generate(backend("main"), sequences, max_sequences=max_sequences, speculator=speculator(backend(name), **costs))
        return total(sequences, "drafted")

    cheap = StepCosts([1, 256], [0.1, 0.1])
    assert drafted("twin", 8, costs=FULL_AT_8) == 0
    assert drafted("twin", 1, costs=FULL_AT_8, drafting=cheap) > 280
    assert 0 < drafted("stranger", 1, costs=FULL_AT_8, drafting=cheap) < 80


@pytest.mark.parametrize("drafter", ["ngram", "model"])
def test_a_job_has_the_same_answers_and_reports_the_rate(run, output, model_folder, tmp_path, monkeypatch, drafter):
    measure = StepCosts.measure
    monkeypatch.setattr(StepCosts, "measure", lambda *given: measure(*given) and costs.pop())
    costs, schema = [FREE, FLAT], {"type": "array", "items": {"enum": ["sky", "sea"]}, "minItems": 9}
    job = [
        completion(max_tokens=40, **FEW, n=2, temperature=0.5),
        completion(max_tokens=40, allowed_token_ids=[70, 71], stop=["dedd"]),
        chat(max_tokens=60, guided_json=schema),
        completion(max_tokens=9, prompt_logprobs=1),
    ]
    assert run(job, "--store", tmp_path / "plain").stats["speculation"] is None
    expected, guesser = answers(output), model_folder if drafter == "model" else "ngram"
    done = run(job, "--speculate", guesser, "--num-speculative-tokens", 3)
    rate = done.stats["speculation"]
    assert (answers(output), "Speculation" in done.err) == (expected, True)
    assert 0 < rate["acceptance_rate"] == pytest.approx(rate["accepted"] / rate["drafted"], abs=1e-4)


@pytest.mark.parametrize(
    ("flags", "draft", "said"),
    [
        (["--num-speculative-tokens", 2], None, "needs --speculate"),
        (["--speculate", "ngram", "--engine", "padded"], None, "does not support --speculate"),
        (["--static-shapes"], {}, "use --speculate ngram"),
        ([], {"variant": "bloom"}, "that the planned engine lists"),
        ([], {"vocab_size": 340}, "another vocabulary"),
        ([], {"max_position_embeddings": 64}, "--max-model-len 64"),
    ],
)
def test_what_cannot_work_is_refused(run, tmp_path, flags, draft, said):
    done = run([chat()], *flags, *([] if draft is None else ["--speculate", save_model(tmp_path / "draft", **draft)]))
    assert (done.status, said in done.err) == (2, True), done.err
