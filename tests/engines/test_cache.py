import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from warmbatch_worker.engines.planned.cache import BlockCache

pytestmark = pytest.mark.main_environment_only

BLOCKS = 12
tokens = st.lists(st.integers(0, 2), min_size=1, max_size=10)
salts = st.sampled_from(["", "salt"])


class CacheMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cache = BlockCache(BLOCKS, 3)
        self.live = []
        self.content = {}

    def held(self):
        return {block for prompt in self.live for block in prompt.blocks}

    @rule(salt=salts, tokens=tokens)
    def start(self, salt, tokens):
        needed = self.cache.blocks_for(len(tokens))
        assert self.cache.make_room(needed) == (needed <= BLOCKS - len(self.held()))
        if self.cache.free_blocks >= needed:
            blocks = self.cache.allocate(needed)
            assert not self.held() & set(blocks)
            self.content |= {block: (salt, tokens[3 * at : 3 * at + 3]) for at, block in enumerate(blocks)}
            self.live.append(self.cache.remember(salt, tokens, blocks))

    @precondition(lambda self: self.live)
    @rule(choice=st.integers(0, 99))
    def finish(self, choice):
        prompt = self.live.pop(choice % len(self.live))
        self.cache.release(prompt.blocks)
        self.cache.retire(prompt)

    @rule(salt=salts, tokens=tokens)
    def match(self, salt, tokens):
        length, blocks, _ = self.cache.longest_match(salt, tokens, len(tokens))
        assert all(self.content[block][0] == salt for block in blocks)
        assert [token for block in blocks for token in self.content[block][1]][:length] == tokens[:length]
        longer = [(prompt.salt, prompt.tokens[: length + 1]) for prompt in self.live]
        assert length == len(tokens) or (salt, tokens[: length + 1]) not in longer

    @invariant()
    def held_blocks_are_not_free(self):
        assert self.cache.free_blocks <= BLOCKS - len(self.held())


TestCache = CacheMachine.TestCase
TestCache.settings = settings(max_examples=100, stateful_step_count=30)


def test_finished_prompts_do_not_fill_a_large_cache():
    cache = BlockCache(10_000, 4)
    for number in range(3000):
        prompt = cache.remember("", [number], blocks := cache.allocate(1))
        cache.release(blocks)
        cache.retire(prompt)
    assert cache.free_blocks > 9500
