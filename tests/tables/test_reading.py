"""From a file as people save it to prompts."""

import csv
import gzip
import io
import json
import re
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmbatch.jobs.inputs import open_input
from warmbatch.jobs.options import InputOptions
from warmbatch_worker.errors import Refused

CELLS = [["id", "first_name", "note"], ["007", "Zoë", "a, b; c"], ["2", "Åke", 'says "hi"\nand “bye”'], ["3", "Li", ""]]
PROMPT = "{{ first_name }}|{{ note }}"
EXPECTED = [f"{name}|{note}" for _, name, note in CELLS[1:]]


def prompts(content, name="table.csv", prompt=PROMPT, **options):
    """Or a row's error."""
    with tempfile.TemporaryDirectory() as folder:
        files = content if isinstance(content, dict) else {name: content}
        for path, data in files.items():
            Path(folder, path).parent.mkdir(exist_ok=True)
            Path(folder, path).write_bytes(data.encode() if isinstance(data, str) else data)
        address = folder if isinstance(content, dict) else f"{folder}/{name}"
        with open_input(address, InputOptions(prompt=prompt, raw=True, **options), "model") as source:
            return [row.request.prompts[0] if row.request else row.failure for row in source.rows(0)]


def saved(rows=CELLS, **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def as_parquet(columns):
    pq.write_table(pa.table(columns), sink := io.BytesIO())
    return sink.getvalue()


FORMS = {
    "clean": saved(),
    "semicolons": saved(delimiter=";"),
    "tabs": saved(delimiter="\t"),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "excel's sep line": "sep=;\n" + saved(delimiter=";"),
    "byte-order mark": saved(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "utf-16": saved(delimiter="\t").encode("utf-16"),
    "utf-16 unmarked": saved().encode("utf-16-le"),
    "windows-1252": saved(delimiter=";").encode("cp1252"),
    "crlf": saved().replace("\n", "\r\n"),
    "cr": saved().replace("\n", "\r"),
    "title": "Notes, May\nfor the team\n\n" + saved(),
    "title as excel saves it": saved([["note", "", ""], ["", "", ""], *CELLS], delimiter=";"),
    "blank rows": "\n" + saved([CELLS[0], [], CELLS[1], ["", " ", ""], *CELLS[2:], ["", "", ""]]),
    "empty last columns": saved([[*row, "", ""] for row in CELLS]),
    "header": saved([[" ID", "First Name ", "NOTE\xa0"], *CELLS[1:]]),
    "space after commas": "id, first_name, note\n"
    + "".join(", ".join(saved([[c]])[:-1] for c in r) + "\n" for r in CELLS[1:]),
    "gzip": gzip.compress(saved().encode()),
    "jsonl": "".join(json.dumps(dict(zip(CELLS[0], row, strict=True))) + "\n" for row in CELLS[1:]),
    "parquet": as_parquet({name: list(cells) for name, *cells in zip(*CELLS, strict=True)}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_ones_prompts(form):
    assert prompts(FORMS[form], "table" if form in ("jsonl", "parquet") else "table.csv") == EXPECTED


texts = st.text('ab ,;\t|"\n=é', max_size=6).filter(str.strip)


@settings(max_examples=300)
@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=4), st.sampled_from(",;\t|"), st.booleans())
def test_any_cells_come_back(rows, delimiter, is_single):
    rows = [row[: 2 - is_single] for row in [("text", "other"), *rows]]
    assert prompts(saved(rows, delimiter=delimiter), prompt="{{ text }}") == [row[0] for row in rows[1:]]


def test_one_column_and_tsv_need_no_quotes():
    assert prompts("text\nHello, world\na;b\n", prompt="{{ text }}") == ["Hello, world", "a;b"]
    assert prompts('id\ttext\n1\t"Hi" she said\n2\t"open\n', "t.tsv", "{{ text }}") == ['"Hi" she said', '"open']


def test_an_empty_cell_of_one_column_is_a_row():
    assert prompts('text\na\n""\n\nb\n', prompt="<{{ text }}>") == ["<a>", "<>", "<b>"]


def test_a_folders_files_may_spell_their_header_differently():
    assert prompts({"a.csv": "id,text\n1,a\n", "b.csv": "ID;Text\n2;b\n"}, prompt="{{ text }}") == ["a", "b"]


def test_another_encoding_is_named():
    assert prompts("\n".join(["text", "Жук"]).encode("cp1251"), prompt="{{ text }}", encoding="cp1251") == ["Жук"]


@pytest.mark.parametrize(
    ("content", "name", "said"),
    [
        (
            "id,frist_name,note\n1,a,b\n",
            "t.csv",
            "'first_name', which the table does not have; did you mean 'frist_name'",
        ),
        ("Title\nx;y\n1;2\n3;4\n", "t.csv", "it has 'x', 'y'"),
        ("First Name,FIRST_NAME,note\na,b,c\n", "t.csv", "could be 'First Name' or 'FIRST_NAME'"),
        ("note,first_name,note\na,b,c\n", "t.csv", "'note' twice"),
        ('first_name,note\na,"open\nb,c\n', "t.csv", "line 2 of .* is not valid CSV"),
        ("first_name,note\nZoë,a\n".encode() + "Åke,b\n".encode("cp1252"), "t.csv", "Line 3 .* another encoding"),
        ("first_name,note\n", "t.csv", "has no rows"),
        ("\n", "t.csv", "is empty"),
        ('{"first_name": {"0": "a"}, "note": {"0": "b"}}', "t.json", "a table by columns"),
        ("first_name,note\nこ、,a\n".encode("shift_jis"), "t.csv", "Line 2 .* --encoding"),
        ('first_name\tnote\na\t"Open\nb\tc\nd\t15"\n', "t.tsv", "1 rows if . quotes a cell, and 3"),
        ('first_name\tnote\na\t"two\nlines"\nb\t"Hi" she said\n', "t.tsv", "line 4 of .* is not valid"),
        (b"PK\x03\x04....", "t.xlsx", "Excel"),
        ('[{"first_name": "a"}]', "t.json", "one JSON document"),
        ("first_name,note\na,b\n", "t.jsonl", "No line of .* is a JSON object"),
        (FORMS["parquet"][:-9], "t.parquet", "as Parquet"),
        ({"a.csv": saved(), "b.jsonl": FORMS["jsonl"]}, "", "both CSV and JSONL"),
        ({"a.parquet": as_parquet({"note": [1]}), "b.parquet": FORMS["parquet"]}, "", "disagree on a column's type"),
        ({"notes.txt": "x"}, "", "holds no JSONL"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_what_is_ambiguous_or_broken_is_refused_with_its_cause(content, name, said):
    with pytest.raises(Refused, match=said):
        prompts(content, name)


def test_a_bad_row_costs_that_row_alone():
    first, extra, short, last = prompts("first_name,note\na,b\nc,d,e\nf\ng,h\n")
    assert (first, last, short.param) == ("a|b", "g|h", "note")
    assert re.search("Line 3 of .* has 3 cells and the header has 2.*'e'", extra.message)
    lines = ['{"item": {"title": "A"}}', '{"item": {}}', '{"item": "text"}', '{"item": {"title": NaN}}', "{", "{}"]
    good, *bad = prompts("\n".join(lines), "t.jsonl", "Describe {{ item.title }}")
    assert (good, [each.param for each in bad]) == ("Describe A", ["title", "title", "title", None, "item"])


@pytest.mark.parametrize("template", ["{{ tags | join }}", "{{ ('a' if not tags).y }}", "{{ none_here | tojson }}"])
def test_a_null_never_prints(template):
    (failure,) = prompts('{"tags": ["a", null], "none_here": null}', "t.jsonl", template)
    assert failure.code == "missing_required_parameter"


def test_a_folder_is_read_in_order_with_its_partitions():
    files = {
        "day=a%20b/part-10.jsonl": '{"text": "third", "late": 1}',
        "day=a%20b/part-2.jsonl": '{"text": "second", "day": "a b"}',
        "day=1/part-0.jsonl": '{"text": "first"}',
        ".hidden/x.jsonl": "{",
        "_SUCCESS": "",
        "dataset_info.json": "{}",
    }
    assert prompts(files, prompt="{{ day }} {{ text }} {{ late | default(0) }}") == [
        "1 first 0",
        "a b second 0",
        "a b third 1",
    ]
    assert prompts(files, prompt="{{ text }}", limit=2) == ["first", "second"]


@pytest.mark.parametrize(
    ("template", "cells", "expected"),
    [
        ("{{ a }}", {"a": "{{ 7 * 7 }} {% raw %}<b>"}, "{{ 7 * 7 }} {% raw %}<b>"),
        ("{{ a.items }} {{ range }}", {"a": {"items": [1, "é"]}, "range": 2}, '[1, "é"] 2'),
        ("{{ a | tojson }}", {"a": {"z": "<é>", "b": None}}, '{"z": "<é>", "b": null}'),
        ("{% if a %}x{% endif %}{{ a is none }}{{ a or '-' }}\n", {"a": None}, "True-\n"),
    ],
)
def test_templates(template, cells, expected):
    assert prompts(json.dumps(cells), "t.jsonl", template) == [expected]


@pytest.mark.parametrize(
    "template", ["{{ a.__class__.__mro__ }}", "{{ a * 10**9 }}", "{{ [a].append(1) }}", "{{ a + 1 }}"]
)
def test_a_template_stays_in_its_sandbox(template):
    (failure,) = prompts('{"a": "x"}', "t.jsonl", template)
    assert failure.message.startswith("--prompt failed on it")


@pytest.mark.parametrize(
    ("template", "said"),
    [("{{ a }", "not a valid Jinja"), ("{% include 'x' %}", "other templates"), ("Say {a}", r"write \{\{ a \}\}")],
)
def test_a_mistaken_template_is_refused(template, said):
    with pytest.raises(Refused, match=said):
        prompts('{"a": "x"}', "t.jsonl", template)
