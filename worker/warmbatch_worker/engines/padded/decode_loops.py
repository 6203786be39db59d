"""What happens inside one call of `generate()`, for each way of decoding. A loop pauses after every token."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from warmbatch_worker.engines.base import Score, Sequence
from warmbatch_worker.engines.padded.batching import PaddedBatch
from warmbatch_worker.engines.padded.generator import HfGenerator
from warmbatch_worker.engines.sampler import (
    SampleTokens,
    has_logit_processing,
    is_plain_greedy,
    process_logits,
    sample_next,
)
from warmbatch_worker.errors import not_finite


class LoopHost(Protocol):
    """What a decode loop asks of its engine."""

    generator: HfGenerator
    sample_tokens: SampleTokens
    forced_words: list[list[int]]

    def is_active(self, sequence: Sequence) -> bool: ...

    def pause(self) -> None: ...

    def should_regroup(self, batch: PaddedBatch, active: list[Sequence], empty_steps: int) -> bool: ...

    def siblings(self, sequence: Sequence) -> list[Sequence]:
        """Return the further samples of the sequence's prompt, which one search answers together."""


class DecodeLoop(ABC):
    """Runs one batch through `generate()`, as its hooks."""

    def __init__(self, host: LoopHost, batch: PaddedBatch) -> None:
        self._host = host
        self._batch = batch
        self._generator = host.generator
        self._sequences = batch.sequences
        self._start = host.generator.answer_start(batch.shape)
        self._steps = 0

    @property
    def is_done(self) -> bool:
        return not self._active_rows()

    def run(self) -> None:
        self._generate()

    @abstractmethod
    def choose(self, tokens: Tensor, logits: Tensor) -> Tensor:
        """Act as the logits processor: return the scores from which `generate()` takes the next tokens."""

    def options(self) -> dict[str, Any]:
        return {}

    def _generate(self) -> Tensor:
        prompts = [sequence.prompt + sequence.tokens for sequence in self._sequences]
        return self._generator.generate(prompts, self._batch.shape, self)

    def _active_rows(self) -> list[int]:
        return [row for row, sequence in enumerate(self._sequences) if self._host.is_active(sequence)]

    def _end_step(self) -> None:
        self._steps += 1
        if not self.is_done:
            self._host.pause()


class SamplingLoop(DecodeLoop):
    """Samples each row by its own parameters and random stream, and leaves `generate()` only that token to pick."""

    _empty_steps = 0
    _should_regroup = False

    @property
    def is_done(self) -> bool:
        return self._should_regroup or not self._active_rows()

    def choose(self, tokens: Tensor, logits: Tensor) -> Tensor:
        rows = self._active_rows()
        sequences = [self._sequences[row] for row in rows]
        likeliest = _likeliest(logits, rows)
        if all(map(is_plain_greedy, sequences)):  # Then the logits need not leave the device.
            for row, sequence in zip(rows, sequences, strict=True):
                sequence.append(likeliest[row])
        else:
            sample_next(self._host.sample_tokens, _workable(logits)[rows], sequences)
        for row, sequence in zip(rows, sequences, strict=True):
            likeliest[row] = sequence.tokens[-1] if sequence.tokens else 0
        self._empty_steps += len(logits) - len(rows)
        active = [sequence for sequence in sequences if not sequence.finished]
        self._should_regroup = bool(active) and self._host.should_regroup(self._batch, active, self._empty_steps)
        self._end_step()
        return _only(logits, likeliest)


class StreamedLoop(DecodeLoop):
    """Reads the tokens that `generate()` chose. It acts as the streamer, whose first call brings the prompt."""

    _has_prompt = False

    def put(self, tokens: Tensor) -> None:
        if self._has_prompt:
            for sequence, own in zip(
                self._sequences, tokens.reshape(self._batch.shape.rows, -1).tolist(), strict=False
            ):
                for token in own:
                    if self._host.is_active(sequence):
                        self._accept(sequence, token)
            self._end_step()
        self._has_prompt = True

    def end(self) -> None:
        pass

    def _accept(self, sequence: Sequence, token: int) -> None:
        for each in (sequence, *self._host.siblings(sequence)):
            each.append(token)


class ContrastiveLoop(StreamedLoop):
    def options(self) -> dict[str, Any]:
        decoding = self._generator.decoding
        return {"streamer": self, "penalty_alpha": decoding.penalty_alpha, "top_k": decoding.contrastive_top_k}

    def choose(self, tokens: Tensor, logits: Tensor) -> Tensor:
        rows = self._active_rows()
        _likeliest(logits, rows)
        return _processed(logits, {row: self._sequences[row] for row in rows})


