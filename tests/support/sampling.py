"""Random rows and logits, on which the samplers for cards are compared with the host's."""

import random
from dataclasses import dataclass

import numpy as np
import torch

from warmbatch_worker.engines.base import SamplingParams, Sequence
from warmbatch_worker.engines.planned.cpu.backend import sample_with_kernel
from warmbatch_worker.engines.sampler import HostSampler
from warmbatch_worker.request import Sampling

HOST = HostSampler(sample_with_kernel)
ROWS = 8


@dataclass
class RandomGrammar:
    """Allows a share of the tokens, and others after each token."""

    vocabulary: int
    share: float
    seed: int
    is_masking = True
    is_complete = False
    failure = None

    def token_mask(self):
        return np.random.default_rng(self.seed).random(self.vocabulary) < self.share

    def accept_token(self, token):
        self.seed += 1 + token


def random_sequence(choices, vocabulary):
    def tokens(count):
        return choices.choices(range(vocabulary), k=count)

    options = {
        "top_k": choices.choice([1, 5, 128, 129, vocabulary, 10**12]),
        "top_p": choices.choice([0.0, 0.3, 0.9]),
        "min_p": choices.choice([0.01, 0.3, 1.0]),
        "frequency_penalty": choices.uniform(-2, 2),
        "presence_penalty": choices.uniform(-2, 2),
        "repetition_penalty": choices.choice([0.5, 1.3, 1e300]),
        "logit_bias": {token: choices.uniform(-9, 9) for token in tokens(choices.choice([1, 40]))},
        "allowed_token_ids": tokens(choices.choice([1, 3, vocabulary])),
    }
    chosen = {name: value for name, value in options.items() if choices.random() < 0.3}
    params = SamplingParams(
        Sampling(temperature=choices.choice([0.0, 0.01, 0.7, 1.0, 3.0]), **chosen),
        max_tokens=50,
        min_tokens=choices.choice([0, 0, 3]),
        end_tokens=frozenset(tokens(vocabulary // 10)),
        banned_sequences=choices.choice([(), (), tuple(tokens(1 + each % 2) for each in range(30))]),
        logprobs=choices.choice([None, None, 0, 3, 20]),
    )
    grammar = RandomGrammar(vocabulary, choices.choice([0.02, 0.5]), choices.randrange(99))
    return Sequence(
        prompt=tokens(choices.choice([9, 100, 5000])),
        params=params,
        seed=choices.randrange(2**63),
        prompt_logprobs=choices.choice([0, 2, 20]),
        grammar_state=grammar if choices.random() < 0.2 else None,
    )


def random_batch(seed, vocabulary):
    """Return sequences with padding among them and after them."""
    choices = random.Random(seed)
    count = choices.randint(1, ROWS - 1)
    return [random_sequence(choices, vocabulary) if row != 2 else None for row in range(count)]


def random_logits(seed, vocabulary, dtype=torch.float32):
    logits = 3 * torch.randn(ROWS, vocabulary, generator=torch.Generator().manual_seed(seed))
    logits[[2, -1]] = torch.nan  # Padding may hold anything.
    return logits.to(dtype)


def unfinished(sequences):
    return [one if one and not one.finished else None for one in sequences]
