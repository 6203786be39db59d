"""A run as a whole: its size, its limits, its dataset, and going on after a death."""

import random
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.scribe import TOKENS
from warmbatch import Client, WarmbatchError
from warmbatch.local.recipe_workers import RecipeWorkers
from warmbatch.recipes.definition.pipeline import pipeline_of
from warmbatch.recipes.definition.quota import Quota
from warmbatch.recipes.runs import source
from warmbatch.recipes.runs.runner import advance
from warmbatch.recipes.state.lookup import resolve_run
from warmbatch.recipes.state.records import RoundResult
from warmbatch.storage.store.directory import DirectoryStore

FACTS = """
    source: docs.csv
    rows: 12
    steps:
      - generate: {column: fact, prompt: "{{ doc }} <digit><digit>", samples: 2}
      - filter: "fact[-1] < '4'"
      - judge: {rubric: "Rate {{ fact }}"}
      - dedupe: {column: fact, method: minhash, earlier_runs: true}
"""
HOPELESS = """
    source: docs.csv
    rows: 500
    %s
    steps:
      - generate: {column: fact, prompt: "<digit><digit> <word>"}
      - filter: "fact[0] != '1'"
      - filter: "%s"
"""


@settings(max_examples=150)
@given(
    st.integers(1000, 20_000),
    st.sampled_from([0.06, 0.1, 0.3, 0.7, 0.95, 1.0]),
    st.sampled_from([(1, True), (4, True), (8, False), (30, False)]),
    st.integers(),
)
def test_at_a_steady_rate_little_is_generated_beyond_need(rows, rate, fan, seed):
    (samples, is_known), chance, past, total, needed = fan, random.Random(seed), [], 0, 0
    quota = Quota(
        rows=rows,
        source_rows=10,
        attempt_limit=None,
        token_limit=None,
        rows_per_attempt=samples if is_known else 1,
        peak_rows_per_attempt=samples,
        is_bounded=is_known,
    )
    while not quota.is_met(past):
        assert not quota.limit_reached(past)
        # An attempt's samples pass or fail together, which makes the rate hardest to learn.
        yields = [samples * (chance.random() < rate) for _ in range(quota.next_size(past))]
        accepted = min(sum(yields), rows - total)
        for each in yields:
            needed, total = needed + (total < rows), total + each
        past.append(
            RoundResult(
                attempts=len(yields),
                tokens=0,
                passed=sum(yields),
                passed_attempts=sum(map(bool, yields)),
                accepted=accepted,
                used_attempts=0,
                batches=0,
                column_types={},
                rejected_column_types={},
                dimensions={},
            )
        )
    assert (sum(each.attempts for each in past) <= 1.15 * needed, len(past) <= 12) == (True, True)


def test_a_limit_on_attempts_keeps_what_was_accepted_and_names_the_step(harness):
    done = harness.run(HOPELESS % ("limits: {attempts: 300}", "fact[1] == '0'"))
    assert (done.status, len(harness.prompts), 10 < len(done.rows) < 60) == (3, 300, True)
    assert f'with {len(done.rows)} of 500 rows. The step that rejected most is "3. filter"' in done.err
    assert ("short of its rows" in (harness.output / "README.md").read_text(), done.stats["state"]) == (True, "short")
    assert Client(harness.store).latest_dataset("test") is None


def test_a_limit_on_tokens(harness):
    done = harness.run(HOPELESS % ("limits: {tokens: 3010}", "fact[1] == '0'"))
    assert (done.status, len(harness.prompts) * 2 * TOKENS, "3,010 tokens" in done.err) == (3, 3000, True)


def test_without_limits_a_barren_recipe_stops_early(harness):
    done = harness.run(HOPELESS % ("", "false"))
    assert (done.status, done.rows, len(harness.prompts) <= 2000, "gave no row" in done.err) == (3, [], True, True)


def test_the_same_recipe_and_seed_give_the_same_dataset_and_are_not_made_twice(harness):
    first, asked = harness.rows(FACTS), len(harness.prompts)
    shutil.rmtree(harness.output)
    assert (harness.rows(FACTS), len(harness.prompts)) == (first, asked)
    assert harness.rows(FACTS, "--store", harness.folder / "other") == first
    assert harness.rows(FACTS, "--store", harness.folder / "third", "--seed", 1) != first


