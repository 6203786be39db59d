"""The body of a request to `/v1/completions`."""

from typing import Any

from warmbatch.formats.bodies.base import TextBody, as_prompts
from warmbatch.formats.bodies.fields import (
    Alternatives,
    Count,
    Samples,
)
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Reporting, Request, Stopping


class CompletionBody(TextBody):
    prompt: Any
    max_tokens: Count | None = 16
    add_special_tokens: bool = True
    best_of: Samples | None = None
    echo: bool = False
    logprobs: Alternatives | None = None

    def request(self, default_seed: int) -> Request:
        if self.best_of and self.best_of < self.n:
            raise BadRequest("`best_of` must not be below `n`.", "best_of")
        echoed = self.logprobs if self.echo else None
        if None not in (echoed, self.prompt_logprobs) and echoed != self.prompt_logprobs:
            raise BadRequest("With `echo`, `prompt_logprobs` must equal `logprobs`.", "prompt_logprobs")
        reporting = self._part(Reporting)
        return self._request(as_prompts(self.prompt), default_seed, self._part(Stopping), reporting, self.best_of)
