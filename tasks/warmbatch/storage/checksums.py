"""Checksums of stored objects, in places where the usual readers of their formats pass over them.

A checksum covers the object's key too, so an object that was copied to the wrong place is noticed. Objects of format 4
have none, and are taken as they are. So is one whose checksum has lost its label, since its content is then unchanged.
"""

import xxhash

from warmbatch.errors import CorruptRecord
from warmbatch_worker.options import option_name

_LABEL = b'{"checksum"'
_DIGEST_BYTES = 16
_FIELD_BYTES = len(_LABEL + b':""') + _DIGEST_BYTES
# The header of a skippable frame of Zstandard. Readers of Arrow streams and NumPy arrays stop before it.
_TRAILER = (0x184D2A50).to_bytes(4, "little") + _DIGEST_BYTES.to_bytes(4, "little")


def corrupt_record(key: str) -> CorruptRecord:
    return CorruptRecord(
        f"The stored record {key} is damaged; restore it, or start afresh in another {option_name('store')}."
    )


def with_field(key: str, lines: bytes) -> bytes:
    """Give the first of these JSON objects a first field, `checksum`, which covers every byte after it."""
    rest = lines[1:] if lines.startswith(b"{}") else b"," + lines[1:]
    return _field(key, rest) + rest


def has_field(lines: bytes) -> bool:
    return lines.startswith(_LABEL)


def check_field(key: str, lines: bytes) -> None:
    if has_field(lines) and lines[:_FIELD_BYTES] != _field(key, lines[_FIELD_BYTES:]):
        raise corrupt_record(key)


def with_trailer(key: str, content: bytes) -> bytes:
    """Append a checksum to binary content."""
    return content + _TRAILER + _digest(key, content)


def has_trailer(data: bytes) -> bool:
    return data.endswith(_TRAILER, 0, -_DIGEST_BYTES)


def without_trailer(key: str, data: bytes) -> bytes:
    """Check binary content against its checksum, and return the content alone."""
    if not has_trailer(data):
        return data
    content = data[: -len(_TRAILER) - _DIGEST_BYTES]
    if data[-_DIGEST_BYTES:] != _digest(key, content):
        raise corrupt_record(key)
    return content


def _field(key: str, rest: bytes) -> bytes:
    return b'%s:"%s"' % (_LABEL, _digest(key, rest))


def _digest(key: str, content: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(content, seed=xxhash.xxh3_64_intdigest(key.encode())).encode()
