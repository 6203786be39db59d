"""Bad rows, refusals, exit statuses and settings."""

import gzip
import json
import os
import subprocess
import sys

import pytest

from support.batches import bodies, chat, completion, line, read_lines, write_batch
from support.workers import worker_for
from warmbatch.models import resolve


@pytest.fixture
def no_model_may_load(monkeypatch):
    monkeypatch.setattr(resolve, "start_worker", lambda *_: pytest.fail("the model was loaded"))


def assert_refused(outcome, *phrases):
    assert outcome.status == 2
    last = outcome.err.splitlines()[-1]
    assert last.startswith("Error: ")
    assert all(phrase in last for phrase in phrases), last


def test_bad_rows_become_error_lines_and_the_rest_run(run, output):
    outcome = run([chat(), "", "{not json", completion([5] * 300), chat(messages=[]), completion()])
    rows = read_lines(output)
    assert outcome.status == 3
    assert [row["custom_id"] for row in rows] == ["row-0", None, "row-3", "row-4", "row-5"]
    assert [row["response"]["status_code"] for row in rows] == [200, 400, 400, 400, 200]
    assert len({row["id"] for row in rows}) == 5
    errors = [body["error"] for body in bodies(output)[1:4]]
    assert [(error["line"], error["code"]) for error in errors] == [
        (3, "invalid_json_line"),
        (4, "context_length_exceeded"),
        (5, "invalid_value"),
    ]
    assert errors[1]["message"].startswith("Line 4: The prompt has 300 tokens")
    assert "holds 256" in errors[1]["message"]
    assert outcome.stats["rows"] == {"total": 5, "succeeded": 2, "failed": 3, "cut_off": 2, "reused": 0}
    assert "1 with context_length_exceeded, first on line 4: The prompt has 300 tokens" in outcome.err
    assert outcome.out == ""


def test_a_job_in_which_nothing_succeeds_says_so(run, model_folder):
    outcome = run([chat(max_tokens=-1, model=str(model_folder))] * 2, model=None)
    assert (outcome.status, outcome.stats["rows"]["failed"]) == (3, 2)
    assert "2 with invalid_value, first on line 1: `max_tokens` should be" in outcome.err


def test_the_summary_accounts_for_failures_that_it_does_not_list(run):
    assert "3 in other ways" in run([chat(**{f"field{number}": 1}) for number in range(8)]).err


def test_statistics_add_up_and_are_stored_with_the_job(run, output, tmp_path):
    prompts = [[7] * 100 + [8 + at % 3] * 20 + [20 + at] for at in range(12)]
    outcome = run([completion(prompt, n=2) for prompt in prompts], "--shard-rows", 5)
    stats, usage = outcome.stats, [body["usage"] for body in bodies(output)]
    assert stats["tokens"] == {
        "prompt": 12 * 121,
        "prompt_computed": 100 + 3 * 20 + 12,
        "completion": sum(row["completion_tokens"] for row in usage),
    }
    assert stats["seconds"]["startup"] == pytest.approx(sum(stats["startup"].values()), abs=0.01)
    assert 0 < stats["seconds"]["first_token"] <= stats["seconds"]["run"]
    assert 0 < stats["memory"]["in_use"] <= stats["memory"]["peak"] < stats["memory"]["total"]
    stored = json.loads((tmp_path / ".warmbatch/jobs" / stats["job"] / "statistics.json").read_text())
    assert ({name: stored[name] for name in stats}, stored["state"]) == (stats, "completed")
    assert "12/12 rows (100%)" in outcome.err
    assert "\x1b" not in outcome.err


@pytest.mark.parametrize(("share", "status"), [(0.25, 0), (0.2, 3)])
def test_max_failed_tolerates_a_share(run, share, status):
    assert run([chat(), chat(), chat(), chat(n=0)], "--max-failed", share).status == status


