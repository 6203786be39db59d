"""The rates that are charted for a job's timeline."""

from itertools import accumulate, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmbatch.jobs.progress.throughput import even_spans


def rates(totals):
    return [round(span.tokens_per_second) for span in even_spans(0, totals)]


def test_rows_that_end_in_waves_give_a_level_rate():
    waves = [(90 * wave + at, 9000 * wave + tokens) for wave in range(3) for at, tokens in ((85, 100), (90, 9000))]
    assert rates(waves) == [100, 100, 100]


def test_a_second_worker_shows():
    assert rates([(5, 500), (10, 1000), (15, 2000), (20, 3000)]) == [100, 100, 200, 200]


def test_the_moment_between_the_last_point_and_the_end_is_no_span_of_its_own():
    assert rates([(5, 400), (10, 800), (10.01, 1000)]) == [80, 120]


@given(st.lists(st.tuples(st.floats(0.001, 1000), st.integers(0, 10**6)), min_size=1, max_size=400))
def test_the_spans_cover_the_time_and_the_tokens_once(steps):
    times, tokens = (list(accumulate(column)) for column in zip(*steps, strict=True))
    spans = even_spans(0, list(zip(times, tokens, strict=True)))
    assert (spans[0].start, spans[-1].end) == (0, times[-1])
    assert all(before.end == after.start for before, after in pairwise(spans))
    assert sum(span.tokens_per_second * (span.end - span.start) for span in spans) == pytest.approx(tokens[-1])
    assert min(span.end - span.start for span in spans) >= 0.999 * times[-1] / 40
