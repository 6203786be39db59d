"""What vllm-gaudi would ignore, or apply to another row, is refused by name or kept apart."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.batches import completion, write_batch
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.engines.base import SamplingParams, Sequence
from warmbatch_worker.engines.row_checks import check_row
from warmbatch_worker.engines.vllm.admission import Admission
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Sampling

PLAIN, SPECULATING = WorkerSettings(), WorkerSettings(speculate="ngram")
MTP = WorkerSettings(vllm_args=("--speculative-config", "{}"))


class Grammar:
    plain_grammar = "start: 'a'"


def make_sequence(is_constrained=False, min_tokens=0, logprobs=None, **sampling):
    params = SamplingParams(Sampling(**sampling), max_tokens=5, min_tokens=min_tokens, logprobs=logprobs)
    return Sequence([1], params, seed=0, grammar_state=Grammar() if is_constrained else None)


@pytest.mark.parametrize(
    ("field", "settings", "row"),
    [
        ("logit_bias", PLAIN, make_sequence(logit_bias={1: 5})),
        ("min_p", PLAIN, make_sequence(min_p=0.1)),
        ("min_tokens", PLAIN, make_sequence(min_tokens=2)),
        ("bad_words", PLAIN, make_sequence(bad_words=["a"])),
        ("presence_penalty", PLAIN, make_sequence(is_constrained=True, presence_penalty=1)),
        ("repetition_penalty", PLAIN, make_sequence(is_constrained=True, repetition_penalty=1.1)),
        ("logprobs", SPECULATING, make_sequence(logprobs=0)),
        ("structured_outputs", MTP, make_sequence(is_constrained=True, temperature=0)),
        ("temperature", PLAIN, make_sequence(is_constrained=True, temperature=0.7)),
    ],
)
def test_only_vllm_on_gaudi_refuses(field, settings, row):
    with pytest.raises(BadRequest) as refused:
        check_row("vllm", "hpu", settings, row)
    assert (refused.value.param, refused.value.code) == (field, "unsupported_value")
    for engine, device in (("vllm", "cuda"), ("vllm", "cpu"), ("planned", "hpu"), ("padded", "hpu")):
        check_row(engine, device, settings, row)


def test_what_it_honours_passes():
    penalties = {"frequency_penalty": 1, "presence_penalty": 1, "repetition_penalty": 2}
    rows = [
        make_sequence(temperature=0.5, top_p=0.9, top_k=3, allowed_token_ids=[1], logprobs=2, **penalties),
        make_sequence(temperature=0, min_p=0.1),
        make_sequence(is_constrained=True, temperature=0),
    ]
    assert [check_row("vllm", "hpu", PLAIN, row) for row in rows] == [None] * 3


@given(st.lists(st.tuples(st.booleans(), st.sampled_from([0, 0.5, 1]))), st.randoms())
def test_constrained_rows_run_only_beside_rows_that_sample_alike_and_all_rows_run(rows, random):
    admission, running, started = Admission(mixes_up_rows=True), [], []
    sequences = [make_sequence(is_constrained, temperature=temperature) for is_constrained, temperature in rows]
    admission.waiting += sequences
    while running or admission.waiting:
        admitted = admission.admit()
        running += admitted
        started += admitted
        if any(each.grammar_state for each in running):
            assert len({each.params.sampling.temperature for each in running}) == 1
        admission.remove({running.pop(random.randrange(len(running)))})
    assert sorted(map(id, started)) == sorted(map(id, sequences))


def test_elsewhere_all_rows_start_at_once():
    admission = Admission(mixes_up_rows=False)
    admission.waiting += (sequences := [make_sequence(is_constrained=True), make_sequence(temperature=0)])
    assert admission.admit() == sequences


@pytest.mark.parametrize(
    ("flags", "failed"),
    [
        (["--engine", "vllm", "--device", "hpu"], 3),
        (["--engine", "vllm", "--device", "cuda"], 0),
        (["--num-beams", 2], 1),
    ],
)
def test_plan_fails_the_rows_that_the_engine_would(warmbatch, model_folder, tmp_path, flags, failed):
    fields = [{}, {"logit_bias": {"5": 1}}, {"min_tokens": 2}, {"min_p": 0.1, "temperature": 1}]
    batch = write_batch(tmp_path / "in.jsonl", [completion(**each) for each in fields])
    report = json.loads(warmbatch("plan", batch, "--model", model_folder, "--json", *flags).out)
    assert report["rows"]["failed"] == failed