def test_max_failed_stops_a_hopeless_job_and_it_can_still_be_finished(run, output):
    rows = [completion(max_tokens=1)] * 150 + [chat(n=0)] * 30
    outcome = run(rows, "--max-failed", 0.1)
    assert (outcome.status, output.exists()) == (1, False)
    assert "30 of 180 rows failed" in outcome.err
    assert "line 151: `n` should be" in outcome.err
    assert run(rows).stats["rows"]["succeeded"] == 150


def test_a_row_larger_than_the_cache_fails_alone(run, output, model_folder):
    block_bytes = worker_for(model_folder).engine.backend.block_bytes  # It depends on the processor's vectors.
    rows = [completion([5] * 200), completion([5] * 20), chat(max_tokens=None, ignore_eos=True)]
    assert run(rows, "--kv-cache-memory-bytes", 3 * block_bytes).status == 3
    large, small, open_ended = bodies(output)
    assert "KV cache holds 128" in large["error"]["message"]
    assert small["usage"]["prompt_tokens"] == 20
    assert open_ended["choices"][0]["finish_reason"] == "length"


@pytest.mark.usefixtures("no_model_may_load")
class TestRefusals:
    def test_a_repeated_id(self, run, output):
        rows = [line("a", completion("x")), line("b", completion("y")), "", line("a", completion("z"))]
        for _ in range(2):
            assert_refused(run(rows, "--shard-rows", 1), "'a'", "line 1", "line 4")
        assert not output.exists()

    @pytest.mark.parametrize("rows", [[], ["", "  "]])
    def test_an_empty_file(self, run, rows):
        assert_refused(run(rows), "is empty")

    def test_a_file_of_another_kind(self, run):
        assert_refused(run(["id,text", "1,Hi"]), "not an OpenAI Batch file")

    def test_a_missing_file(self, warmbatch, output, tmp_path):
        assert_refused(warmbatch("run", tmp_path / "none.jsonl", "-o", output), "none.jsonl", "no such file")
        assert_refused(warmbatch("run", tmp_path, "-o", output), "is a folder")
        assert_refused(warmbatch("run", "-o", output), "Name the input")

    def test_no_model_or_two(self, run, model_folder):
        assert_refused(run([chat()], model=None), "--model")
        assert_refused(run([chat(model=str(model_folder)), chat(model="other")], model=None), "Line 2", "'other'")

    @pytest.mark.parametrize(
        ("name", "complaint"),
        [
            ("none/out.jsonl", "folder does not exist"),
            ("batch.jsonl/out.jsonl", "not a directory"),
            (".", "one would overwrite the other"),
            ("batch.jsonl", "different files"),
            ("out.csv", "JSON lines"),
        ],
    )
    @pytest.mark.parametrize("flag", ["-o", "--stats"])
    def test_a_place_that_cannot_be_written(self, run, tmp_path, flag, name, complaint):
        if (flag, name) == ("--stats", "out.csv"):
            name, complaint = "out.jsonl", "different files"
        assert_refused(run([chat()], flag, tmp_path / name), complaint)

    def test_a_loop_of_links(self, run, warmbatch, tmp_path, output):
        (loop := tmp_path / "loop").symlink_to(loop)
        assert_refused(warmbatch("run", loop, "-o", output), "symbolic links")
        assert_refused(run([chat()], "-o", loop / "out.jsonl"), "Cannot write")

    def test_a_store_that_cannot_be_written(self, run, tmp_path):
        assert_refused(run([chat()], "--store", tmp_path / "batch.jsonl"), "--store")

    @pytest.mark.parametrize(
        "flags",
        [["--max-tokens", "0"], ["--max-failed", "nan"], ["--device", "tpu"], ["--fast"]],
    )
    def test_a_wrong_flag(self, run, flags):
        assert_refused(run([chat()], *flags), flags[0])

    @pytest.mark.parametrize(
        ("content", "complaint"),
        [
            ("max_token: 3", "did you mean 'max-tokens'"),
            ("seed: 1.5", "--seed"),
            ("- seed", "by flag name"),
            ("a: [", "not valid YAML"),
        ],
    )
    def test_a_wrong_config(self, run, tmp_path, content, complaint):
        (config := tmp_path / "config.yaml").write_text(content)
        assert_refused(run([chat()], "--config", config), complaint)


