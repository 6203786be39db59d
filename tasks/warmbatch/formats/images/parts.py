"""Divides the parts of a chat message into its text and its images."""

from typing import Any, NamedTuple

from warmbatch_worker.errors import BadRequest

_DETAILS = (None, "auto", "low", "high", "original")


class Content(NamedTuple):
    text: str
    images: list[tuple[int, str]]  # Each one's offset in the text, and its address.
    has_hints: bool = False


def read_content(content: Any, path: str) -> Content:
    """Neighbouring texts are joined by a line break. Nothing is put between a text and an image."""
    if isinstance(content, str):
        return Content(content, [])
    if not isinstance(content, list):
        raise BadRequest(f"`{path}` must be a string or a list of parts.", path)
    texts: list[str] = []
    images: list[tuple[int, str]] = []
    has_hints = False
    follows_text = False
    for part in content:
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(f"\n{text}" if follows_text else text)
            case {"type": "image_url", "image_url": {"url": str(address)} as image} if address:
                if image.get("detail") not in _DETAILS:
                    raise BadRequest(f"The `detail` of an image in `{path}` must be auto, low or high.", path)
                has_hints = has_hints or image.get("detail") not in (None, "auto")
                images.append((sum(map(len, texts)), address))
            case _:
                raise _unknown_part(part, path)
        follows_text = part["type"] != "image_url"
    return Content("".join(texts), images, has_hints)


def _unknown_part(part: Any, path: str) -> BadRequest:
    match part:
        case {"type": "image_url"}:
            shape = '{"type": "image_url", "image_url": {"url": "..."}}'
            return BadRequest(f"An image in `{path}` must look like {shape}.", path)
        case {"type": str(kind)} if kind not in ("text", "refusal"):
            message = f"`{path}` has a part of type `{kind[:40]}`; only `text` and `image_url` are supported."
            return BadRequest(message, path, "unsupported_value")
    return BadRequest(f'Each part of `{path}` must look like {{"type": "text", "text": "..."}}.', path)
