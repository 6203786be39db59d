"""Computed columns, patterns and majority votes."""

import json
from collections import Counter

import datasets
import pytest

from support.tables import prompts_of
from warmbatch.formats.table.templates import patterns
from warmbatch_worker.errors import Refused


def test_computed_columns_see_earlier_ones_and_have_types(harness):
    harness.table("in.csv", "text", '"It is 12, or 1,500."', "None.", "1/0")
    done = harness.run(r"""
        source: in.csv
        steps:
          - compute:
              numbers: text | regex_replace(',(?=\d)') | regex_findall('\d+') | map('int') | list
              last: numbers | last
              word: text | regex_search('(?i)it (\w+)')
              ratio: 3000 // last if numbers else none
    """)
    assert [list(row.values())[1:] for row in done.rows] == [[[12, 1500], 1500, "is", 2], [[], None, None, None]]
    assert "by zero" in done.rejected[0]["reason"]


@pytest.mark.parametrize(
    ("pattern", "problem"), [("(", "is not valid"), (r"\bx", "backspace"), ("(a{999}){999}", "multiply")]
)
def test_a_pattern_that_cannot_work_is_refused_at_the_start(pattern, problem):
    with pytest.raises(Refused, match=problem):
        prompts_of("text\na\n", "t.csv", f"{{{{ text | regex_search('{pattern}') }}}}")


def test_a_search_without_an_end_or_a_match_fails_its_row_alone(monkeypatch):
    monkeypatch.setattr(patterns, "_SECONDS", 0.2)
    slow, missed, found = prompts_of(f"text\n{'a' * 90}!\nb\naa\n", "t.csv", "{{ text | regex_search('^(?:a|aa)+$') }}")
    assert ("took more than" in slow.message, "has no value" in missed.message, found) == (True, True, "aa")


def test_the_commonest_value_wins_and_a_question_whose_samples_were_all_cut_off_counts(harness):
    harness.table("in.csv", "question", *(f"{number} = <digit>" for number in range(6)), "cut = 1")
    done = harness.run(r"""
        source: in.csv
        steps:
          - generate: {column: work, prompt: "{{ question }}", samples: 9, cut_off_column: cut_off}
          - compute: {answer: "none if cut_off else work | regex_search('= (.)') | int % 3"}
          - vote: answer
    """)
    *answered, cut = done.rows
    assert (len(answered), cut["answer"], cut["votes"], cut["cut_off"]) == (6, None, 0, True)
    for attempt, row in enumerate(answered):
        counts = Counter([row["answer"], *(each["answer"] for each in done.rejected if each["attempt"] == attempt)])
        assert (counts.total(), counts[row["answer"]], row["votes"]) == (9, row["votes"], max(counts.values()))


def test_a_vote_needs_samples(harness):
    assert "give an earlier `generate` several" in harness.run("source: docs.csv\nsteps: [vote: doc]").err


def test_a_dataset_as_jsonl_has_the_same_rows(harness, warmbatch):
    rows = harness.rows("source: docs.csv\nsteps: [compute: {n: 'doc[-1] | int'}, filter: n > 2]")
    flags = "-o", harness.output, "--format", "jsonl", "--store", harness.store
    assert warmbatch("recipe", "results", "test", *flags).status == 0
    assert list(map(json.loads, (harness.output / "data/train-00000.jsonl").read_text().splitlines())) == rows
    for name, count in [("default", 7), ("rejected", 3)]:
        assert (
            len(datasets.load_dataset(str(harness.output), name, cache_dir=harness.folder / "cache")["train"]) == count
        )
