"""The body of a request to `/v1/embeddings`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from warmbatch.formats.bodies.base import MAX_SAMPLES, Body, as_prompts
from warmbatch.formats.bodies.fields import (
    Count,
)
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Embedding, Request


class EmbeddingBody(Body):
    input: Any
    dimensions: Annotated[Count, Field(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    prompt_name: str | None = None
    prompt_prefix: str | None = None
    add_special_tokens: bool = True
    truncation_side: Literal["left", "right"] = "right"

    def request(self, default_seed: int) -> Request:
        prompts = as_prompts(self.input, "input")
        if "" in prompts or len(prompts) > MAX_SAMPLES:
            raise BadRequest(f"`input` may hold up to {MAX_SAMPLES:,} texts, and no empty one.", "input")
        if None not in (self.prompt_name, self.prompt_prefix):
            raise BadRequest("`prompt_name` and `prompt_prefix` cannot be combined; leave one out.", "prompt_name")
        embedding = Embedding(
            dimensions=self.dimensions,
            as_base64=self.encoding_format == "base64",
            prompt_name=self.prompt_name,
            prompt_prefix=self.prompt_prefix,
        )
        return Request(prompts, seed=0, encoding=self._encoding(), embedding=embedding)
