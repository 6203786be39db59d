"""The fleet's intervals, which a variable changes."""

from dataclasses import replace

import pytest

from warmbatch.fleet.timings import Timings
from warmbatch_worker.errors import Refused


def test_the_variable_changes_only_the_timings_that_it_names(monkeypatch):
    monkeypatch.setenv("WARMBATCH_TIMINGS", "chunk_seconds=0.25, refresh_seconds = 7,")
    assert Timings.from_environment() == replace(Timings(), chunk_seconds=0.25, refresh_seconds=7.0)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("chunk=1", "has no timing 'chunk'; use one of chunk_seconds"),
        *((f"chunk_seconds{value}", "must be a number of seconds above 0") for value in ("", "=0", "=nan", "=1s")),
    ],
)
def test_a_wrong_timing_is_refused(monkeypatch, text, words):
    monkeypatch.setenv("WARMBATCH_TIMINGS", text)
    with pytest.raises(Refused, match=words):
        Timings.from_environment()
