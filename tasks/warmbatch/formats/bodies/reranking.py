"""The bodies of requests to vLLM's `/v1/score` and `/v1/rerank`."""

from typing import Any, ClassVar, Literal

from warmbatch.formats.bodies.base import MAX_SAMPLES, Body
from warmbatch.formats.bodies.fields import Count
from warmbatch.formats.bodies.validation import missing
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Request, Reranking


class _PairsBody(Body):
    add_special_tokens: Literal[True] = True  # Without them, nothing would separate the two texts.
    truncation_side: Literal["left", "right"] = "right"
    use_activation: bool = True
    max_tokens_per_query: Count = 0
    max_tokens_per_doc: Count = 0
    cache_salt: str = ""

    def _request(self, queries: list[str], documents: list[str], top_n: int | None) -> Request:
        reranking = Reranking(
            queries=queries,
            use_activation=self.use_activation,
            top_n=top_n,
            max_query_tokens=self.max_tokens_per_query or None,
            max_document_tokens=self.max_tokens_per_doc or None,
        )
        return Request([*documents], seed=0, cache_salt=self.cache_salt, encoding=self._encoding(), reranking=reranking)

    def _texts(self, field: str) -> list[str]:
        value = getattr(self, field)
        texts = [value] if isinstance(value, str) else value
        if not (isinstance(texts, list) and 0 < len(texts) <= MAX_SAMPLES and all(type(text) is str for text in texts)):
            raise BadRequest(f"`{field}` must be a string, or a list of 1 to {MAX_SAMPLES:,} strings.", field)
        return texts


class ScoreBody(_PairsBody):
    """vLLM has had several names for each side of the pairs, and takes them all."""

    own_names: ClassVar[dict[str, str]] = {"query": "queries"}

    queries: Any = None
    text_1: Any = None
    data_1: Any = None
    documents: Any = None
    items: Any = None
    text_2: Any = None
    data_2: Any = None

    def request(self, default_seed: int) -> Request:
        first = self._one_of("queries", "text_1", "data_1")
        second = self._one_of("documents", "items", "text_2", "data_2")
        queries = self._texts(first)
        documents = self._texts(second)
        if len(queries) not in (1, len(documents)):
            raise BadRequest(
                f"`{first}` has {len(queries):,} texts and `{second}` has {len(documents):,}; give `{first}` one text, "
                "or as many.",
                first,
            )
        return self._request(queries, documents, top_n=None)

    def _one_of(self, *names: str) -> str:
        given = [name for name in names if name in self.model_fields_set]
        if not given:
            raise missing(names[0])
        if len(given) > 1:
            raise BadRequest(f"`{given[0]}` and `{given[1]}` mean the same; leave one out.", given[1])
        return given[0]


class RerankBody(_PairsBody):
    own_names: ClassVar[dict[str, str]] = {"queries": "query", "text_1": "query", "text_2": "documents"}

    query: str
    documents: Any
    top_n: Count = 0
    return_documents: Literal[True] = True  # Cohere's and Jina's field. vLLM always returns them.

    def request(self, default_seed: int) -> Request:
        return self._request([self.query], self._texts("documents"), self.top_n)
