"""Under `run` as on the fleet, a row that exhausts memory or gives NaNs fails alone."""

import pytest

from support.batches import completion, read_lines
from support.fake_worker import fake_worker
from warmbatch.models import resolve
from warmbatch_worker.errors import NotFinite, OutOfMemory

BAD_SEEDS = {3, 4, 85}
ROWS = [completion(f"row {at}", seed=at, max_tokens=2) for at in range(90)]


@pytest.mark.parametrize("fault", [OutOfMemory("The device ran out of memory."), NotFinite("The model computed NaN.")])
def test_only_the_rows_at_fault_fail(run, output, monkeypatch, fault):
    def before_step(engine):
        if any(sample.seed in BAD_SEEDS for sample in engine.running):
            raise fault

    monkeypatch.setattr(resolve, "start_worker", lambda *_: fake_worker(before_step))
    done = run(ROWS, "--shard-rows", 40)
    codes = [line["response"]["status_code"] for line in read_lines(output)]
    assert (done.status, codes) == (3, [500 if at in BAD_SEEDS else 200 for at in range(90)]), done.err
    assert done.stats["failures"][0]["message"] == f"{fault} That happened twice while this row ran alone."


def test_a_model_that_gives_nans_for_anything_fails_no_row(run, monkeypatch):
    def before_step(engine):
        raise NotFinite("The model computed NaN.")

    monkeypatch.setattr(resolve, "start_worker", lambda *_: fake_worker(before_step))
    assert run(ROWS).status == 1
    monkeypatch.setattr(resolve, "start_worker", lambda *_: fake_worker())
    assert run(ROWS).stats["rows"]["succeeded"] == 90
