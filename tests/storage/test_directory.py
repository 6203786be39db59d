import errno
import os

import pytest

from warmbatch.store.directory import DirectoryStore
from warmbatch_worker.errors import StoreError


@pytest.fixture
def store(tmp_path):
    return DirectoryStore(tmp_path / "store")


def test_a_write_that_fails_half_way_leaves_nothing(store):
    def content():
        yield b"half"
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(StoreError, match=r"a/b: no space left on device; make room"):
        store.create("a/b", content())
    assert store.get("a/b") is None
    assert not [path for path in store.root.rglob("*") if path.is_file()]


def test_only_old_drafts_are_swept(store):
    store.create("key", [])
    old, new = store.root / ".drafts/old", store.root / ".drafts/new"
    old.touch()
    new.touch()
    os.utime(old, (0, 0))
    store.prepare()
    assert (old.exists(), new.exists()) == (False, True)
