"""The counts of rows and tokens that are kept for a chunk, a shard and a job."""

from dataclasses import dataclass, fields

from warmbatch_worker.result import Failure, RequestResult


@dataclass
class Counters:
    succeeded: int = 0
    failed: int = 0
    cut_off: int = 0
    prompt_tokens: int = 0
    prompt_computed: int = 0
    completion_tokens: int = 0
    first_token_seconds: float = 0.0
    truncated: int = 0
    reasoning_tokens: int = 0
    drafted: int = 0
    accepted: int = 0

    @property
    def rows(self) -> int:
        return self.succeeded + self.failed

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def count(self, result: RequestResult) -> None:
        if isinstance(result, Failure):
            self.failed += 1
            return
        self.succeeded += 1
        if result.cut_off_at is not None:
            self.cut_off += 1
        self.truncated += result.truncated
        self.prompt_tokens += result.prompt_tokens
        self.prompt_computed += result.prompt_computed
        self.completion_tokens += result.completion_tokens
        self.reasoning_tokens += result.reasoning_tokens
        self.drafted += result.drafted
        self.accepted += result.accepted
        self.first_token_seconds += result.first_token_seconds

    def __add__(self, other: "Counters") -> "Counters":
        return Counters(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))

    def __sub__(self, other: "Counters") -> "Counters":
        return Counters(*(getattr(self, field.name) - getattr(other, field.name) for field in fields(self)))
