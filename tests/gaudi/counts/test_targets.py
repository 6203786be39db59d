"""The engines' targets, asserted from what `bench/cards.py` counts at real models' sizes."""

from dataclasses import replace

import pytest

from counting import depths, targets
from counting.hardware import GAUDI_2
from counting.models import MODELS
from counting.processes import CountJob, run_jobs
from counting.records import ROWS, SHARED, SHARED_GREEDY, UNSHARED, Setup

pytestmark = pytest.mark.slow

LLAMA = MODELS["llama-8b"]
PADDED, PLANNED, REFERENCE = (Setup(GAUDI_2, LLAMA, "bfloat16", name) for name in ("padded", "planned", "reference"))
PADDED_MODELS = {name: PADDED._replace(sizes=sizes) for name, sizes in MODELS.items()}
DEPTH = 4
JOBS = {
    "padded jobs": CountJob("gaudi.counts.jobs:padded_jobs", PADDED),
    "padded faults": CountJob("gaudi.counts.jobs:padded_with_faults", PADDED),
    "padded deeper": depths.job_at_depth(PADDED_MODELS["mistral-7b"], DEPTH),
    "padded fp8": depths.job_at_depth(PADDED._replace(dtype="fp8"), 1),
    "planned faults": CountJob("gaudi.counts.jobs:planned_with_faults", PLANNED, (DEPTH,)),
    "planned fp8": depths.job_at_depth(PLANNED._replace(dtype="fp8", sizes=replace(LLAMA, layers=1)), 1),
}


@pytest.fixture(scope="module")
def outcomes():
    setups = [*PADDED_MODELS.values(), PLANNED, REFERENCE]
    found = run_jobs([*(job for setup in setups for job in depths.jobs_for(setup)), *JOBS.values()])
    assert [job for job, outcome in found.items() if outcome is None] == []
    return found | {name: found[job] for name, job in JOBS.items()}


def test_the_necessary_bytes_are_those_of_the_published_model():
    matrices = LLAMA.layer_values + 2 * LLAMA.head_values
    assert matrices + (2 * LLAMA.layers + 1) * LLAMA.width == 8_030_261_248  # With the norms, its parameters.
    assert LLAMA.necessary_bytes(1, "bfloat16") - LLAMA.necessary_bytes(0, "bfloat16") == 128 * 1024


def test_a_further_layer_adds_what_the_third_did(outcomes):
    deeper = [outcomes["padded deeper"], outcomes["planned faults"]["counts"]]
    for counts in deeper:
        two, three = (outcomes[job] for job in depths.jobs_for(counts.setup))
        assert three != two
        assert depths.extended(two, three, DEPTH - 2) == counts


@pytest.mark.parametrize("model", MODELS)
def test_the_padded_engine_runs_200_rows_in_90_percent_of_the_memory_with_one_sync(outcomes, model):
    assert targets.missed_by(depths.counts_of(PADDED_MODELS[model], outcomes)) == []


def test_it_does_so_in_fp8_with_a_cache_in_fp8(outcomes):
    counts = outcomes["padded fp8"]
    assert targets.missed_by(counts) == []
    assert counts.steps[UNSHARED].traffic.cache_value_bytes == 1


def test_200_rows_stay_together_from_a_prompt_of_1024_to_an_answer_of_256(outcomes):
    rows_by_step = outcomes["padded jobs"]["rows by step"]
    assert min(rows_by_step[:256]) >= 200
    assert sum(rows_by_step) == ROWS * 256


def test_prefill_has_at_most_25_percent_padding_on_the_five_workloads(outcomes):
    padding = outcomes["padded jobs"]["padding"]
    assert len(padding) == 5
    assert min(padding.values()) >= 0
    assert targets.missed_by_padding(padding) == []
    lone = {"a lone row": outcomes["padded jobs"]["padding of a lone row"]}
    assert targets.missed_by_padding(lone) == ["at most 25% padding on a lone row"]


def test_penalties_bias_and_constraints_need_one_sync_and_send_only_what_is_wanted(outcomes):
    found = outcomes["padded jobs"]
    assert found["constrained"] == (1, ROWS * 8)
    # Beside those: the token's log-probability and rank, and an id and a log-probability for each alternative.
    assert found["with log-probabilities"] == (1, ROWS * (8 + 8 + 20 * 8))


def test_the_padded_engine_compiles_nothing_after_its_warm_up(outcomes):
    assert outcomes["padded jobs"]["late compilations"] == 0


def test_faults_in_the_padded_engine_miss_their_targets(outcomes):
    assert targets.missed_by(outcomes["padded faults"]) == [
        "at most 90% of the memory",
        "one sync",
        "only ids to the host",
        "no compilation in a step",
        "at least 200 rows",
    ]


def test_a_planned_step_is_one_pass_that_reads_the_weights_once_and_the_cache_at_most_twice(outcomes):
    counts = depths.counts_of(PLANNED, outcomes)
    assert counts.peak_bytes <= 0.9 * GAUDI_2.memory
    assert targets.missed_by_step(counts.steps[UNSHARED]) == []


@pytest.mark.parametrize("case", [SHARED, SHARED_GREEDY], ids=["sampled", "greedy"])
def test_a_planned_step_reads_a_shared_prefix_once_and_moves_half_the_bytes(outcomes, case):
    assert targets.missed_by_step(depths.counts_of(PLANNED, outcomes).steps[case]) == []


def test_fp8_covers_the_planned_engines_cache(outcomes):
    step = outcomes["planned fp8"].steps[UNSHARED]
    assert step.traffic.cache_value_bytes == 1
    assert targets.missed_by_step(step) == []


def test_faults_in_the_planned_engine_miss_their_targets(outcomes):
    found = outcomes["planned faults"]
    assert targets.missed_by_step(found["two passes"])[:2] == ["all rows in one pass", "the weights read once"]
    assert targets.missed_by_step(found["no sharing"]) == [
        "the cache read at most twice",
        "the shared prefix read once",
        "half the bytes with sharing, at temperature 0",
    ]


def test_the_meter_follows_the_cache_through_a_gather(outcomes):
    steps = depths.counts_of(REFERENCE, outcomes).steps
    cache = 2 * ROWS * 1024 * LLAMA.token_values
    new_tokens = 2 * ROWS * LLAMA.token_values
    assert steps[UNSHARED].traffic.cache_bytes == cache + new_tokens
    assert steps[SHARED].traffic.cache_bytes == 3 * cache + new_tokens  # It is read, written and read again.
    assert steps[SHARED].prefix_reads == ROWS
    assert steps[SHARED].traffic.weight_bytes == LLAMA.necessary_bytes(0, "bfloat16")