class Death(BaseException):
    pass


def test_a_death_at_any_write_redoes_no_finished_work(harness, monkeypatch):
    monkeypatch.setattr(source, "_BATCH_ROWS", 8)
    clean, asked = harness.rows(FACTS, "--store", harness.folder / "clean"), len(harness.prompts)
    shutil.rmtree(harness.output)
    create, fatal, deaths = DirectoryStore.create, set(), 0

    def dying(store, key, content):
        """After each new key, since a death before the next one is no different."""
        place = key.rpartition("/")[0] if "/attempts/" in key else key  # Each try of a shard has a key of its own.
        if (is_new := create(store, key, content)) and place not in fatal:
            fatal.add(place)
            raise Death
        return is_new

    monkeypatch.setattr(DirectoryStore, "create", dying)
    harness.prompts.clear()
    while True:
        try:
            assert harness.rows(FACTS) == clean
            break
        except Death:
            deaths += 1
            assert not harness.output.exists() or harness.read("data/*") == clean
    assert (len(harness.prompts), deaths > 50) == (asked, True)
    assert [key for key in DirectoryStore(harness.store).list("recipes/") if "/work/" in key] == []


def test_runs_continue_through_a_source_that_grows(harness):
    recipe = "source: docs.csv\nrows: 4\nsteps: [filter: \"doc != 'doc 1' and doc != 'doc 2'\"]"

    def docs(seed):
        return "".join(row["doc"][-1] for row in harness.rows(recipe, "--continue", "--seed", seed))

    assert (docs(1), docs(2)) == ("0345", "6789")
    harness.table("docs.csv", "doc", *(f"doc {name}" for name in "0123456789ab"))
    assert docs(3) == "ab03"


def test_paths_and_templates_know_the_date(harness):
    harness.table("2026-02-28.csv", "date", "own")
    recipe = "source: '{{ run.yesterday }}.csv'\nsteps: [generate: {column: a, prompt: '{{ run.date }} {{ date }}'}]"
    assert harness.rows(recipe, "--date", "2026-03-01") == [{"date": "own", "a": "2026-03-01 own"}]


@pytest.mark.slow
def test_datasets_opens_the_splits_and_no_source_row_is_in_two(harness, tmp_path):
    import datasets

    harness.table("docs.csv", "doc", *(f"```doc {number} <b>" for number in range(40)))
    recipe = """
        source: docs.csv
        revision: abc123
        rows: 200
        steps: [generate: {column: a, prompt: "<digit>", samples: 3}, filter: a != '0']
        output:
          splits: {train: 0.7, test: 0.3, never: 1e-9}
          messages: {system: "Be brief.", user: "{{ doc }}", assistant: "{{ a }}"}
    """
    tests = []
    for seed in (1, 2):
        harness.rows(recipe, "--seed", seed)
        loaded = datasets.load_dataset(str(harness.output), cache_dir=str(tmp_path / f"cache{seed}"))
        assert (list(loaded), len(loaded["train"]) + len(loaded["test"])) == (["train", "test"], 200)
        assert not set(loaded["train"]["doc"]) & set(loaded["test"]["doc"])
        tests.append(set(loaded["test"]["doc"]))
    assert tests[0] == tests[1]
    row = loaded["train"][0]
    assert [tuple(turn.values()) for turn in row["messages"]] == [
        ("system", "Be brief."),
        ("user", row["doc"]),
        ("assistant", row["a"]),
    ]
    rejected = datasets.load_dataset(str(harness.output), "rejected", cache_dir=str(tmp_path / "cache"))["train"]
    assert (rejected[0]["step"], rejected[0]["a"]) == ("2. filter", "0")
    card = (harness.output / "README.md").read_text()
    for part in (
        "| `scribe` | `abc123` |",
        "with the seed 2",
        "| 2. filter | ",
        "````json\n",
        harness.file.read_text(),
    ):
        assert part in card


def test_a_folder_that_is_not_ours_is_never_replaced(harness):
    harness.output.mkdir()
    (harness.output / "README.md").write_text("mine")
    done = harness.run(FACTS)
    assert (done.status, "holds README.md" in done.err, harness.loaded) == (2, True, [])


