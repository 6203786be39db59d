"""A mistake in the file is reported with its line, before any model loads."""

import pytest

RECIPE = """\
name: test
model: scribe
source: docs.csv
rows: 5
steps:
  - generate:
      column: fact
      prompt: "About {{ doc }}"
      max_tokens: 9
  - filter: "fact | length > 2"
  - dedupe: {column: fact}
"""
SCHEMA = "json_schema: {properties: {q: {type: string}}}"


@pytest.mark.parametrize(
    ("old", "new", "line", "said"),
    [
        ("max_tokens", "max_token", 9, "did you mean `max_tokens`"),
        ("rows: 5", "sample: {b: {choice: {true: 1, false: 9}}}", 4, "would take the key true as text"),
        ("rows:", "row:", 4, "did you mean `rows`"),
        ("- filter", "- filtre", 10, "did you mean `filter`"),
        ("rows: 5", "rows: 0", 4, "greater than 0"),
        ("rows: 5", "rows: 5\nrows: 6", 5, "twice"),
        ("name: test", "name: ../up", 1, "letters, digits"),
        ("model: scribe", "seed: 1", 6, "no model"),
        ("{{ doc }}", "{{ docs }}", 8, "did you mean 'doc'"),
        ("{{ doc }}", "{{ fact }}", 8, "neither the source nor an earlier step"),
        ("{{ doc }}", "{{ doc ", 8, "not a valid Jinja template"),
        ("{{ doc }}", "{doc}", 8, "write {{ doc }}"),
        ("{{ doc }}", "{{ run.day }}", 8, "has only date"),
        ('"About {{ doc }}"', "{{ doc }}", 8, "in quotes"),
        ("      prompt", "\tprompt", 8, "not valid YAML"),
        ("max_tokens: 9", "temperature: 7", 9, "`temperature`"),
        ("max_tokens: 9", "ignore_eos: true\n      regex: a", 9, "`ignore_eos` could end an answer"),
        ("max_tokens: 9", "system: Hi\n      raw: true", 9, "`system` needs the chat template, which `raw` skips"),
        ("docs.csv", "{table: docs.csv, encoding: utf-32}", 3, "`encoding`"),
        ("max_tokens: 9", "regex: '('", 9, "`regex` is not valid"),
        ("max_tokens: 9", "json_schema: none.json", 9, "no such file"),
        ("max_tokens: 9", "samples: 2\n      temperature: 0", 9, "all samples"),
        ("max_tokens: 9", f"{SCHEMA}\n  - filter: q", 10, "write fact.q"),
        ("max_tokens: 9", f"{SCHEMA}\n  - filter: fact.r", 10, "has only q"),
        ("column: fact\n", "column: Doc\n", 7, "already a column 'doc'"),
        ("fact | length > 2", "fcat", 10, "did you mean 'fact'"),
        ("fact | length > 2", "{{ fact }}", 10, "leave out the braces"),
        ("fact | length > 2", "fact | lenght", 10, "lenght"),
        ('"fact | length > 2"', "!!python/object/apply:os.getpid []", 10, "not allowed"),
        ("dedupe: {column: fact}", "dedupe: {column: fact, method: embedding}", 11, "No earlier step embeds"),
        ("dedupe: {column: fact}", "dedupe: {column: fact, threshold: 0.9}", 11, "add `method`"),
        ("dedupe: {column: fact}", "dedupe: {column: fact, against: docs.csv}", 11, "needs the column 'fact'"),
        ("dedupe: {column: fact}", "explode: fact", 11, "not a list"),
        ("dedupe: {column: fact}", "best: fact", 11, "samples"),
        ("dedupe: {column: fact}", "judge: {rubric: Good}", 11, "sees nothing"),
        ("dedupe: {column: fact}", "custom: mine", 11, "No step 'mine' is installed"),
        ("dedupe: {column: fact}", "{dedupe: fact, filter: fact}", 11, "exactly one of"),
        ("docs.csv", "none.csv", 3, "no such file"),
        ("docs.csv", "'{{ day }}.csv'", 3, "run.date"),
        ("source: docs.csv", "sample: {doc: {range: [2, 1]}}", 3, "lower first"),
        ("rows: 5", "output: {columns: [fakt]}", 4, "did you mean 'fact'"),
        ("rows: 5", "output: {splits: {../x: 1}}", 4, "a word such as"),
        ("rows: 5", "output:\n  messages:\n    user: a\n    assistant: '{{ b }}'", 7, "'b'"),
    ],
)
def test_a_mistake(harness, old, new, line, said):
    done = harness.run(RECIPE.replace(old, new, 1), head="")
    assert (done.status, f"recipe.yaml, line {line}: " in done.err, said in done.err) == (2, True, True), done.err
    assert (harness.loaded, harness.output.exists()) == ([], False)


@pytest.mark.parametrize("saved", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(harness, saved):
    harness.file.write_bytes(RECIPE.replace("About", "Über").replace("\n", "\r\n").encode(saved))
    assert harness.warmbatch("recipe", "run", harness.file, "-o", harness.output).status == 0
    assert harness.read("data/*")[0]["fact"] == "Über doc 0"


def test_an_expression_cannot_leave_its_sandbox(harness):
    done = harness.run(RECIPE.replace("fact | length > 2", "fact.__class__.__mro__"), head="")
    assert (done.status, done.rows) == (3, [])
