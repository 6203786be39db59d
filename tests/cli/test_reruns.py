"""The same command again, a changed one, and --retry."""

import os
import shutil

import pytest

from support.batches import answers, bodies, chat, completion, read_lines
from support.models.decoders import CONTEXT, save_model
from warmbatch.models import resolve

ROWS = [chat(temperature=1, ignore_eos=True), completion(ignore_eos=True)]
ENDS_AT_ONCE = completion(logit_bias={"1": 100})


def lengths(output):
    return [body["usage"]["completion_tokens"] if "usage" in body else None for body in bodies(output)]


def test_a_finished_job_is_written_again_without_a_model(run, output, monkeypatch):
    run(ROWS)
    first = output.read_bytes()
    output.unlink()
    monkeypatch.setattr(resolve, "start_worker", lambda *_: pytest.fail("the model was loaded"))
    outcome = run(ROWS, "--max-num-seqs", 1)
    assert (outcome.status, outcome.stats["rows"]["reused"], output.read_bytes()) == (0, 2, first)


@pytest.mark.parametrize(
    ("rows", "flags", "unchanged"),
    [
        ([ROWS[0], ROWS[1] | {"max_tokens": 7}], [], 1),
        (ROWS, ["--max-tokens", 40], 0),
        (ROWS, ["--seed", 1], 1),
        (ROWS, ["--dtype", "bfloat16"], 0),
        (ROWS, ["--max-model-len", 64], 0),
    ],
)
def test_changed_input_or_settings_make_a_new_job(run, output, rows, flags, unchanged):
    run(ROWS)
    first = output.read_bytes()
    assert run(rows, *flags).stats["rows"]["reused"] == unchanged
    assert run(ROWS).stats["rows"]["reused"] == 2
    assert output.read_bytes() == first


