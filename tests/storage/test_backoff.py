"""How long, and how often, a request is repeated."""

import pytest

from warmbatch import backoff
from warmbatch.backoff import FIRST_CONTACT_SECONDS, OUTAGE_SECONDS, Backoff


class FakeTime:
    def __init__(self):
        self.pauses = []

    def monotonic(self):
        return sum(self.pauses)

    def sleep(self, seconds):
        self.pauses.append(seconds)


@pytest.mark.parametrize(
    ("has_answered", "fail_fast", "seconds"),
    [(False, False, FIRST_CONTACT_SECONDS), (True, False, OUTAGE_SECONDS), (True, True, FIRST_CONTACT_SECONDS)],
)
def test_pauses_double_up_to_a_limit_until_the_time_is_up(monkeypatch, has_answered, fail_fast, seconds):
    clock = FakeTime()
    monkeypatch.setattr(backoff, "time", clock)
    policy = Backoff(0.25, fail_fast=fail_fast)
    if has_answered:
        policy.note_answer()
    assert list(policy.attempts()) == list(range(len(clock.pauses) + 1))
    assert sum(clock.pauses[:-1]) < seconds <= sum(clock.pauses)
    for number, pause in enumerate(clock.pauses):
        assert 0.5 <= pause / min(5, 0.25 * 2**number) <= 1
