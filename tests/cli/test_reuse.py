"""A run computes only the rows that no earlier run to its output has answered."""

import json
import shutil

import pytest
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

from support.batches import answers, chat, completion, line
from support.models.decoders import CONTEXT
from support.workers import worker_for
from warmbatch.jobs.create import history
from warmbatch.models import resolve


@pytest.fixture(autouse=True)
def one_worker(monkeypatch, model_folder, warm_worker):
    """Every run gets the same real worker, since starting one takes longer than these jobs."""

    def start(*_):
        warm_worker.restart()
        return warm_worker

    monkeypatch.setattr(resolve, "start_worker", start)


@pytest.fixture(scope="module")
def warm_worker(model_folder):
    return worker_for(model_folder)


def reused(outcome):
    return outcome.stats["rows"]["reused"]


def ending_after(tokens, **fields):
    """Return the body of a row whose answer ends by itself after that many tokens."""
    return completion(min_tokens=tokens - 1, logit_bias={"1": 100}, **{"max_tokens": 9} | fields)


def test_corrected_moved_and_appended_rows(run, warmbatch, output, tmp_path, model_folder):
    first = [line("a", chat("a")), line("b", chat("b", temperature=1)), line("c", chat("c", n=0)), line("d", chat("d"))]
    assert run(first).status == 3
    second = [line("new", chat("e")), line("c", chat("c")), first[1], line("renamed", chat("a"))]
    second.append(line("reseeded", chat("b", temperature=1)))
    (edited := tmp_path / "edited.jsonl").write_text("\n".join(second))
    plan = "plan", edited, "-o", output, "--model", model_folder, "--dtype", "float32"
    assert "2 rows of earlier runs" in warmbatch(*plan).out
    assert json.loads(warmbatch(*plan, "--json", "--no-reuse").out)["rows"]["reused"] == 0
    done = run(second)
    assert (done.status, reused(done), "keeps 2 unchanged rows" in done.err) == (0, 2, True)
    kept = answers(output)
    assert (reused(run(second, "--no-reuse")), answers(output)) == (0, kept)


def test_a_higher_limit_costs_only_the_rows_that_were_cut_off(run):
    rows = [ending_after(3), ending_after(5), completion(ignore_eos=True)]
    assert reused(run(rows, "--max-tokens", 6, "--limit", 2)) == 0
    assert reused(run(rows, "--max-tokens", 6)) == 2
    assert reused(run(rows, "--max-tokens", 8)) == 2
    assert reused(run(rows, "--max-tokens", 4)) == 1


def test_another_output_reuses_only_a_job_that_is_named(run, warmbatch, tmp_path, model_folder):
    job = run([chat("a"), chat("b")]).stats["job"]
    flags = "-o", tmp_path / "other.jsonl", "--model", model_folder, "--dtype", "float32", "--limit", 1
    assert "keeps" not in warmbatch("run", tmp_path / "batch.jsonl", *flags).err
    assert "keeps 1" in warmbatch("run", tmp_path / "batch.jsonl", *flags, "--offset", 1, "--reuse", job).err
    assert warmbatch("run", tmp_path / "batch.jsonl", *flags, "--reuse", job, "--no-reuse").status == 2


def test_an_earlier_job_may_be_deleted_and_one_far_larger_is_not_read(run, warmbatch, tmp_path, monkeypatch):
    rows = [chat(str(number), max_tokens=1) for number in range(5)]
    jobs = [run(rows[:count]).stats["job"] for count in (3, 4)]
    assert warmbatch("delete", jobs[0], "--store", tmp_path / ".warmbatch").status == 0
    assert reused(run(rows)) == 4
    monkeypatch.setattr(history, "_FREE_ROWS", 0)
    monkeypatch.setattr(history, "_LARGEST_RATIO", 2)
    assert reused(run(rows[:1])) == 0


def test_a_damaged_earlier_job_stops_no_new_one(run, tmp_path):
    job = run([chat("a")]).stats["job"]
    (chunk,) = (tmp_path / ".warmbatch/jobs" / job / "chunks").glob("*/*.jsonl")
    chunk.write_bytes(chunk.read_bytes()[:-9])
    done = run([chat("a"), chat("b")])
    assert (done.status, reused(done), "is damaged" in done.err) == (0, 0, True)


