"""Gaudi's compiled graphs on their way between the bridge's folder and the store."""

import fcntl
import tempfile
import time
from pathlib import Path

import pytest

from warmbatch.errors import StoreError
from warmbatch.models.startup_cache import StoreCache
from warmbatch.storage.store.directory import DirectoryStore
from warmbatch_worker.devices.gaudi.recipes import RecipeCache
from warmbatch_worker.errors import WrongAnswers

OFTEN = 0.01
NEVER = 3600


class Pod:
    def __init__(self, root, store):
        self.folder = Path(tempfile.mkdtemp(dir=root))
        self.kept = RecipeCache(StoreCache(store), "recipes/key", self.folder, root).kept

    def compile(self, name):
        (self.folder / f"{name}.recipe").write_text(f"recipe {name}")
        (self.folder / f"{name}.metadata").write_text(f"metadata {name}")

    def files(self):
        return {path.name: path.read_text() for path in self.folder.iterdir()}


def files_of(*names):
    return {f"{name}.{kind}": f"{kind} {name}" for name in names for kind in ("recipe", "metadata")}


@pytest.fixture
def store(tmp_path):
    return DirectoryStore(tmp_path / "store")


@pytest.fixture
def pod(tmp_path, store):
    return Pod(tmp_path, store)


@pytest.fixture
def next_pod_finds(tmp_path, store):
    def find():
        pod = Pod(tmp_path, store)
        with pod.kept():
            return pod.files()

    return find


def test_a_recipe_is_in_the_store_before_the_warm_up_ends(pod, next_pod_finds):
    with pod.kept(OFTEN):
        pod.compile("first")
        deadline = time.monotonic() + 60
        while not (found := next_pod_finds()) and time.monotonic() < deadline:
            time.sleep(OFTEN)
        assert found == files_of("first")


def test_a_failed_start_keeps_its_recipes_and_the_next_adds_to_them(pod, tmp_path, store, next_pod_finds):
    pod.compile("first")
    with pytest.raises(MemoryError), pod.kept(NEVER):
        raise MemoryError
    restarted = Pod(tmp_path, store)
    with restarted.kept(NEVER):
        assert restarted.files() == files_of("first")
        restarted.compile("second")
    assert next_pod_finds() == files_of("first", "second")


def test_pods_that_compile_the_same_recipe_store_it_once(pod, tmp_path, store):
    other = Pod(tmp_path, store)
    with pod.kept(NEVER), other.kept(NEVER):
        pod.compile("same")
        other.compile("same")
    assert len(list(store.list("cache/"))) == 2  # An index and one part.


def test_a_recipe_that_is_not_whole_is_not_saved(pod, next_pod_finds):
    for name in ("whole", "locked", "empty", "evicted"):
        pod.compile(name)
    (pod.folder / "empty.metadata").write_text("")
    (pod.folder / "evicted.recipe").unlink()
    with (pod.folder / "locked.metadata").open() as locked:
        fcntl.flock(locked, fcntl.LOCK_EX)
        with pod.kept(NEVER):
            pass
    assert next_pod_finds() == files_of("whole")


def test_a_recipe_that_the_folder_has_is_not_overwritten(pod, tmp_path, store):
    with pod.kept(NEVER):
        pod.compile("same")
    other = Pod(tmp_path, store)
    own = {"same.recipe": "its own", "same.metadata": "its own too"}
    for name, content in own.items():
        (other.folder / name).write_text(content)
    with other.kept(NEVER):
        assert other.files() == own


def test_a_damaged_recipe_is_left_out_with_a_warning(pod, store, next_pod_finds, caplog):
    with pod.kept(NEVER):
        pod.compile("damaged")
    (part,) = (key for key in store.list("cache/") if "parts-" in key)
    (store.root / part).write_text("Something else.")
    assert next_pod_finds() == {}
    assert "cache/recipes/key/damaged/" in caplog.text


def test_a_store_that_refuses_writes_does_not_fail_the_start(pod, store, monkeypatch, caplog):
    def refuse(*_):
        raise StoreError("The store is full.")

    monkeypatch.setattr(store, "create", refuse)
    with pod.kept(OFTEN):
        pod.compile("first")
    assert "The next worker will have to compile too: The store is full." in caplog.text


def test_a_failed_self_check_discards_the_restored_recipes_and_saves_no_new_one(pod, tmp_path, store, next_pod_finds):
    with pod.kept(NEVER):
        pod.compile("restored")
    StoreCache(store).save("recipes/key-of-another-model/other", pod.folder)
    restarted = Pod(tmp_path, store)
    restarted.compile("new")
    with pytest.raises(WrongAnswers), restarted.kept(NEVER):
        raise WrongAnswers("The self-check failed.")
    assert next_pod_finds() == {}
    assert StoreCache(store).names("recipes/key-of-another-model") == ["other"]


def test_a_store_that_refuses_the_discarding_does_not_hide_the_self_checks_advice(pod, store, monkeypatch, caplog):
    def refuse(*_):
        raise StoreError("Access is denied.")

    monkeypatch.setattr(store, "delete_all", refuse)
    with pytest.raises(WrongAnswers, match="use --hpu-mode lazy"), pod.kept(NEVER):
        raise WrongAnswers("The self-check failed; use --hpu-mode lazy.")
    assert "delete cache/recipes/key/ in the store: Access is denied." in caplog.text
