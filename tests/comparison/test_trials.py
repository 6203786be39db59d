"""Who may win, and which of several turns counts."""

from warmbatch.comparison import trials
from warmbatch.comparison.trials import rank, run_trials
from warmbatch.models.engine_records import Trial, TrialFigures
from warmbatch_worker.profile import DeviceCounts
from warmbatch_worker.startup.candidates import Candidate

PLANNED, PADDED = Candidate("planned"), Candidate("padded")


def ran(candidate, seconds, *, succeeded=10, tokens=100, context=4096):
    figures = TrialFigures(
        self_check=None,
        device_counts=DeviceCounts(),
        startup_seconds=1.0,
        seconds=seconds,
        succeeded=succeeded,
        failed=10 - succeeded,
        first_failure=None,
        generated_tokens=tokens,
        peak_bytes=1,
        total_bytes=2,
        context=context,
    )
    return Trial(candidate, "ran", figures=figures)


def test_the_fastest_comes_first_even_where_no_token_is_generated():
    assert rank([ran(PLANNED, 2), ran(PADDED, 1)]) == [PADDED, PLANNED]
    assert rank([ran(PLANNED, 2, tokens=0), ran(PADDED, 1, tokens=0)]) == [PADDED, PLANNED]


def test_nothing_is_gained_by_doing_less():
    assert rank([ran(PLANNED, 9), ran(PADDED, 1, succeeded=9)]) == [PLANNED]
    assert rank([ran(PLANNED, 9), ran(PADDED, 1, context=2048)]) == [PLANNED]
    assert rank([ran(PLANNED, 2), ran(PADDED, 1, tokens=10)]) == [PLANNED, PADDED]
    assert rank([ran(PLANNED, 1, succeeded=0), Trial(PADDED, "wrong", "It differs.")]) == []


def test_the_median_turn_counts_and_one_that_goes_wrong_is_the_last(monkeypatch):
    turns = {
        PLANNED: [ran(PLANNED, 9), ran(PLANNED, 1), ran(PLANNED, 3)],
        PADDED: [ran(PADDED, 1), Trial(PADDED, "failed", "It died."), ran(PADDED, 1)],
    }
    monkeypatch.setattr(trials, "_run_trial", lambda _, candidate, *__: turns[candidate].pop(0))
    *_, last = run_trials(None, [PLANNED, PADDED], "cpu", None, rounds=3)
    assert (last, len(turns[PADDED])) == ([ran(PLANNED, 3), Trial(PADDED, "failed", "It died.")], 1)
