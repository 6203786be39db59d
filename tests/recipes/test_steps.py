"""What each source and step does to the rows."""

import sys
from collections import Counter

import pytest

from warmbatch import Reject


def column(rows, name):
    return [row[name] for row in rows]


def test_it_cycles_through_the_source_until_exactly_n_rows_are_accepted(harness):
    done = harness.run("""
        source: docs.csv
        rows: 25
        steps:
          - generate: {column: fact, prompt: "{{ doc }}: <digit> <word>"}
          - filter: "fact.split()[2] | int < 5"
    """)
    assert (done.status, len(done.rows), harness.loaded) == (0, 25, ["scribe"])
    assert all(row["fact"].startswith(row["doc"]) and int(row["fact"].split()[2]) < 5 for row in done.rows)
    assert len(set(column(done.rows, "fact"))) == 25
    assert len(done.rows) + len(done.rejected) == len(harness.prompts) == done.stats["attempts"] > 25
    assert all(row["doc"] == f"doc {row['attempt'] % 10}" for row in done.rejected)
    assert set(column(done.rejected, "step")) - {"surplus"} == {"2. filter"}


def test_cut_off_failed_and_unreadable_rows_are_kept_beside_the_dataset(harness):
    harness.table("in.jsonl", '{"t": "fine"}', '{"t": "cut"}', '{"t": "refuse"}', "{oops", '{"u": 1}', '{"t": " "}')
    done = harness.run("source: in.jsonl\nsteps: [generate: {column: a, prompt: '{{ t }}'}]")
    assert (done.status, done.rows) == (0, [{"t": "fine", "u": None, "a": "fine"}])
    wanted = {1: "cut off", 2: "refuses", 3: "not valid JSON", 4: "`t` has no value", 5: "empty"}
    assert {row["attempt"]: wanted[row["attempt"]] in row["reason"] for row in done.rejected} == dict.fromkeys(
        wanted, True
    )
    assert [row["step"] for row in done.rejected if row["attempt"] in (1, 3)] == ["source", "1. generate"]


def test_with_ignore_eos_an_answer_that_reaches_its_limit_is_accepted(harness):
    harness.table("in.jsonl", '{"t": "cut"}')
    rows = harness.rows("source: in.jsonl\nsteps: [generate: {column: a, prompt: '{{ t }}', ignore_eos: true}]")
    assert rows == [{"t": "cut", "a": "cut"}]


def test_a_csv_row_whose_only_cell_in_the_prompt_is_empty_is_rejected(harness):
    harness.table("in.csv", "id,Text", "1,fine", "2,")
    done = harness.run("source: in.csv\nsteps: [generate: {column: a, prompt: 'Say {{ text }}'}]")
    assert (column(done.rows, "id"), "`text` has no value" in done.rejected[0]["reason"]) == (["1"], True)


def test_samplers(harness):
    rows = harness.rows("""
        rows: 1200
        sample:
          country: {choice: {NO: 3, SE: 1}}
          pair: {choice: [a, b, c], weights: [100, 1, 1], count: 2}
          die: {range: [1, 6]}
          share: {range: [0, 0.5]}
          style: {combinations: {tone: [dry, warm], size: [1, 2, 3], age: [old, new]}}
          shots: {examples: {table: docs.csv, column: doc}, count: 4}
        steps: [filter: "true"]
    """)
    assert (850 < Counter(column(rows, "country"))["NO"] < 950, harness.loaded) == (True, [])
    assert {len(set(row["pair"])) for row in rows} == {2}
    assert 500 < sum(row["pair"] == ["a", "b"] for row in rows) < 700
    assert set(column(rows, "die")) == {1, 2, 3, 4, 5, 6}
    assert 0 <= min(column(rows, "share")) < 0.01 < 0.49 < max(column(rows, "share")) <= 0.5
    assert len({str(row["style"]) for row in rows[:12]}) == 12
    assert ({len(set(row["shots"])) for row in rows}, len({s for row in rows for s in row["shots"]})) == ({4}, 10)


def test_a_schema_gives_typed_columns_and_a_list_becomes_rows(harness):
    harness.table(
        "schema.json", '{"properties": {"n": {"type": "number"}, "qs": {"type": "array", "items": {"type": "string"}}}}'
    )
    rows = harness.rows("""
        source: docs.csv
        rows: 5
        steps:
          - generate: {prompt: '{"n": 1, "qs": ["{{ doc }} a", "{{ doc }} b"]}', json_schema: schema.json}
          - explode: {column: qs, into: q}
          - generate: {column: whole, prompt: '{"n": 2, "qs": ["{{ q }}!"]}', json_schema: schema.json, model: scribe-2}
          - explode: whole.qs
        output: {columns: [n, q, qs]}
    """)
    assert column(rows, "qs") == ["doc 0 a!", "doc 0 b!", "doc 1 a!", "doc 1 b!", "doc 2 a!"]
    assert (rows[0], type(rows[0]["n"]), harness.loaded) == (
        {"n": 1, "q": "doc 0 a", "qs": "doc 0 a!"},
        float,
        ["scribe", "scribe-2"],
    )


