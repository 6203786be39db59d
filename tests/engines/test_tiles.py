"""The division of attention into tiles, for larger trees than Triton's interpreter could run."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.prefix_trees import prompt_trees, steps_for
from warmbatch_worker.engines.planned.layout import StepLayout
from warmbatch_worker.engines.planned.step import BLOCK_SIZE
from warmbatch_worker.engines.planned.triton_backend.inputs import StepInputs
from warmbatch_worker.engines.planned.triton_backend.tiles import Run, Tile, plan_tiles

pytestmark = pytest.mark.main_environment_only


def visits(step, tile_tokens):
    """Yield each block that a tile reads, in order, with the number of its keys and the tokens that may see it."""
    layout = StepLayout.of(step, BLOCK_SIZE)
    plan = plan_tiles(step.spans, layout, tile_tokens)
    for tile in map(Tile._make, [*plan.wide, *plan.narrow]):
        members = plan.members[tile.first_member : tile.end_member]
        assert len(members) <= tile_tokens
        for run in map(Run._make, plan.runs[tile.first_run : tile.end_run]):
            for first in range(run.start, run.stop, BLOCK_SIZE):
                block = layout.tables.flat[run.table + first // BLOCK_SIZE]
                yield block, range(first, min(first + BLOCK_SIZE, run.stop)), members[run.first_member : run.end_member]


@settings(max_examples=60)
@given(
    prompts=prompt_trees(most=24, longest=400),
    tile_tokens=st.sampled_from([1, 2, 7, 32]),
    budget=st.sampled_from([33, 100, 1000]),
    rows=st.sampled_from([3, 24]),
)
def test_each_token_meets_each_of_its_keys_once_and_in_order(prompts, tile_tokens, budget, rows):
    inputs = StepInputs(tokens=budget, rows=rows, context=403, tile_tokens=tile_tokens, device="cpu")
    for step, _ in steps_for(prompts, blocks=200, budget=budget, rows=rows):
        inputs.upload(step)  # It would raise if a part had too little room.
        layout = StepLayout.of(step, BLOCK_SIZE)
        seen = [0] * len(step.tokens)
        for block, positions, tokens in visits(step, tile_tokens):
            for token in tokens:
                if positions.start <= layout.positions[token]:
                    assert positions.start == seen[token]
                    assert block == layout.tables[layout.spans[token], positions.start // BLOCK_SIZE]
                    seen[token] = min(positions.stop, layout.positions[token] + 1)
        assert seen == (layout.positions + 1).tolist()


def reads_while_decoding(prompts, tile_tokens):
    *_, (step, _) = steps_for(prompts, blocks=400, budget=10**5, rows=len(prompts))
    assert len(step.tokens) == len(prompts)
    return Counter(Counter(block for block, _, _ in visits(step, tile_tokens)).values())


def test_every_level_of_a_tree_is_read_once_for_a_tile():
    prompts = [
        [0] * 128 + [document] * 192 + [question] * 64 + [sample]
        for document in range(2)
        for question in range(4)
        for sample in range(4)
    ]
    assert reads_while_decoding(prompts, tile_tokens=32) == {1: 2 + 2 * 3 + 8 + 32}
    assert reads_while_decoding(prompts, tile_tokens=16) == {2: 2, 1: 2 * 3 + 8 + 32}


def test_long_branches_of_a_short_prefix_get_tiles_of_their_own():
    prompts = [[0] * 64 + [document] * 640 + [sample] for document in range(4) for sample in range(2)]
    assert reads_while_decoding(prompts, tile_tokens=32) == {4: 1, 1: 4 * 10 + 8}
