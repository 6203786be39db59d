"""What the static mode promises beyond the tokens, which test_architectures.py checks for every back end."""

import random
from contextlib import nullcontext
from itertools import accumulate

import numpy as np
import pytest
import torch
import torch._dynamo
import torch.fx.experimental._config
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support.engines import backend_for, backend_of, generate, make_sequence, prompt_tree
from support.models.decoders import CONTEXT, VOCABULARY, tiny_model
from support.workers import ROWS, choices, prompt_of, request, stock_tokens, tokens, worker_for
from warmbatch_worker.config.settings import Fp8Settings
from warmbatch_worker.engines.planned.backend import STATIC_BLOCK_SIZE
from warmbatch_worker.engines.planned.cache import BlockCache
from warmbatch_worker.engines.planned.engine import PlannedEngine
from warmbatch_worker.engines.planned.layout import PendingCopies, StepLayout, slots_of_blocks
from warmbatch_worker.engines.planned.scheduler import Scheduler
from warmbatch_worker.engines.planned.static.backend import GraphSupport, StaticBackend
from warmbatch_worker.engines.planned.static.buckets import WORKSPACE, BucketLimits, Buckets, PassShape
from warmbatch_worker.engines.planned.static.plan import StepPlan
from warmbatch_worker.engines.planned.step import BlockCopy, Span, Step
from warmbatch_worker.errors import NotFinite
from warmbatch_worker.loading.quantization.calibration import run_to_end


