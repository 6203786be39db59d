"""What every store promises."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from warmbatch.storage.addresses import store_at


@pytest.fixture(params=["directory", "s3"])
def store(request, tmp_path):
    return store_at(request.getfixturevalue("s3").url + "/a b?/#" if request.param == "s3" else str(tmp_path))


def test_of_many_writers_exactly_one_creates_a_key(store):
    with ThreadPoolExecutor(8) as pool:
        created = list(pool.map(lambda writer: store.create("a/b", [b"%d" % writer] * 1000), range(8)))
    assert created.count(True) == 1
    with store.get("a/b") as stream:
        assert stream.read() == b"%d" % created.index(True) * 1000


def test_the_same_content_again_is_not_a_creation(store):
    assert [store.create("key", [b"one\n", b"two\n"]) for _ in range(2)] == [True, False]
    with store.get("key") as stream:
        assert list(stream) == [b"one\n", b"two\n"]


def test_keys_are_listed_in_order_until_deleted(store):
    names = ["p/a-b", "p/a/z", "p/a0", "p/b"]
    for key in [*reversed(names), "q/x"]:
        store.create(key, [])
    assert list(store.list("p/")) == names
    for _ in range(2):
        store.delete("p/a0")
    assert list(store.list("p/")) == ["p/a-b", "p/a/z", "p/b"]
    assert (list(store.list("none/")), store.get("p/a0")) == ([], None)


def test_folders_are_listed_in_order_and_deleted_whole(store):
    for key in ["p/b/x", "p/a/y/z", "p/a/x", "p/ab/x", "p/file"]:
        store.create(key, [])
    assert list(store.folders("p/")) == ["a", "ab", "b"]
    for _ in range(2):
        store.delete_all("p/a/")
    assert (list(store.folders("p/")), list(store.list("p/"))) == (["ab", "b"], ["p/ab/x", "p/b/x", "p/file"])


def test_a_listing_goes_past_a_thousand_keys(store):
    names = [f"many/{number:04}" for number in range(1003)]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda key: store.create(key, []), names))
    assert list(store.list("many/")) == names
