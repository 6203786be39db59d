"""The base of what is stored or sent between processes."""

from msgspec import Struct


class Record(Struct, frozen=True, omit_defaults=True):
    """Defaults are not stored, so they are part of the format: a new field needs one, and none may change."""