class Operations(TorchDispatchMode):
    """Every operation that runs, with the shapes of its tensors."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, _types, arguments=(), keywords=None):
        shapes = tuple(tuple(each.shape) for each in tree_leaves(arguments) if isinstance(each, torch.Tensor))
        self.seen.add((operation, shapes))
        return operation(*arguments, **keywords or {})


def varied_requests(count):
    choices = random.Random(count)
    trunk = [choices.randrange(3, VOCABULARY) for _ in range(200)]
    kinds = [{}, {"temperature": 1.0}, {"temperature": 0.7, "top_p": 0.9, "n": 3}, {"temperature": 1.0, "top_k": 5}]
    prompts = (trunk[: choices.randrange(200)] + choices.sample(trunk, choices.randrange(1, 30)) for _ in range(count))
    return [request(prompt, choices.randrange(1, 25), seed=at, **kinds[at % 4]) for at, prompt in enumerate(prompts)]


def test_no_operation_meets_a_new_shape_after_the_warm_up_and_answers_are_the_dynamic_modes(model_folder):
    limits = {"max_num_seqs": 20, "max_num_batched_tokens": 100}
    worker = worker_for(model_folder, static_shapes=True, **limits)
    with Operations() as warm_up:
        worker.engine.backend.warm_up()
    assert worker.padded_share() is None
    with Operations() as job:
        static = tokens(worker, varied_requests(60))
    assert job.seen <= warm_up.seen
    assert static == tokens(worker_for(model_folder, **limits), varied_requests(60))
    assert 0 < worker.padded_share() < 0.6


def test_a_prefix_is_computed_once():
    computed = []
    for kind in ("cpu", "static"):
        generate(backend_for(kind), sequences := [make_sequence(prompt, 3) for prompt in prompt_tree()])
        computed.append(sum(one.prompt_computed for one in sequences))
    distinct = len({tuple(prompt[: end + 1]) for prompt in prompt_tree() for end in range(len(prompt))})
    assert computed == [distinct, distinct]


@pytest.mark.parametrize("variant", ["llama", "gemma2", "gemma3", "phi3", "gpt2", "gpt_neox"])
def test_a_step_never_reads_a_value_back(variant, monkeypatch):
    """A tensor on the meta device has none, so any such read raises."""
    monkeypatch.setattr(torch, "autocast", lambda **_: nullcontext())  # transformers 4 asks for it even there.
    backend = StaticBackend(tiny_model(variant).to("meta"), CONTEXT, 8, 128, GraphSupport())
    backend.allocate(8)
    backend.forward(Step([5] * 71, [Span(9, 1, [0]), Span(3, 70, [1, 2])], [BlockCopy(0, 1, 3)], [0, 70]))
    assert backend.logits([0, 1]).shape == (4, VOCABULARY)


def compiled_by_layer(graphs):
    def keep(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    torch._dynamo.reset()
    return GraphSupport(
        compile_layer=lambda forward: torch.compile(forward, backend=keep, fullgraph=True, dynamic=True)
    )


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["llama", "gemma2"])
@torch._dynamo.config.patch(specialize_float=True)
@torch.fx.experimental._config.patch(use_duck_shape=False)
def test_layers_and_shapes_share_one_trace_for_prefill_and_one_for_decoding(variant):
    model = tiny_model(variant)
    backend = StaticBackend(model, CONTEXT, 8, 64, compiled_by_layer(graphs := []))
    backend.allocate(16)
    backend.warm_up()
    ours, theirs = ([make_sequence(prompt, 5) for prompt in prompt_tree()] for _ in range(2))
    generate(backend, ours, blocks=None, max_sequences=8, budget=64)
    generate(backend_for("torch", variant), theirs)
    assert ([one.tokens for one in ours], len(graphs)) == ([one.tokens for one in theirs], 2)


@pytest.mark.slow
def test_in_fp8_it_answers_as_the_dynamic_mode(model_folder, tmp_path):
    options = {
        "engine": "planned",
        "fp8": Fp8Settings(min_agreement=0.3),
        "store": tmp_path,
        "max_num_batched_tokens": 64,
    }
    static, dynamic = (worker_for(model_folder, static_shapes=shapes, **options) for shapes in (True, None))
    assert (static.profile.variant, static.profile.engine) == (dynamic.profile.variant, "planned")
    assert 0.3 < static.profile.agreement < 1
    # A value at the edge between two FP8 numbers may round either way, so only first tokens are compared.
    requests = [request(length, 1, logprobs=0) for length, _ in ROWS]
    scores = [
        [own[0].logprobs[0].token.logprob for own in choices(each, requests)]
        for each in (static, dynamic, worker_for(model_folder))
    ]
    gaps = np.abs(np.array(scores[1:]) - scores[0])
    assert (np.median(gaps[0]) < 1e-4, np.median(gaps[1]) > 1e-2) == (True, True)


class Recorded(StaticBackend):
    """Notes the shape of each pass, and how many slots are copied."""

    def allocate(self, block_count):
        super().allocate(block_count)
        self.steps = []

    def forward(self, step):
        self.steps.append({"shapes": [], "copied": 0})
        super().forward(step)

    def _pass(self, packed, shape):
        self.steps[-1]["shapes"].append(shape)
        super()._pass(packed, shape)

    def _copy(self, pairs):
        self.steps[-1]["copied"] += pairs.shape[1]
        super()._copy(pairs)


def test_late_in_a_job_a_decode_step_is_one_pass_over_the_rows_own_blocks_and_one_copy_of_their_prefix():
    choices = random.Random(0)
    prefix = [choices.randrange(3, VOCABULARY) for _ in range(STATIC_BLOCK_SIZE)]
    prompts = [[*prefix, 3 + row, *choices.sample(prefix, 9)] for row in range(80)]
    ours, theirs = ([make_sequence(prompt, 6) for prompt in prompts] for _ in range(2))
    backend = Recorded(tiny_model(), CONTEXT, 16, 512, GraphSupport())
    generate(backend, ours, blocks=100, max_sequences=16)  # Finished prompts stay cached, and scatter the live ones.
    generate(backend_for("torch"), theirs)
    assert [one.tokens for one in ours] == [one.tokens for one in theirs]
    moved, *settled = backend.steps[-5:]
    assert settled == [{"shapes": [PassShape(tokens=16, own_blocks=16, context_blocks=2)], "copied": 0}] * 4
    assert moved["copied"] == 2 * 16 * STATIC_BLOCK_SIZE


@st.composite
def forests(draw):
    """Draw prompts, each of which begins like an earlier one."""
    prompts = [[]]
    for number in range(draw(st.integers(1, 12))):
        start = draw(st.sampled_from(prompts))[: draw(st.integers(0, 400))]
        prompts.append(start + [number] * draw(st.sampled_from([0, 1, 2, 30, 127, 128, 150] if start else [1, 200])))
    return prompts[1:]


@settings(max_examples=60)
@given(forests(), st.integers(1, 12), st.sampled_from([16, 100, 700]), st.sampled_from([8, 60]), st.booleans())
def test_in_any_step_each_token_attends_to_each_earlier_position_of_its_row_once(prompts, rows, budget, blocks, cuts):
    """The cache holds, for each slot, the tokens up to it. The real scheduler makes the steps."""
    limits = {"key_bytes": 1, "pair_bytes": WORKSPACE // 8000 if cuts else 1, "pair_work": 1e-3}
    buckets = Buckets(BucketLimits(tokens=budget, rows=rows, row_blocks=5, cache_blocks=blocks, **limits))
    scheduler = Scheduler(BlockCache(blocks, STATIC_BLOCK_SIZE), rows, budget)
    scheduler.add([make_sequence(prompt, 3) for prompt in prompts])
    cache = np.zeros(blocks * STATIC_BLOCK_SIZE, np.int64)
    while scheduler.waiting or scheduler.running:
        scheduled = scheduler.schedule()
        layout = StepLayout.of(scheduled.step, STATIC_BLOCK_SIZE)
        copies = PendingCopies(layout, STATIC_BLOCK_SIZE)
        plan = StepPlan(layout, copies, buckets)
        texts = {id(state.blocks): digests(state.tokens(0, state.num_tokens)) for state in scheduler.running}
        text_of = [texts[id(scheduled.step.spans[span].blocks)] for span in layout.spans]
        passes = [*plan.decode_passes, *plan.prefill_passes]
        assert sorted(token for each in passes for token in each.tokens) == list(range(len(layout.spans)))
        for shape, taken, context in passes:
            assert shape in buckets.shapes and len(taken) <= shape.tokens
            assert len(context.blocks) <= shape.context_blocks
            cache[layout.slots[taken]] = [text_of[token][layout.positions[token]] for token in taken]
            slots = slots_of_blocks(context.blocks, STATIC_BLOCK_SIZE).ravel()
            slots = slots if shape.own_blocks else np.concatenate([slots, layout.slots[taken]])
            first, last, positions = np.concatenate([context.cached_keys, context.new_keys], 1)
            for token, rank in zip(taken, context.ranks, strict=True):
                seen = list(slots[(first <= rank) & (rank <= last) & (positions <= layout.positions[token])])
                for block, newest in np.stack([plan.own.blocks, plan.own.newest], 1)[plan.own.readers == token]:
                    seen += list(slots_of_blocks(block, STATIC_BLOCK_SIZE)[: newest + 1])
                assert np.array_equal(np.sort(cache[seen]), np.sort(text_of[token][: layout.positions[token] + 1]))
        targets, sources = copies.pairs()
        cache[targets] = cache[sources]
        for sequence, _ in scheduled.to_sample:
            sequence.append(99)
        scheduler.complete(scheduled)


def digests(tokens):
    """Return a number for each prefix of the tokens."""
    return np.array(list(accumulate(tokens, lambda digest, token: hash((digest, token)), initial=1))[1:])


def test_an_aborted_rows_nan_fails_no_later_row():
    model = tiny_model()
    model.get_input_embeddings().weight[9] = torch.nan
    backend = backend_of("static", model)
    backend.allocate(4)
    engine = PlannedEngine(backend, max_sequences=4, token_budget=32)
    engine.add([poison := make_sequence([9] * 40, 1)])
    engine.step()
    engine.abort([poison])
    run_to_end(engine, [good := make_sequence(prompt_of(7), 4)])
    assert [good.tokens] == stock_tokens(tiny_model(), [(7, 4)])
    with pytest.raises(NotFinite):
        run_to_end(engine, [make_sequence([9] * 4, 1)])
