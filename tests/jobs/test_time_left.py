"""The estimate of the time left, on an engine that makes a token for each running row in each second."""

import pytest

from warmbatch.jobs.counters import Counters
from warmbatch.jobs.progress.time_left import seconds_left
from warmbatch_worker.result import RunningRows


@pytest.mark.parametrize(
    ("done", "running", "rows_left", "seconds", "truth"),
    [
        # Of 100 rows with 23 tokens, one has ended early. By its rows alone, this job has 16 minutes left.
        (Counters(succeeded=1, completion_tokens=5), RunningRows(99, 0, 990, 99 * 13), 99, 10, 13),
        # None has ended, and as many again are waiting.
        (Counters(), RunningRows(10, 0, 100, 300), 20, 10, 70),
        # Answers have 10 tokens, far below their limit of 500.
        (Counters(succeeded=100, completion_tokens=1000), RunningRows(10, 0, 0, 5000), 100, 100, 100),
        # An encoder makes no tokens.
        (Counters(succeeded=10, prompt_computed=90), RunningRows(), 30, 5, 15),
    ],
)
def test_it_is_near_the_truth(done, running, rows_left, seconds, truth):
    assert seconds_left(done, running, rows_left, seconds) == pytest.approx(truth, rel=0.1)


def test_nothing_is_known_before_a_row_has_begun():
    assert seconds_left(Counters(failed=3), RunningRows(), 10, 5.0) is None
