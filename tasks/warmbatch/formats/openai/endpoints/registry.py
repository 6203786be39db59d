"""Lists the endpoints that a Batch file's rows may name."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from warmbatch.formats.openai.endpoints.base import Endpoint
from warmbatch.formats.openai.endpoints.chat import ChatEndpoint
from warmbatch.formats.openai.endpoints.completions import CompletionsEndpoint
from warmbatch.formats.openai.endpoints.embeddings import EmbeddingsEndpoint
from warmbatch.formats.openai.endpoints.reranking import RerankEndpoint, ScoreEndpoint
from warmbatch.formats.openai.endpoints.responses import ResponsesEndpoint
from warmbatch.formats.row import Row

ENDPOINTS: dict[str, Endpoint] = {
    endpoint.url: endpoint
    for endpoint in (
        ChatEndpoint(),
        CompletionsEndpoint(),
        EmbeddingsEndpoint(),
        ResponsesEndpoint(),
        ScoreEndpoint(),
        RerankEndpoint(),
    )
}

# Azure writes an endpoint without `/v1`, or below `/openai` with a deployment and a version of its API.
# vLLM also has Cohere's `/v2/rerank`.
_ANY_SPELLING = re.compile(
    r"/?(?:openai/)?(?:v1/|v2/(?=rerank)|deployments/[^/?]+/)?(?P<path>[a-z/]+?)/?(?:\?api-version=[\w.-]+)?"
)


def canonical_url(url: Any) -> Any:
    """Return OpenAI's spelling of an endpoint's url. Any other value is returned as it is."""
    match = _ANY_SPELLING.fullmatch(url) if isinstance(url, str) else None
    canonical = match and f"/v1/{match['path']}"
    return canonical if canonical in ENDPOINTS else url


def _known_url(url: str) -> str:
    canonical: str = canonical_url(url)
    if canonical not in ENDPOINTS:
        raise ValueError(f"should be one of {', '.join(ENDPOINTS)}")
    return canonical


EndpointUrl = Annotated[str, AfterValidator(_known_url), Field(json_schema_extra={"enum": [*ENDPOINTS]})]


def endpoint_of_row(row: Row) -> Endpoint:
    """Return the one endpoint that recognizes a row with a request."""
    assert row.request
    (endpoint,) = (each for each in ENDPOINTS.values() if each.is_endpoint_of(row, row.request))
    return endpoint
