"""What the tests run in the benchmark's processes, beside its own counts."""

from dataclasses import replace
from unittest import mock

import numpy
import torch
from habana_frameworks import card

from counting import engines, padding, workers
from counting.records import ROWS, SHARED_GREEDY, UNSHARED
from counting.workload_lengths import RowLengths, drawn_lengths
from warmbatch_worker.engines.base import SamplingParams, Sequence
from warmbatch_worker.engines.device_sampler.sampler import DeviceSampler
from warmbatch_worker.request import Sampling


class EvenTokens:
    """A grammar that allows only even tokens."""

    is_masking = True
    is_complete = False
    forced_token = failure = plain_grammar = None

    def __init__(self, vocabulary):
        self._mask = numpy.arange(vocabulary) % 2 == 0

    def token_mask(self):
        return self._mask

    def accept_token(self, token):
        pass


def padded_jobs(setup, folder):
    """Run whole jobs. Batches are sized for the whole model, and only their shapes matter, so one layer runs."""
    started = workers.start(setup, workers.default_settings(setup), folder, depth=1)
    engine = started.worker.engine
    sampling = Sampling(top_p=0.9, presence_penalty=0.5, repetition_penalty=1.1, logit_bias={7: 2.0})
    grammar = EvenTokens(setup.sizes.vocabulary)
    with card.count() as counts:
        found = {
            "padding": {name: padding.padded_share(engine, rows) for name, rows in drawn_lengths().items()},
            "padding of a lone row": padding.padded_share(engine, [RowLengths(prompt=65, answer=1)]),
            "rows by step": _rows_by_step(engine),
            "constrained": _transfers(engine, SamplingParams(sampling, 3), grammar),
            "with log-probabilities": _transfers(engine, SamplingParams(sampling, 3, logprobs=20), grammar),
        }
    return found | {"late compilations": counts.compilations}


def _rows_by_step(engine):
    rows = [Sequence([4 + row] * 1024, SamplingParams(Sampling(temperature=0.0), 256), row) for row in range(ROWS)]
    engine.add(rows)
    counts = []
    while not all(row.finished for row in rows):
        before = sum(len(row.tokens) for row in rows)
        engine.step()
        counts.append(sum(len(row.tokens) for row in rows) - before)
    return [count for count in counts if count]


def _transfers(engine, params, grammar):
    """Return the syncs and the bytes to the host in a full batch's second step."""
    rows = [Sequence([4 + row, 3], params, row, grammar_state=grammar) for row in range(ROWS)]
    engine.add(rows)
    while not all(row.tokens for row in rows):
        engine.step()
    with card.count() as counts:
        engine.step()
    assert {len(row.tokens) for row in rows} == {2}
    engine.reset()
    return counts.host_syncs, counts.bytes_to_host


def padded_with_faults(setup, folder):
    """Count a worker with too few rows, a tensor that it never frees, and a sampler that looks at the logits."""
    settings = replace(workers.default_settings(setup), max_num_seqs=199)
    started = workers.start(setup, settings, folder, depth=1)
    spare = int(0.91 * setup.card.memory) - card.memory.in_use
    started.model.leak = torch.empty(spare, dtype=torch.uint8, device="hpu")
    sample = DeviceSampler.sample

    def sample_on_host(sampler, logits, sequences):
        logits[:, : len(sequences[0].tokens) + 8].float().cpu()  # A shape that the warm-up has not seen.
        return sample(sampler, logits, sequences)

    with mock.patch.object(DeviceSampler, "sample", sample_on_host):
        return engines.count_worker(setup, started)


def planned_with_faults(setup, folder, depth):
    """Return a worker's counts, and then those of steps that share nothing or take two passes, as a model so deep."""
    started = workers.start(setup, workers.default_settings(setup), folder, depth)
    counts = engines.count_worker(setup, started)
    shallow = setup._replace(sizes=replace(setup.sizes, layers=depth))
    unshared = engines.count_decode_step(shallow, SHARED_GREEDY, started, engines.rows_of(UNSHARED))
    buckets = started.worker.engine.backend.buckets
    with mock.patch.object(buckets, "rows", ROWS // 2):
        halved = engines.count_decode_step(shallow, UNSHARED, started, engines.rows_of(UNSHARED))
    return {"counts": counts, "no sharing": unshared, "two passes": halved}
