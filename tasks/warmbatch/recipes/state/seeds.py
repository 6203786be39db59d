"""The seeds of a run's random choices. They decide its dataset, so they must be the same in every release."""

import msgspec
import xxhash


def seed_of(*parts: object) -> int:
    """Return a 64-bit seed that depends on all the parts."""
    return xxhash.xxh3_64_intdigest(msgspec.json.encode(parts))