SAMPLED = """
    source: docs.csv
    steps:
      - generate: {column: a, prompt: "<word>", samples: 4}
      - judge: {rubric: "Is it good?", prompt: "{{ a }}", scale: [0, 10]}
      - best: %s
"""


@pytest.mark.parametrize(("best", "pick"), [("score", max), ("{by: score, lowest: true}", min)])
def test_the_best_of_n(harness, best, pick):
    done = harness.run(SAMPLED % best)
    assert (column(done.rows, "doc"), len(done.rejected)) == ([f"doc {n}" for n in range(10)], 30)
    for row in done.rows:
        assert row["score"] == pick(each["score"] for each in [row, *done.rejected] if each["doc"] == row["doc"])
    assert "`score` are model-labelled" in (harness.output / "README.md").read_text()
    assert done.stats["steps"][3] == {"name": "3. best", "rows": 10, "rejected": 0, "reason": None}


def test_pairs_have_a_chosen_that_is_really_better(harness):
    done = harness.run("""
        source: docs.csv
        rows: 30
        steps:
          - generate: {column: a, prompt: "<digit>", samples: 2}
          - best: {by: "(a | int) // 5", pairs: a}
    """)
    assert all(int(row["chosen"]) >= 5 > int(row["rejected"]) for row in done.rows)
    assert (len(done.rows), "no pair" in done.stats["steps"][2]["reason"]) == (30, True)


LONG = "The committee met on a rainy afternoon to discuss the harbour, its cranes, and the budget for the coming year"
EMBED = "- embed: {column: t, model: scribe-e}"


@pytest.mark.parametrize(
    ("method", "kept"), [("exact", [0, 2, 3, 4, 6]), ("minhash", [0, 3, 4]), ("embedding, threshold: 0.99", [0, 3])]
)
def test_duplicates_within_the_run_and_of_an_evaluation_set(harness, method, kept):
    held_out = "Which river flows through the old capital, and who built the first of its seven bridges across it?"
    texts = [LONG, f" {LONG.upper()}", LONG + "s", "zzz", LONG[::-1], held_out, held_out + "!"]
    harness.table("in.csv", "n;t", *(f"{number};{text}" for number, text in enumerate(texts)))
    harness.table("eval.csv", "Question;x", f"{held_out};1", ";2")
    done = harness.run(f"""
        source: in.csv
        steps:
          {EMBED * method.startswith("embedding")}
          - dedupe: {{column: t, method: {method}, against: {{table: eval.csv, column: question}}}}
    """)
    assert [int(row["n"]) for row in done.rows] == kept, done.err
    reasons = {row["n"]: row["reason"] for row in done.rejected}
    assert ("earlier row of this run" in reasons["1"], "eval.csv" in reasons["5"]) == (True, True)
    if method.startswith("embedding"):
        assert done.rows[1]["embedding"] == [0] * 25 + [3]


@pytest.mark.parametrize("method", ["exact", "minhash", "embedding"])
def test_a_run_repeats_no_earlier_one_even_from_before_the_recipe_deduplicated(harness, method):
    recipe = "sample: {t: [aa, bb, cc, dd, ee, ff, gg, hh, ii]}\nrows: 3\nsteps:\n"
    first = harness.rows(recipe + "  - dedupe: t")
    recipe += f"  {EMBED * (method == 'embedding')}\n  - dedupe: {{column: t, method: {method}, earlier_runs: true}}"
    later = [row for seed in (1, 2) for row in harness.rows(recipe, "--seed", seed)]
    assert len(set(column(first + later, "t"))) == 9
    exhausted = harness.run(recipe, "--seed", 3)
    assert (exhausted.status, exhausted.rows, "an earlier run" in exhausted.err) == (3, [], True)


def test_a_surplus_row_does_not_count_as_published(harness):
    harness.table("in.jsonl", '{"t": ["a", "b", "c", "d"]}')
    recipe = "source: in.jsonl\nrows: 2\nsteps: [explode: t, dedupe: {column: t, earlier_runs: true}]"
    assert [column(harness.rows(recipe, "--seed", seed), "t") for seed in (1, 2)] == [["a", "b"], ["c", "d"]]


class Words:
    reads, makes = ["Doc"], ["word"]

    def __init__(self, without):
        self.without = without

    def __call__(self, row):
        if row["Doc"] == self.without:
            raise Reject("Not that one.")
        if row["doc"] == "doc 2":
            return {"word": object()}
        return [{"word": word} for word in row.pop("doc").split()]


def test_a_users_own_step_is_an_entry_point(harness, monkeypatch):
    (info := harness.folder / "site/mine-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[warmbatch.steps]\nwords = mine:Words\n")
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])
    recipe = "source: docs.csv\nsteps:\n- custom: {name: words, settings: {%s: doc 1}}\n- filter: word != 'doc'"
    done = harness.run(recipe % "without")
    assert done.rows == [{"doc": f"doc {n}", "word": str(n)} for n in (0, 3, 4, 5, 6, 7, 8, 9)]
    reasons = [row["reason"] for row in done.rejected if row["step"] == "1. custom"]
    assert (reasons[0], reasons[1].startswith("TypeError"), len(reasons)) == ("Not that one.", True, 2)
    assert "line 5: The step 'words' cannot be set up: TypeError" in harness.run(recipe % "withuot").err