@pytest.mark.parametrize(("name", "content"), [("config.yaml", "max-tokens: 2"), ("config.toml", "max_tokens = 2")])
def test_flags_beat_variables_which_beat_the_config(run, tmp_path, monkeypatch, name, content):
    def generated(*flags):
        return run([completion(ignore_eos=True)], "--config", tmp_path / name, *flags).stats["tokens"]["completion"]

    (tmp_path / name).write_text(content)
    assert generated() == 2
    monkeypatch.setenv("WARMBATCH_MAX_TOKENS", "3")
    assert generated() == 3
    assert generated("--max-tokens", 4) == 4


def test_vllms_spelling_and_a_gzipped_output(warmbatch, tmp_path, model_folder):
    batch = write_batch(tmp_path / "batch.jsonl", [chat(model="gpt-4o")])
    outcome = warmbatch("run", "-i", batch, "-o", tmp_path / "out.jsonl.gz", "--model", model_folder)
    assert outcome.status == 0
    assert "Rows name the model gpt-4o" in outcome.err
    assert json.loads(gzip.decompress((tmp_path / "out.jsonl.gz").read_bytes()))["custom_id"] == "row-0"


def test_a_rows_text_cannot_steer_the_terminal(run):
    outcome = run([chat(**{"\x1b[2J[bold]": 1})])
    assert "`\\x1b[2J[bold]` is not supported" in outcome.err


def test_help_imports_no_model_library():
    command = [sys.executable, "-X", "importtime", "-m", "warmbatch", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {entry.rpartition("|")[2].strip() for entry in done.stderr.splitlines()}
    assert "--retry" in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "numba", "numpy", "boto3"}


@pytest.mark.parametrize("group", [[], ["recipe"], ["schedule"], ["weights"]])
def test_no_summary_of_a_command_is_cut_off(group):
    command = [sys.executable, "-m", "warmbatch", *group, "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=os.environ | {"COLUMNS": "80"})
    assert "..." not in done.stdout.split("Commands:")[1]


def test_an_offset_leaves_out_the_first_rows_of_a_batch_file_or_a_table(run, ask, output, tmp_path):
    assert run([completion()] * 4, "--offset", 1, "--limit", 2).status == 0
    assert [line["custom_id"] for line in read_lines(output)] == ["row-1", "row-2"]
    assert "no rows after the first 4" in run([completion()] * 4, "--offset", 4).err
    (table := tmp_path / "table.csv").write_text("text\na\nb\nc\n")
    assert [row["text"] for row in ask(table, "--prompt", "{{ text }}", "--max-tokens", 1, "--offset", 2).rows] == ["c"]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--quantization", "int8"], "a flag of vLLM; use --quantize."),
        (["--enable-prefix-caching"], "always has prefix caching."),
        (["--quantize", "awq"], "'--quantize': 'awq' is not one of"),
        (["--max-model-len", "4k"], "give a whole number in digits"),
        (["--enforce-eager"], "is for cuda"),
        (["-o", "out.csv"], "If the input is a table, add --prompt"),
    ],
)
def test_a_newcomers_flags_get_their_remedy(run, flags, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = run([line("a", chat("Hi"))], "--device", "cpu", *flags)
    assert (outcome.status, said in outcome.err) == (2, True), outcome.err


def test_a_message_that_nobody_reads_stops_nothing():
    read_end, write_end = os.pipe()
    os.close(read_end)
    program = "from warmbatch.cli.output.terminal import print_message; print_message('a'); print('went on')"
    done = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=write_end)
    os.close(write_end)
    assert (done.returncode, done.stdout) == (0, b"went on\n")
