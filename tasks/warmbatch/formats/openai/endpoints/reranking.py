"""vLLM's endpoints `/v1/score` and `/v1/rerank`."""

from warmbatch.formats.bodies.reranking import RerankBody, ScoreBody
from warmbatch.formats.openai.endpoints.base import Endpoint, FirstAnswer, Json, Origin
from warmbatch.formats.row import Row
from warmbatch_worker.request import Request
from warmbatch_worker.result import Success


class _CrossEncoderEndpoint(Endpoint):
    def first_answer(self, result: Success) -> FirstAnswer:
        return FirstAnswer(text=None, finish_reason="stop", score=result.answers[0].score)


class ScoreEndpoint(_CrossEncoderEndpoint):
    url = "/v1/score"
    body = ScoreBody

    def is_endpoint_of(self, row: Row, request: Request) -> bool:
        return request.reranking is not None and request.reranking.top_n is None

    def response(self, row: Row, request: Request, result: Success, origin: Origin) -> Json:
        scores = (answer.score for answer in result.answers)
        return {
            "id": f"score-{origin.id_of(row)}",
            "object": "list",
            "created": origin.created,
            "model": origin.model,
            "data": [{"index": index, "object": "score", "score": score} for index, score in enumerate(scores)],
            "usage": _usage(result) | {"completion_tokens": 0},
        }


class RerankEndpoint(_CrossEncoderEndpoint):
    url = "/v1/rerank"
    body = RerankBody

    def is_endpoint_of(self, row: Row, request: Request) -> bool:
        return request.reranking is not None and request.reranking.top_n is not None

    def response(self, row: Row, request: Request, result: Success, origin: Origin) -> Json:
        assert request.reranking
        results: list[Json] = [
            {"index": index, "document": {"text": document}, "relevance_score": answer.score}
            for index, (document, answer) in enumerate(zip(request.prompts, result.answers, strict=True))
        ]
        results.sort(key=lambda each: -each["relevance_score"])
        return {
            "id": f"rerank-{origin.id_of(row)}",
            "model": origin.model,
            "usage": _usage(result),
            "results": results[: request.reranking.top_n or None],
        }


def _usage(result: Success) -> Json:
    return {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens}
