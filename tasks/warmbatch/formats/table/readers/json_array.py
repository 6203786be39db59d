"""Splits a file that is one JSON array into its elements, each of which is then read like a line of JSONL."""

import json
import re
from collections.abc import Iterator

from warmbatch.formats.text_files import MAX_LINE_CHARACTERS, Line, LineFile
from warmbatch_worker.errors import Refused

MAX_ARRAY_CHARACTERS = 2**28  # The array is held in memory.

_SPACE = re.compile(r"[\s\ufeff]*")
_LINE_BREAK = re.compile(r"\n\s*")  # JSON has none within a string.
_SKIPPING = json.JSONDecoder(parse_int=str, parse_float=str)


def is_array(file: LineFile) -> bool:
    with file.text() as stream:
        return bool(re.match(r"[\s\ufeff]*\[\s*([{\]]|$)", stream.read(2**16)))


def array_elements(file: LineFile) -> Iterator[Line]:
    """Yield the text of each element, with the number of the line on which it begins."""
    with file.text() as stream:
        text = stream.read(MAX_ARRAY_CHARACTERS + 1)
    if len(text) > MAX_ARRAY_CHARACTERS:
        raise Refused(
            f"{file.name} is a JSON array of more than {MAX_ARRAY_CHARACTERS:,} characters; give one object on each "
            "line, as `jq -c '.[]'` writes."
        )
    line_number = 1
    counted = 0
    try:
        for start, end in _spans(text):
            line_number += text.count("\n", counted, start)
            counted = start
            yield Line(
                line_number, _LINE_BREAK.sub("", text[start:end]) if end - start <= MAX_LINE_CHARACTERS else None
            )
    except json.JSONDecodeError as error:
        raise Refused(
            f"{file.name} is not a valid JSON array, at line {error.lineno}, column {error.colno} "
            f"({error.msg.removesuffix(' at')}); correct it, or give one object on each line."
        ) from None
    except RecursionError:
        raise Refused(f"{file.name} is nested too deeply after line {line_number}; flatten it.") from None


def _spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield where each element starts and ends."""

    def after_space(position: int) -> int:
        space = _SPACE.match(text, position)
        assert space
        return space.end()

    position = after_space(after_space(0) + 1)
    is_over = text.startswith("]", position)
    while not is_over:
        _, end = _SKIPPING.raw_decode(text, position)
        yield position, end
        position = after_space(end)
        is_over = text.startswith("]", position)
        if not is_over:
            if not text.startswith(",", position):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, position)
            position = after_space(position + 1)
    if (rest := after_space(position + 1)) < len(text):
        raise json.JSONDecodeError("More follows the array's end", text, rest)
