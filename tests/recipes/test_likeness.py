import random
import string

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmbatch.recipes.steps.similarity import Banded, Cosine, exact_prints, minhash_prints, vector_prints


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
    within = Banded(minhash_prints(originals + changed), threshold).repeats()
    across = np.isin(np.arange(1500), Banded(minhash_prints(changed), threshold).like(minhash_prints(originals)))
    assert (within[:1500].any(), (within[1500:] == across).all()) == (False, True)
    assert across[truth > threshold + 0.08].mean() > 0.97
    assert across[truth < threshold - 0.1].mean() < 0.01


def test_a_shared_preamble_hides_no_repeat():
    chance = random.Random(1)
    preamble = letters(chance, 200)
    texts = [preamble + letters(chance, 100) for _ in range(3000)]
    repeats = Banded(minhash_prints(texts + [text[:-3] for text in texts[-200:]]), 0.8).repeats()
    assert (repeats[:3000].sum(), repeats[3000:].sum()) == (0, 200)


@given(st.lists(st.text("ab", max_size=7), min_size=1))
def test_equal_texts_always_meet(texts):
    repeated = [text in texts[:at] for at, text in enumerate(texts)]
    assert list(Banded(exact_prints(texts), 1).repeats()) == repeated
    assert Banded(minhash_prints(texts), 0.8).repeats()[repeated].all()
    assert (minhash_prints(texts)[-1] == minhash_prints(texts[-1:])[0]).all()


def test_cosines_across_blocks():
    vectors = np.random.default_rng(0).normal(size=(5000, 64)).astype("<f4")
    vectors[[7, 4999]] = vectors[3] * 2, vectors[2500]
    prints = vector_prints(vector.tobytes() for vector in vectors)
    assert list(np.flatnonzero(Cosine(prints, 1).repeats())) == [7, 4999]
    assert list(Cosine(prints[2000:], 0.9).like(prints[:2501])) == [*range(501), 2999]
