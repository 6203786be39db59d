"""What happens inside one call of `generate()`, for each way of decoding. A loop pauses after every token."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from warmbatch_worker.engines.base import Score, Sequence
from warmbatch_worker.engines.padded.batching import PaddedBatch
from warmbatch_worker.engines.padded.generator import Choice, HfGenerator
from warmbatch_worker.engines.sampler import Sampler, has_logit_processing


class LoopHost(Protocol):
    """What a decode loop asks of its engine."""

    generator: HfGenerator
    forced_words: list[list[int]]

    def sampler_for(self, logits: Tensor) -> Sampler: ...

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
    def choose(self, tokens: Tensor, logits: Tensor) -> Choice:
        """Act as the logits processor."""

    def options(self) -> dict[str, Any]:
        return {}

    def _generate(self) -> Tensor:
        prompts = [sequence.prompt + sequence.tokens for sequence in self._sequences]
        return self._generator.generate(prompts, self._batch.shape, self)

    def _active_rows(self) -> list[int]:
        return [row for row, sequence in enumerate(self._sequences) if self._host.is_active(sequence)]

    def _active_or_none(self) -> list[Sequence | None]:
        return [sequence if self._host.is_active(sequence) else None for sequence in self._sequences]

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

    def choose(self, tokens: Tensor, logits: Tensor) -> Choice:
        sequences = self._active_or_none()
        self._host.sampler_for(logits).sample(logits, sequences)
        self._empty_steps += len(logits) - len(sequences) + sequences.count(None)
        active = [sequence for sequence in sequences if sequence and not sequence.finished]
        self._should_regroup = bool(active) and self._host.should_regroup(self._batch, active, self._empty_steps)
        self._end_step()
        return _last_tokens(sequences, len(logits))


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
        return self._host.sampler_for(logits).process(logits, self._active_or_none())


class AssistedLoop(StreamedLoop):
    """A sampled token depends only on the seed, the position and the logits, so the assistant changes none."""

    def __init__(self, host: LoopHost, batch: PaddedBatch) -> None:
        super().__init__(host, batch)
        self._earlier = list(batch.sequences[0].tokens)
        self._trials: dict[int, Sequence] = {}  # By position. The model samples after the assistant.

    def options(self) -> dict[str, Any]:
        return {"streamer": self, "assistant_model": self._generator.assistant}

    def choose(self, tokens: Tensor, logits: Tensor) -> Choice:
        trial = _with_answer(self._sequences[0], self._earlier + tokens[0, self._start :].tolist())
        self._trials[len(trial.tokens)] = trial
        self._host.sampler_for(logits).sample(logits, [trial])
        return _last_tokens([trial], rows=1)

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
        beam_rows = [sequence for sequence in self._active_or_none() for _ in range(beams)]
        if any(map(has_logit_processing, filter(None, beam_rows))):
            answers = tokens.cpu()[:, self._start : self._start + self._steps].tolist()
            beam_rows = [each and _with_answer(each, answer) for each, answer in zip(beam_rows, answers, strict=False)]
        logits = self._host.sampler_for(logits).process(logits, beam_rows)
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


def _last_tokens(sequences: list[Sequence | None], rows: int) -> list[int]:
    """Return the token that each row goes on with. Any token does for a row that is empty or has failed."""
    tokens = [sequence.tokens[-1] if sequence and sequence.tokens else 0 for sequence in sequences]
    return tokens + [0] * (rows - len(tokens))


def _with_answer(sequence: Sequence, tokens: list[int]) -> Sequence:
    return Sequence(sequence.prompt, sequence.params, sequence.seed, tokens=tokens)


LoopKind = Callable[[LoopHost, PaddedBatch], DecodeLoop]
