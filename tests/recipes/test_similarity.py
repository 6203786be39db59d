import random
import string

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmbatch.recipes.steps.dedupe.similarity import (
    CosineIndex,
    LshIndex,
    exact_signatures,
    minhash_signatures,
    vector_signatures,
)


def jaccard(one, other):
    one, other = ({text[at : at + 5] for at in range(len(text) - 4)} for text in (one, other))
    return len(one & other) / len(one | other)


def letters(chance, count):
    return "".join(chance.choices(string.ascii_lowercase + "語", k=count))


@pytest.mark.parametrize("threshold", [0.5, 0.8, 0.9])
def test_minhash_follows_the_true_similarity(threshold):
    chance = random.Random(0)
    originals = [letters(chance, 300) for _ in range(1500)]
    changed = [text[: (keep := chance.randint(120, 300))] + letters(chance, 300 - keep) for text in originals]
    truth = np.array([jaccard(*pair) for pair in zip(originals, changed, strict=True)])
    within = LshIndex(minhash_signatures(originals + changed), threshold).repeats()
    across = np.isin(
        np.arange(1500), LshIndex(minhash_signatures(changed), threshold).like(minhash_signatures(originals))
    )
    assert (within[:1500].any(), (within[1500:] == across).all()) == (False, True)
    assert across[truth > threshold + 0.08].mean() > 0.97
    assert across[truth < threshold - 0.1].mean() < 0.01


def test_a_shared_preamble_hides_no_repeat():
    chance = random.Random(1)
    preamble = letters(chance, 200)
    texts = [preamble + letters(chance, 100) for _ in range(3000)]
    repeats = LshIndex(minhash_signatures(texts + [text[:-3] for text in texts[-200:]]), 0.8).repeats()
    assert (repeats[:3000].sum(), repeats[3000:].sum()) == (0, 200)


@given(st.lists(st.text("ab", max_size=7), min_size=1))
def test_equal_texts_always_meet(texts):
    repeated = [text in texts[:at] for at, text in enumerate(texts)]
    assert list(LshIndex(exact_signatures(texts), 1).repeats()) == repeated
    assert LshIndex(minhash_signatures(texts), 0.8).repeats()[repeated].all()
    assert (minhash_signatures(texts)[-1] == minhash_signatures(texts[-1:])[0]).all()


def test_cosines_across_blocks():
    vectors = np.random.default_rng(0).normal(size=(5000, 64)).astype("<f4")
    vectors[[7, 4999]] = vectors[3] * 2, vectors[2500]
    prints = vector_signatures(vector.tobytes() for vector in vectors)
    assert list(np.flatnonzero(CosineIndex(prints, 1).repeats())) == [7, 4999]
    assert list(CosineIndex(prints[2000:], 0.9).like(prints[:2501])) == [*range(501), 2999]
