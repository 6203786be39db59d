"""Turns a table's cell into the addresses of its images."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from warmbatch_worker.errors import BadRequest

# A cell of bytes arrives as base64. It is told from a path by an image's first bytes, its padding or its length.
_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo|R0lGOD|UklGR|SUkqA|TU0AK|Qk(?=.{38})|(?=.*=$|.{256}))[A-Za-z0-9+/]*={0,2}")


def addresses_in(column: str, cell: Any) -> list[str]:
    """Return an address for each image in a cell, which may hold one or a list. Bytes get a `data:` address."""
    if isinstance(cell, str) and cell.startswith("["):  # CSV holds a list as JSON, or as Python prints it.
        with suppress(SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            cell = json.loads(cell) if cell.startswith('["') else ast.literal_eval(cell)
    images = cell if isinstance(cell, list) and cell else [cell]
    return [_address_of(column, image) for image in images]


def _address_of(column: str, image: Any) -> str:
    match image:
        case {"bytes": str(encoded)} if encoded:  # The struct of Hugging Face's `datasets`.
            return f"data:;base64,{encoded}"
        case {"path": str(text)} | str(text) if text.strip():
            return f"data:;base64,{text}" if _BASE64.fullmatch(text) else text.strip()
    message = f"`{column}` holds no image; give bytes, a path or an address."
    raise BadRequest(message, column, "missing_required_parameter")