@pytest.mark.parametrize("name", ["model.safetensors", "chat_template.jinja"])
def test_changed_model_files_reuse_nothing_even_with_the_same_size_and_time(run, output, tmp_path, name):
    folder, other = save_model(tmp_path / "model"), save_model(tmp_path / "other", seed=1)
    (other / "chat_template.jinja").write_text(
        (folder / "chat_template.jinja").read_text().replace("assistant", "ASSISTANT")
    )
    run(ROWS, model=folder)
    first, before = answers(output), (folder / name).stat()
    shutil.copy(other / name, folder / name)
    os.utime(folder / name, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run(ROWS, model=folder).stats["rows"]["reused"] == 0
    assert answers(output) != first


def test_answers_do_not_depend_on_order_or_shards(run, output):
    rows = [completion(f"The {at}", temperature=1, seed=at, logprobs=2) for at in range(9)]
    run(rows)
    first = bodies(output)
    run(rows[::-1], "--shard-rows", 2, "--max-num-seqs", 3, "--max-num-batched-tokens", 5, "--threads", 1)
    assert [body["choices"] for body in bodies(output)] == [body["choices"] for body in reversed(first)]


def test_retry_length_redoes_only_rows_that_were_cut_off(run, output):
    rows = [ROWS[0], ENDS_AT_ONCE, chat(n=0), completion(max_tokens=30, ignore_eos=True), ROWS[1]]
    run(rows, "--shard-rows", 2)
    first = read_lines(output)
    outcome = run(rows, "--retry", "length", "--max-tokens", 20)
    assert lengths(output) == [20, 1, None, 30, 20]
    assert read_lines(output)[1:4] == first[1:4]
    assert (outcome.status, outcome.stats["rows"]["reused"], outcome.stats["tokens"]["completion"]) == (3, 3, 71)

    merged = output.read_bytes()
    for flags in ([], ["--retry", "length", "--max-tokens", 20]):
        assert run(rows, *flags).stats["rows"]["reused"] == 5
        assert output.read_bytes() == merged

    run(rows, "--retry", "length", "--max-tokens", 9999)
    assert [body["usage"]["total_tokens"] for body in bodies(output)[3:]] == [CONTEXT, CONTEXT]


def test_retry_follows_a_run_that_had_its_own_max_tokens(run, output):
    for limit in (3, 5, 3):
        run(ROWS, "--max-tokens", limit)
    run(ROWS, "--retry", "length", "--max-tokens", 4)
    assert lengths(output) == [4, 4]


def test_retry_means_the_run_that_wrote_its_output(run, output, tmp_path):
    run(ROWS)
    run(ROWS, "--max-tokens", 2, "-o", tmp_path / "short.jsonl")
    run(ROWS, "--retry", "failed")
    assert lengths(output) == [6, 6]


def test_retry_failed_redoes_only_failures(run, output):
    rows = [ROWS[1], completion([5] * 100, ignore_eos=True), completion(max_tokens=999, ignore_eos=True), "{"]
    run(rows, "--max-model-len", 50)
    first = read_lines(output)
    assert run(rows, "--retry", "failed", "--max-model-len", 200).stats["rows"]["reused"] == 1
    assert lengths(output) == [6, 6, None, None]
    assert run(rows, "--retry", "failed", "--max-tokens", 9).stats["rows"]["reused"] == 2
    assert lengths(output) == [6, 6, 9, None]
    assert read_lines(output)[0] == first[0]


def test_a_retry_with_nothing_to_redo_changes_nothing(run, output):
    run([ENDS_AT_ONCE])
    first = output.read_bytes()
    for flags in (["failed"], ["length", "--max-tokens", 50]):
        assert run([ENDS_AT_ONCE], "--retry", *flags).status == 0
        assert output.read_bytes() == first


def test_retries_that_make_no_sense_are_refused(run):
    def complaint(*flags, rows=ROWS):
        outcome = run(rows, "--retry", *flags)
        assert outcome.status == 2
        return outcome.err

    assert "nothing to retry" in complaint("failed")
    run(ROWS)
    assert "add --max-tokens" in complaint("length")
    assert "cut off at 6 tokens" in complaint("length", "--max-tokens", 6)
    hopeless = [chat(n=0)] + [completion()] * 200
    assert run(hopeless, "--max-failed", 0).status == 1
    assert "unfinished" in complaint("failed", rows=hopeless)


def test_a_command_that_was_refused_blocks_no_later_one(run, output):
    rows = [ROWS[1], completion([5] * 100, ignore_eos=True)]
    run(rows, "--max-model-len", 50)
    assert run(rows, "--retry", "failed", "--max-model-len", 9999).status == 2
    assert run(rows, "--max-model-len", 50).stats["rows"]["reused"] == 2
    assert run(rows, "--max-model-len", 9999).status == 2
    assert run(rows, "--retry", "failed", "--max-model-len", 200).status == 0
    assert lengths(output) == [6, 6]


def test_an_unfinished_retry_resumes(run, output):
    rows = [completion(max_tokens=999)] * 150 + [chat(n=0)]
    run(rows)
    retry = ["--retry", "failed", "--max-tokens", 1]
    stopped = run(rows, *retry, "--max-failed", 0)
    assert (stopped.status, run(rows).stats["rows"]["failed"]) == (1, 151)
    resumed = run(rows, *retry)
    assert resumed.stats["job"] in stopped.err
    assert lengths(output) == [1] * 150 + [None]


def test_the_commands_that_read_find_the_store_in_this_folder(run, warmbatch, tmp_path, monkeypatch):
    job = run([chat()]).stats["job"]
    monkeypatch.chdir(tmp_path)
    assert "completed" in warmbatch("status", job).out
    assert job in warmbatch("jobs").out and "row-0" in warmbatch("results", job).out


def test_a_recipe_in_place_of_an_input_is_recognized(warmbatch, tmp_path):
    (recipe := tmp_path / "recipe.yaml").write_text("name: test\n")
    refused = warmbatch("plan", recipe)
    assert (refused.status, "recipe run" in refused.err) == (2, True)