def test_a_preview_shows_every_step_and_keeps_nothing(harness):
    done = harness.run(FACTS, "--preview")
    assert (done.status, harness.output.exists(), harness.store.exists()) == (0, False, False)
    for part in (
        "source: ",
        "    doc: doc 0",
        "1. generate: ",
        "    fact: doc 0 ",
        "reason: It fails",
        "    score: ",
        "4. dedupe",
    ):
        assert part in done.out


def test_the_latest_complete_run_and_deleting_it(harness, warmbatch, tmp_path):
    store = "--store", harness.store
    first = harness.run(FACTS)
    harness.output = tmp_path / "second"
    second = harness.run(FACTS, "--seed", 1)
    harness.output = tmp_path / "short"
    assert harness.run(FACTS + "    limits: {attempts: 2}\n").status == 3
    assert warmbatch("recipe", "latest", "test", *store).out == f"{tmp_path}/second\n"
    assert "short" in warmbatch("recipe", "status", *store).out
    assert warmbatch("recipe", "delete", second.stats["run"], *store).status == 0
    harness.output = tmp_path / "copy"
    assert warmbatch("recipe", "results", "test", "-o", harness.output, *store).status == 0
    assert harness.read("data/*") == first.rows
    assert list(Client(harness.store).jobs(labels={"run": second.stats["run"]})) == []
    assert {job.state for job in Client(harness.store).jobs(labels={"run": first.stats["run"]})} == {"completed"}
    assert warmbatch("recipe", "status", "../jobs", *store).status == 2


def test_a_source_row_keeps_its_split_when_others_bring_a_column_or_split_by_decides(harness):
    recipe = "source: d.jsonl\nsteps: [filter: 'true']\noutput: {splits: {train: 1, test: 1}%s}"
    lines, tests = [f'{{"doc": "d{number}", "group": {number % 8}}}' for number in range(40)], []
    for more in ([], ['{"note": "n", "doc": "new"}']):
        harness.table("d.jsonl", *more, *lines)
        harness.rows(recipe % "")
        tests.append({row["doc"] for row in harness.read("data/test*")} - {"new"})
    assert (tests[0] == tests[1], 5 < len(tests[0]) < 35) == (True, True)
    harness.rows(recipe % ", split_by: group")
    train, test = ({row["group"] for row in harness.read(f"data/{split}*")} for split in ("train", "test"))
    assert (bool(train), bool(test), train & test) == (True, True, set())
    assert "line 5: `split_by` must be one of" in harness.run(recipe % ", split_by: grop").err


def test_a_column_that_is_left_out_stays_out_and_a_short_run_is_never_the_latest(harness):
    harness.table("docs.csv", "doc,email", "a,a@example.com", "b,b@example.com")
    recipe = "source: docs.csv\nrows: 1\nsteps: [filter: doc == '%s']\noutput: {columns: [doc]}"
    assert {name for row in harness.run(recipe % "b").rejected for name in row} == {"doc", "step", "reason", "attempt"}
    latest = "recipe", "latest", "test", "--store", harness.store
    assert harness.warmbatch(*latest).out.strip() == str(harness.output)
    assert (harness.run(recipe % "none").status, harness.warmbatch(*latest).status) == (3, 1)


def test_a_stopped_run_outlives_its_deleted_job_but_not_another_run(harness, monkeypatch):
    recipe = """
        source: docs.csv
        rows: 2
        steps: [generate: {column: a, prompt: "{{ doc }}"}, dedupe: {column: a, earlier_runs: true}]
    """

    def stop(*_):
        raise WarmbatchError("The power failed.")

    with monkeypatch.context() as patch:
        patch.setattr(RecipeWorkers, "run", stop)
        assert [harness.run(recipe, "--seed", seed).status for seed in (1, 2)] == [1, 1]
    client, store = Client(harness.store), DirectoryStore(harness.store)
    for status in list(client.jobs()):
        client.job(status.job).delete()
    assert [row["a"] for row in harness.rows(recipe, "--seed", 1)] == ["doc 0", "doc 1"]
    other = resolve_run(store, "test")
    with pytest.raises(WarmbatchError, match="could repeat rows"):
        advance(store, other, pipeline_of(other))
    assert [row["a"] for row in harness.rows(recipe, "--seed", 2)] == ["doc 2", "doc 3"]