def test_equal_greedy_rows_are_computed_once_and_equal_sampled_ones_are_not(run, output, warm_worker, monkeypatch):
    added = []
    add = warm_worker.engine.add
    monkeypatch.setattr(warm_worker.engine, "add", lambda sequences: added.extend(sequences) or add(sequences))
    run([chat("a"), chat("a", temperature=1), chat("a"), chat("a", temperature=1), chat("a")])
    greedy, sampled, again, other, third = (choices for _, choices, _, _ in answers(output))
    assert (len(added), greedy, greedy, sampled != other) == (3, again, third, True)


BODIES = [
    ending_after(2),
    ending_after(5),
    ending_after(5, max_tokens=5),
    ending_after(5, max_tokens=None),
    ending_after(2, prompt=[7] * (CONTEXT - 6), max_tokens=4),
    ending_after(2, prompt=[7] * (CONTEXT - 6)),  # Its limit does not fit, unless --max-tokens replaces it.
    ending_after(2, prompt=list(range(3, CONTEXT + 20)), truncate_prompt_tokens=-1),
    completion(ignore_eos=True),
    completion(temperature=1),
    completion(temperature=1, seed=3),
    completion(temperature=1, seed=3, best_of=3, logit_bias={"1": 5}),
    completion(n=0),
]
ROW = st.tuples(st.sampled_from("abcde"), st.integers(0, len(BODIES) - 1))
FLAGS = st.sampled_from([(), (), ("--max-tokens", 3), ("--max-tokens", 5), ("--max-tokens", 12), ("--seed", 1)])
RUN = st.tuples(st.lists(ROW, min_size=1, max_size=5, unique_by=lambda row: row[0]), FLAGS)
EVERY_BODY = [(str(index), index) for index in range(len(BODIES))]


@settings(max_examples=8, phases=[Phase.explicit, Phase.generate], suppress_health_check=HealthCheck)
@given(st.lists(RUN, min_size=2, max_size=4))
@example([(EVERY_BODY, flags) for flags in [("--max-tokens", 5), (), ("--max-tokens", 3), ("--max-tokens", 12)]])
def test_after_any_edits_the_output_is_that_of_a_fresh_run(run, output, tmp_path, runs):
    shutil.rmtree(tmp_path / ".warmbatch", ignore_errors=True)
    for rows, flags in runs:
        lines = [line(name, BODIES[index]) for name, index in rows]
        run(lines, *flags)
        with_reuse = answers(output)
        run(lines, *flags, "--no-reuse", "--store", tmp_path / "fresh")
        assert with_reuse == answers(output)


def test_a_tables_truncated_cells_follow_the_limit(ask, tmp_path):
    rows = [{"text": "the sky " * count} for count in (1, 2, 50, 60, 400)]
    (table := tmp_path / "table.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = "--prompt", "{{ text }}", "--choice", "yes", "--choice", "no"
    for more in (("--max-tokens", 9), ("--truncate", "text", "--max-tokens", 9), ("--truncate", "text")):
        done = ask(table, *flags, *more)
        assert done.rows == ask(table, *flags, *more, "--no-reuse", "--store", tmp_path / "fresh").rows
    assert 2 <= reused(done) < len(rows)


def test_a_named_job_with_other_settings_is_refused_at_the_start(run):
    rows = [chat("a", temperature=0)]
    job = run(rows).stats["job"]
    for flags in (["--engine", "padded"], ["--kv-cache-dtype", "fp8"]):
        refused = run(rows, "--reuse", job, *flags)
        assert (refused.status, "was answered with other settings" in refused.err) == (2, True), refused.err


def test_a_run_with_another_prompt_does_not_hide_the_one_before(ask, tmp_path, monkeypatch):
    monkeypatch.setattr(history, "_FREE_ROWS", 0)
    (table := tmp_path / "in.csv").write_text("text\na\nb\nc\n")
    for prompt in ("A {{ text }}", "B {{ text }}"):
        ask(table, "--prompt", prompt, "--max-tokens", 2)
    table.write_text("text\na\nb\nc\nd\n")
    assert ask(table, "--prompt", "A {{ text }}", "--max-tokens", 2).stats["rows"]["reused"] == 3
