"""Replies made of our own records, which FastAPI neither encodes nor describes."""

from typing import Any

import msgspec
from starlette.responses import Response

SCHEMAS: dict[str, Any] = {}  # These are added to the OpenAPI document's components.


def reply(record: object) -> Response:
    return Response(msgspec.json.encode(record), media_type="application/json")


def replying(kind: Any) -> dict[int | str, dict[str, Any]]:
    """Return the `responses` of a route that replies with this type. A prefix keeps our names from OpenAI's."""
    (schema,), components = msgspec.json.schema_components([kind], ref_template="#/components/schemas/Own{name}")
    SCHEMAS.update({f"Own{name}": each for name, each in components.items()})
    return {200: {"content": {"application/json": {"schema": schema}}}}
