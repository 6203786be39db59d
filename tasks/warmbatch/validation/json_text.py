"""Parses users' JSON strictly and within limits."""

from typing import Any

from pydantic_core import from_json

from warmbatch_worker.errors import BadRequest

MAX_DEPTH = 64


def parse_json(text: str, *, subject: str = "The line", allow_nan: bool = False) -> Any:
    """Return the value, or raise a `BadRequest` whose sentence begins with `subject`."""
    too_deep = f"The JSON is nested more than {MAX_DEPTH} levels deep; flatten it."
    try:
        value = from_json(str.encode(text), allow_inf_nan=allow_nan)
    except UnicodeEncodeError:  # The option stays a flag, since a failed row stores this message.
        raise BadRequest(
            f"{subject} has bytes that are not valid text; save the file as UTF-8, or name its encoding with "
            "--encoding.",
            code="invalid_json_line",
        ) from None
    except ValueError as error:
        cause = str(error).replace("line 1 column", "column")
        message = too_deep if "recursion limit" in cause else f"{subject} is not valid JSON: {cause}."
        raise BadRequest(message, code="invalid_json_line") from None
    if text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(value):
        raise BadRequest(too_deep, code="invalid_json_line")
    return value


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = (
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        )
        level = [child for children in containers for child in children if isinstance(child, dict | list)]
    return bool(level)
