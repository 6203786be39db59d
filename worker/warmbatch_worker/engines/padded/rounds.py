"""What happens inside one call of `generate()`, for each way of decoding. A round pauses after every token."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from warmbatch_worker.engines.base import Sample, Score
from warmbatch_worker.engines.padded.batching import Batch
from warmbatch_worker.engines.padded.generator import Generator
from warmbatch_worker.engines.sampler import DrawTokens, adjust, is_adjusted, is_plain_greedy, sample_next
from warmbatch_worker.errors import not_finite


class Host(Protocol):
    generator: Generator
    draw: DrawTokens
    forced_words: list[list[int]]

    def is_live(self, sample: Sample) -> bool: ...

    def pause(self) -> None: ...

    def should_regroup(self, batch: Batch, live: list[Sample], empty_steps: int) -> bool: ...

    def followers(self, sample: Sample) -> list[Sample]:
        """The further choices of its prompt, which one search answers together."""


class Round:
    def __init__(self, host: Host, batch: Batch) -> None:
        self._host, self._batch, self._generator = host, batch, host.generator
        self._samples, self._start = batch.samples, host.generator.answer_start(batch.shape)
        self._steps = 0

    @property
    def is_done(self) -> bool:
        return not self._live_rows()

    def run(self) -> None:
        self._generate()

    def choose(self, tokens: Tensor, logits: Tensor) -> Tensor:
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        return {}

    def _generate(self) -> Tensor:
        return self._generator.generate([[*s.prompt, *s.tokens] for s in self._samples], self._batch.shape, self)

    def _live_rows(self) -> list[int]:
        return [row for row, sample in enumerate(self._samples) if self._host.is_live(sample)]

    def _end_step(self) -> None:
        self._steps += 1
        if not self.is_done:
            self._host.pause()


class Sampling(Round):
    """Each row by its own settings and random stream. `generate()` is left to pick the one token that we leave it."""

    _empty_steps = 0
    _is_cut = False

    @property
    def is_done(self) -> bool:
        return self._is_cut or not self._live_rows()

    def choose(self, tokens: Tensor, logits: Tensor) -> Tensor:
        rows = self._live_rows()
        samples, likeliest = [self._samples[row] for row in rows], _likeliest(logits, rows)
        if all(map(is_plain_greedy, samples)):  # Then the logits need not leave the device.
            for row, sample in zip(rows, samples, strict=True):
                sample.append(likeliest[row])
        else:
            sample_next(self._host.draw, _workable(logits)[rows], samples)
        for row, sample in zip(rows, samples, strict=True):
            likeliest[row] = sample.tokens[-1] if sample.tokens else 0
        self._empty_steps += len(logits) - len(rows)
        live = [sample for sample in samples if not sample.finished]
        self._is_cut = bool(live) and self._host.should_regroup(self._batch, live, self._empty_steps)
        self._end_step()
        return _only(logits, likeliest)


class Streamed(Round):
    """For where `generate()` has the last word. This is its streamer, whose first call brings the prompt."""

    _has_prompt = False

    def put(self, tokens: Tensor) -> None:
        if self._has_prompt:
            for sample, own in zip(self._samples, tokens.reshape(self._batch.shape.rows, -1).tolist(), strict=False):
                for token in own:
                    if self._host.is_live(sample):
                        self._accept(sample, token)
            self._end_step()
        self._has_prompt = True

    def end(self) -> None:
        pass

    def _accept(self, sample: Sample, token: int) -> None:
        for each in (sample, *self._host.followers(sample)):
            each.append(token)


class Contrastive(Streamed):
    def options(self) -> dict[str, Any]:
        decoding = self._generator.decoding
        return {"streamer": self, "penalty_alpha": decoding.penalty_alpha, "top_k": decoding.contrastive_top_k}

    def choose(self, tokens: Tensor, logits: Tensor) -> Tensor:
        _likeliest(logits, rows := self._live_rows())
        return _adjusted(logits, {row: self._samples[row] for row in rows})


class Assisted(Streamed):
    """A draw depends only on the seed, the position and the logits. So the assistant changes no token."""

    def __init__(self, host: Host, batch: Batch) -> None:
        super().__init__(host, batch)
        self._earlier = list(batch.samples[0].tokens)
        self._drawn: dict[int, Sample] = {}  # By position. The model's draw comes after the assistant's.

    def options(self) -> dict[str, Any]:
        return {"streamer": self, "assistant_model": self._generator.assistant}

    def choose(self, tokens: Tensor, logits: Tensor) -> Tensor:
        _likeliest(logits, [0])
        trial = _with_answer(self._samples[0], self._earlier + tokens[0, self._start :].tolist())
        self._drawn[len(trial.tokens)] = trial
        sample_next(self._host.draw, _workable(logits), [trial])
        return _only(logits, trial.tokens[-1:] or [0])

    def _accept(self, sample: Sample, token: int) -> None:
        trial = self._drawn[len(sample.tokens)]
        score: Score | None = trial.scores[-1] if trial.scores else None
        sample.failure = trial.failure
        if not sample.failure:
            sample.append(token, score)


class Beams(Round):
    """The rows of a batch share their limit and their end tokens. Stop strings are applied to the finished beams."""

    def __init__(self, host: Host, batch: Batch) -> None:
        super().__init__(host, batch)
        self._choices = 1 + max(len(host.followers(sample)) for sample in batch.samples)

    @property
    def is_done(self) -> bool:
        return self._steps >= self._samples[0].rules.max_tokens or not self._live_rows()

    def options(self) -> dict[str, Any]:
        decoding, forced = self._generator.decoding, self._host.forced_words
        # A search for forced words needs some end token, so a row without any gets one that cannot come.
        no_end = [self._generator.model.config.vocab_size] if forced else None
        return {
            "num_beams": decoding.num_beams,
            "num_return_sequences": self._choices,
            "length_penalty": decoding.length_penalty,
            "eos_token_id": sorted(self._samples[0].rules.end_tokens) or no_end,
            **({"force_words_ids": forced} if forced else {}),
        }

    def choose(self, tokens: Tensor, logits: Tensor) -> Tensor:
        beams = self._generator.decoding.num_beams
        lanes = {row * beams + beam: self._samples[row] for row in self._live_rows() for beam in range(beams)}
        _likeliest(logits, list(lanes))
        if any(map(is_adjusted, lanes.values())):
            answers = tokens.cpu()[:, self._start : self._start + self._steps].tolist()
            logits = _adjusted(logits, {lane: _with_answer(sample, answers[lane]) for lane, sample in lanes.items()})
        self._end_step()
        return self._generator.merge_end_tokens(logits, self._samples[0].rules.end_tokens)

    def run(self) -> None:
        answers = self._generate().cpu()[:, self._start :].tolist()
        for row in self._live_rows():
            for rank, sample in enumerate([self._samples[row], *self._host.followers(self._samples[row])]):
                tokens = iter(answers[row * self._choices + rank])
                while not sample.finished:
                    # Some searches drop the end token of the longest answer.
                    sample.append(next(tokens, min(sample.rules.end_tokens, default=0)))


def _likeliest(logits: Tensor, rows: list[int]) -> list[int]:
    """Of every row, having checked those that matter."""
    largest, tokens = logits.max(-1)
    if not largest.cpu()[rows].isfinite().all():
        raise not_finite()
    return list(tokens.tolist())


def _workable(logits: Tensor) -> Tensor:
    """A copy to pick rows from. On Gaudi each new selection would be a new graph, so there it goes to the host."""
    return logits.to("cpu" if logits.device.type == "hpu" else logits.device, torch.float32, copy=True)


def _adjusted(logits: Tensor, samples: dict[int, Sample]) -> Tensor:
    if not any(map(is_adjusted, samples.values())):
        return logits
    copy = _workable(logits)
    for row, sample in samples.items():
        adjust(copy, row, sample)
    return copy.to(logits.device, logits.dtype)


def _only(logits: Tensor, tokens: list[int]) -> Tensor:
    return torch.full_like(logits, -torch.inf).scatter(1, torch.tensor(tokens)[:, None].to(logits.device), 0.0)


def _with_answer(sample: Sample, tokens: list[int]) -> Sample:
    return Sample(sample.prompt, sample.rules, sample.seed, tokens=tokens)


RoundKind = Callable[[Host, Batch], Round]
