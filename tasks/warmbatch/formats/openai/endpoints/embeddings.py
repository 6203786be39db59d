"""The endpoint `/v1/embeddings`."""

from array import array

from warmbatch.formats.bodies.embeddings import EmbeddingBody
from warmbatch.formats.openai.endpoints.base import (
    Endpoint,
    FirstAnswer,
    Json,
    Origin,
)
from warmbatch.formats.row import Row
from warmbatch_worker.request import Request
from warmbatch_worker.result import Answer, Success


class EmbeddingsEndpoint(Endpoint):
    url = "/v1/embeddings"
    body = EmbeddingBody

    def is_endpoint_of(self, row: Row, request: Request) -> bool:
        return request.embedding is not None

    def response(self, row: Row, request: Request, result: Success, origin: Origin) -> Json:
        assert request.embedding
        as_base64 = request.embedding.as_base64  # The JSON encoder writes bytes in base64.
        vectors = (answer.embedding or b"" if as_base64 else _numbers(answer) for answer in result.answers)
        return {
            "object": "list",
            "model": origin.model,
            "data": [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(vectors)],
            "usage": {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens},
        }

    def first_answer(self, result: Success) -> FirstAnswer:
        return FirstAnswer(text=None, finish_reason="stop", embedding=_numbers(result.answers[0]))


def _numbers(answer: Answer) -> list[float]:
    return array("f", answer.embedding or b"").tolist()
