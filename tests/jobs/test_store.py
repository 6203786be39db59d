import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from warmbatch.store.base import StoreError
from warmbatch.store.directory import DirectoryStore


@pytest.fixture
def store(tmp_path):
    return DirectoryStore(tmp_path / "store")


def test_of_many_writers_exactly_one_creates_a_key(store):
    with ThreadPoolExecutor(8) as pool:
        created = list(pool.map(lambda writer: store.create("a/b", [b"%d" % writer] * 1000), range(8)))
    assert created.count(True) == 1
    with store.get("a/b") as stream:
        assert stream.read() == b"%d" % created.index(True) * 1000


def test_a_write_that_fails_half_way_leaves_nothing(store):
    def content():
        yield b"half"
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(StoreError, match=r"a/b: no space left on device; make room"):
        store.create("a/b", content())
    assert store.get("a/b") is None
    assert not [path for path in store.root.rglob("*") if path.is_file()]


def test_keys_are_listed_in_order_until_deleted(store):
    names = ["p/a-b", "p/a/z", "p/a0", "p/b"]
    for key in [*reversed(names), "q/x"]:
        store.create(key, [])
    assert list(store.list("p/")) == names
    for _ in range(2):
        store.delete("p/a0")
    assert list(store.list("p/")) == ["p/a-b", "p/a/z", "p/b"]
    assert list(store.list("none/")) == []


def test_only_old_drafts_are_swept(store):
    store.create("key", [])
    old, new = store.root / ".drafts/old", store.root / ".drafts/new"
    old.touch()
    new.touch()
    os.utime(old, (0, 0))
    store.sweep()
    assert (old.exists(), new.exists()) == (False, True)
