"""What one start-up leaves for the next, and staged weights."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.batches import answers, chat
from warmbatch.errors import StoreError
from warmbatch.models import startup_cache
from warmbatch.models.startup_cache import StoreCache
from warmbatch.storage import archives
from warmbatch.storage.addresses import store_at
from warmbatch_worker import scratch


def ask(store, folder, make):
    folder.mkdir()
    StoreCache(store).get_or_create("fp8/key", folder, make)
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_of_ten_that_start_together_one_makes_it(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "_PART_BYTES", 4000)
    monkeypatch.setattr(archives, "_BLOCK_BYTES", 1000)
    store, makers, waiting = store_at(s3.url), [], set()
    everyone_waits = threading.Event()

    def sleep(_):
        waiting.add(threading.get_ident())
        if len(waiting) >= 9:
            everyone_waits.set()
        threading.Event().wait(0.05)

    def make(folder):
        makers.append(folder)
        assert everyone_waits.wait(120)
        (folder / "scales").write_text("x" * 9000)

    monkeypatch.setattr(startup_cache.time, "sleep", sleep)
    with ThreadPoolExecutor(10) as pool:
        found = list(pool.map(lambda pod: ask(store, tmp_path / str(pod), make), range(10)))
    assert (len(makers), found) == (1, [{"scales": "x" * 9000}] * 10)


@pytest.mark.parametrize("death", ["os.kill(os.getpid(), 9)", "1 / 0"])
def test_another_takes_over_from_a_maker_that_dies(tmp_path, monkeypatch, death):
    code = (
        "import os, pathlib; from warmbatch.storage.addresses import store_at; "
        "from warmbatch.models.startup_cache import StoreCache; "
        f"StoreCache(store_at('store')).get_or_create('fp8/key', pathlib.Path(), lambda folder: {death})"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True).returncode
    store = store_at(str(tmp_path / "store"))
    assert [key.endswith("released") for key in store.list("cache/")][-1] == (death == "1 / 0")
    monkeypatch.setattr(startup_cache, "SILENCE_SECONDS", 0.3)
    assert ask(store, tmp_path / "pod", lambda folder: (folder / "a").write_text("b")) == {"a": "b"}


def test_a_maker_that_was_overtaken_uses_what_stands_and_damage_is_named(tmp_path):
    store = store_at(str(tmp_path / "store"))

    def too_slow(folder):
        (folder / "a").write_text("the other's")
        StoreCache(store).save("fp8/key", folder)
        (folder / "a").write_text("its own")

    assert ask(store, tmp_path / "pod", too_slow) == {"a": "the other's"}
    next(store.root.glob("cache/fp8/key/parts-*/*")).write_text("?")
    with pytest.raises(StoreError, match=r"cache/fp8/key/ .* is damaged; delete it"):
        ask(store, tmp_path / "next", too_slow)


def test_scratch_goes_with_its_process_or_at_the_next_start(tmp_path):
    code = f"import os; from warmbatch_worker.scratch import fresh_folder; fresh_folder({str(tmp_path)!r}); "
    living = scratch.fresh_folder(str(tmp_path))
    subprocess.run([sys.executable, "-c", code + "os.kill(os.getpid(), 9)"])
    assert len(list(tmp_path.iterdir())) == 2
    subprocess.run([sys.executable, "-c", code], check=True)
    assert list(tmp_path.iterdir()) == [living]


def test_a_staged_model_answers_as_its_folder_and_is_downloaded_once(
    s3, run, warmbatch, model_folder, output, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    address, downloads = f"{s3.url}/models/tiny", []
    direct, expected = run([chat()]), answers(output)
    s3.fault = lambda exchange: exchange.path.endswith("/config.json") and exchange.refuse(403, "AccessDenied")
    assert warmbatch("stage", model_folder, address).status == 1
    assert "warmbatch stage" in run([chat()], model=address).err
    s3.fault = lambda exchange: exchange.command == "GET" and "safetensors" in exchange.path and downloads.append(1)
    assert [warmbatch("stage", model_folder, address).status for _ in range(2)] == [0, 2]
    for seed in range(2):
        staged = run([chat()], "--seed", seed, model=address)
        assert (staged.stats["model"], answers(output)) == ({**direct.stats["model"], "name": address}, expected)
    assert len(downloads) == 1