class AssistedLoop(StreamedLoop):
    """A sampled token depends only on the seed, the position and the logits, so the assistant changes none."""

    def __init__(self, host: LoopHost, batch: PaddedBatch) -> None:
        super().__init__(host, batch)
        self._earlier = list(batch.sequences[0].tokens)
        self._trials: dict[int, Sequence] = {}  # By position. The model samples after the assistant.

    def options(self) -> dict[str, Any]:
        return {"streamer": self, "assistant_model": self._generator.assistant}

    def choose(self, tokens: Tensor, logits: Tensor) -> Tensor:
        _likeliest(logits, [0])
        trial = _with_answer(self._sequences[0], self._earlier + tokens[0, self._start :].tolist())
        self._trials[len(trial.tokens)] = trial
        sample_next(self._host.sample_tokens, _workable(logits), [trial])
        return _only(logits, trial.tokens[-1:] or [0])

    def _accept(self, sequence: Sequence, token: int) -> None:
        trial = self._trials[len(sequence.tokens)]
        score: Score | None = trial.scores[-1] if trial.scores else None
        sequence.failure = trial.failure
        if not sequence.failure:
            sequence.append(token, score)


class BeamSearchLoop(DecodeLoop):
    """Runs a beam search, and applies stop strings to the finished beams. Its rows share their limit and end tokens."""

    def __init__(self, host: LoopHost, batch: PaddedBatch) -> None:
        super().__init__(host, batch)
        self._choices = 1 + max(len(host.siblings(sequence)) for sequence in batch.sequences)

    @property
    def is_done(self) -> bool:
        return self._steps >= self._sequences[0].params.max_tokens or not self._active_rows()

    def options(self) -> dict[str, Any]:
        decoding = self._generator.decoding
        forced = self._host.forced_words
        # A search for forced words needs some end token, so a row without any gets one that cannot come.
        no_end = [self._generator.model.config.vocab_size] if forced else None
        options: dict[str, Any] = {
            "num_beams": decoding.num_beams,
            "num_return_sequences": self._choices,
            "length_penalty": decoding.length_penalty,
            "eos_token_id": sorted(self._sequences[0].params.end_tokens) or no_end,
        }
        if forced:
            options["force_words_ids"] = forced
        return options

    def choose(self, tokens: Tensor, logits: Tensor) -> Tensor:
        beams = self._generator.decoding.num_beams
        beam_rows = {row * beams + beam: self._sequences[row] for row in self._active_rows() for beam in range(beams)}
        _likeliest(logits, list(beam_rows))
        if any(map(has_logit_processing, beam_rows.values())):
            answers = tokens.cpu()[:, self._start : self._start + self._steps].tolist()
            logits = _processed(
                logits, {row: _with_answer(sequence, answers[row]) for row, sequence in beam_rows.items()}
            )
        self._end_step()
        return self._generator.merge_end_tokens(logits, self._sequences[0].params.end_tokens)

    def run(self) -> None:
        answers = self._generate().cpu()[:, self._start :].tolist()
        for row in self._active_rows():
            for rank, sequence in enumerate([self._sequences[row], *self._host.siblings(self._sequences[row])]):
                tokens = iter(answers[row * self._choices + rank])
                while not sequence.finished:
                    # Some searches drop the end token of the longest answer.
                    sequence.append(next(tokens, min(sequence.params.end_tokens, default=0)))


def _likeliest(logits: Tensor, rows: list[int]) -> list[int]:
    """Return every row's likeliest token. Raise `NotFinite` if one of the given rows has no finite maximum."""
    largest, tokens = logits.max(-1)
    if not largest.cpu()[rows].isfinite().all():
        raise not_finite()
    return list(tokens.tolist())


def _workable(logits: Tensor) -> Tensor:
    """Return a copy to pick rows from. On Gaudi it is on the host, as each new selection would be a new graph."""
    return logits.to("cpu" if logits.device.type == "hpu" else logits.device, torch.float32, copy=True)


def _processed(logits: Tensor, sequences: dict[int, Sequence]) -> Tensor:
    if not any(map(has_logit_processing, sequences.values())):
        return logits
    copy = _workable(logits)
    for row, sequence in sequences.items():
        process_logits(copy, row, sequence)
    return copy.to(logits.device, logits.dtype)


def _only(logits: Tensor, tokens: list[int]) -> Tensor:
    """Return scores that leave each row no token but the given one."""
    return torch.full_like(logits, -torch.inf).scatter(1, torch.tensor(tokens)[:, None].to(logits.device), 0.0)


def _with_answer(sequence: Sequence, tokens: list[int]) -> Sequence:
    return Sequence(sequence.prompt, sequence.params, sequence.seed, tokens=tokens)


LoopKind = Callable[[LoopHost, PaddedBatch], DecodeLoop]
