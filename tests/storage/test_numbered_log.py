"""The numbered log gives each number to one writer, however their requests interleave."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from warmbatch.errors import CorruptRecord
from warmbatch.storage.numbered_log import LogTail, NumberedLog
from warmbatch.storage.store.directory import DirectoryStore
from warmbatch_worker.errors import Refused
from warmbatch_worker.record import Record


class Entry(Record, frozen=True):
    writer: int
    total: int = 0


class ObservedStore(DirectoryStore):
    """Calls `before` ahead of each request, with the request's name."""

    def __init__(self, root, before):
        super().__init__(root)
        self._before = before

    def get(self, key):
        self._before("get")
        return super().get(key)

    def create(self, key, content):
        self._before("create")
        return super().create(key, content)

    def names(self, prefix, after="", at_once=1000):
        self._before("names")
        return super().names(prefix, after, at_once)


@pytest.fixture
def log(tmp_path):
    return NumberedLog(DirectoryStore(tmp_path), "log/", Entry)


def interleave(root, seed, work, writers=8):
    """Run the writers. Before any request of one, the seed may let others run, from their start to their end."""
    dice = random.Random(seed)
    waiting = list(range(writers))

    def before(_request):
        while waiting and dice.random() < 0.4:
            work(shared, waiting.pop())

    shared = NumberedLog(ObservedStore(root, before), "log/", Entry)
    while waiting:
        work(shared, waiting.pop())


@pytest.mark.parametrize("read_tail", [NumberedLog.tail, NumberedLog.tail_by_bisection])
def test_each_entry_is_decided_from_the_one_before_it(tmp_path, read_tail):
    conflicts = []

    def add_own_number(log, writer):
        while True:
            tail = read_tail(log)
            if log.try_append(tail.next_number, Entry(writer, writer + (tail.last.total if tail.last else 0))):
                return
            conflicts.append(writer)

    for seed in range(20):
        interleave(tmp_path / str(seed), seed, add_own_number)
        entries, next_number = NumberedLog(DirectoryStore(tmp_path / str(seed)), "log/", Entry).read_all()
        writers = [entry.writer for entry in entries]
        assert (sorted(writers), next_number) == (list(range(8)), 8), seed
        assert [entry.total for entry in entries] == [sum(writers[: at + 1]) for at in range(8)], seed
    assert len(conflicts) > 20


@pytest.mark.parametrize("seed", range(10))
def test_append_loses_and_repeats_nothing(tmp_path, log, seed):
    given = {}
    interleave(tmp_path, seed, lambda log, writer: given.update({log.append(Entry(writer)): Entry(writer)}))
    assert sorted(given) == list(range(8))
    assert dict(log.newest_first()) == given


def test_threads_agree_on_the_entry_that_has_a_number(log):
    with ThreadPoolExecutor(8) as pool:
        seen = set(pool.map(lambda writer: log.create_if_absent(0, Entry(writer)), range(8)))
    assert seen == {log.require(0)}


def test_both_ways_find_the_tail_of_a_log_of_any_length(log):
    assert log.tail() == log.tail_by_bisection() == LogTail(None, 0)
    for number in range(20):
        log.append(Entry(number))
        assert log.tail() == log.tail_by_bisection() == LogTail(Entry(number), number + 1)


def test_appending_goes_on_after_a_gap(log):
    for writer in range(3):
        log.append(Entry(writer))
    log.delete(1)
    assert log.read_all() == ([Entry(0), Entry(2)], 3)
    assert log.append(Entry(3)) == 3
    with pytest.raises(CorruptRecord, match=r"log/00000001\.json is missing"):
        log.require(1)


def test_a_conditional_append_takes_three_requests(tmp_path, log):
    for writer in range(5):
        log.append(Entry(writer))
    requests = []
    observed = NumberedLog(ObservedStore(tmp_path, requests.append), "log/", Entry)
    assert observed.try_append(observed.tail().next_number, Entry(5))
    assert requests == ["names", "get", "create"]


def test_the_check_comes_before_decoding(tmp_path):
    def refuse(data, key):
        raise Refused(f"{key} holds {data.decode()}")

    store = DirectoryStore(tmp_path)
    store.create("log/00000000.json", [b"a newer format"])
    with pytest.raises(Refused, match=r"00000000\.json holds a newer format"):
        NumberedLog(store, "log/", Entry, check=refuse).tail()
