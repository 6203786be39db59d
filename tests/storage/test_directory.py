import errno
import os
import stat
import subprocess

import pytest

from warmbatch.errors import StoreError
from warmbatch.storage.store.directory import DirectoryStore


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
    assert [path.name for path in store.root.rglob("*") if path.is_file()] == [".gitignore"]


def test_only_old_drafts_are_swept(store):
    store.create("key", [])
    old, new = store.root / ".drafts/old", store.root / ".drafts/new"
    old.touch()
    new.touch()
    os.utime(old, (0, 0))
    store.prepare()
    assert (old.exists(), new.exists()) == (False, True)


@pytest.fixture
def umask():
    before = os.umask(0o022)
    yield os.umask
    os.umask(before)


def modes(root):
    return {stat.S_IMODE(path.stat().st_mode) for path in root.rglob("*") if path.name != ".gitignore"}


def test_a_new_store_is_private_and_git_sees_nothing_of_it(tmp_path, umask):
    umask(0)
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    DirectoryStore(tmp_path / "new/store").create("jobs/a/job.json", [b"a prompt"])
    assert modes(tmp_path / "new") == {0o700, 0o600}
    assert subprocess.check_output(["git", "status", "--porcelain"], cwd=tmp_path) == b""


def test_a_folder_that_its_group_can_write_is_shared_whatever_the_umask(store, umask):
    store.root.mkdir()
    group = 12345 if os.geteuid() == 0 else os.getgroups()[-1] if os.getgroups() else os.getegid()
    os.chown(store.root, -1, group)
    store.root.chmod(0o770)
    umask(0o077)
    store.create("jobs/a/job.json", [])
    assert (stat.S_IMODE(store.root.stat().st_mode), modes(store.root)) == (0o770, {0o770, 0o660})
    assert {path.stat().st_gid for path in (store.root / "jobs").rglob("*")} == {group}


def test_a_folder_with_other_uses_is_not_hidden_from_git(tmp_path):
    (tmp_path / "code.py").touch()
    DirectoryStore(tmp_path).create("key", [])
    assert not (tmp_path / ".gitignore").exists()
