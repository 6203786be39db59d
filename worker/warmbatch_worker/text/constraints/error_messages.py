"""Says in plain words why llguidance turned a constraint down. Its own messages are written for Rust programmers."""

import re

from warmbatch_worker.errors import BadRequest

_KNOWN = {
    r"Unimplemented keys: \[\"(.*?)\"": "the keyword `{}` is not supported there",
    r"[Ll]ook-?around": "a regular expression may not look around or have `\\b`, except in a schema",
    r"oneOf constraints": "`oneOf` beside `anyOf` is not supported",
    r"NoExtension": "the model has no token that can go on from here, or no answer satisfies it",
    r"[Tt]oo (many|large|big|deep)|fuel|max is|limit|recursion depth|panic|exceed": "it is too complex",
    r"Unsatisfiable schema: ([^\n{\[(]*)": "no answer satisfies it: {}",
    r"(?m)^error: (.*)": "a regular expression is not valid: {}",
}
# Where Rust's debug output, a parser's state or the echo of the input begins.
_DEBUGGING = re.compile(r"\s*(\n|\(at |<non-verbose|\b[A-Z]\w*( \{|\()|\w+::\w|[\[{]\"|⟦).*", re.DOTALL)
_POSITION = re.compile(r"^(?:at )?(\d+)\(\d+\): ")


def plain_cause(message: str) -> str:
    for pattern, plain in _KNOWN.items():
        if found := re.search(pattern, message):
            message = plain.format(*found.groups())
            break
    message = _DEBUGGING.sub("", _POSITION.sub(r"line \1: ", message.strip()))
    return message[:200].rstrip(" .:,;") or "it is not valid"


def unusable(cause: str, has_tools: bool) -> BadRequest:
    subject, field = ("A tool's parameters", "tools") if has_tools else ("The constraint", "structured_outputs")
    return BadRequest(f"{subject} cannot be enforced ({cause}); change that part.", field)
