"""From a file as people save it to prompts."""

import csv
import gzip
import io
import json
import re

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.tables import as_parquet, prompts_of, rows_at, saved_as
from warmbatch.formats.table.readers import csv_records, json_array
from warmbatch.notes import collecting_notes
from warmbatch_worker.errors import Refused

CELLS = [["id", "first_name", "note"], ["007", "Zoë", "a, b; c"], ["2", "Åke", 'says "hi"\nand “bye”'], ["3", "Li", ""]]
PROMPT = "{{ first_name }}|{{ note }}"
EXPECTED = [f"{name}|{note}" for _, name, note in CELLS[1:]]


def prompts(content, name="table.csv", prompt=PROMPT, **options):
    return prompts_of(content, name, prompt, **options)


def saved(rows=CELLS, **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


FORMS = {
    "clean": saved(),
    "semicolons": saved(delimiter=";"),
    "tabs": saved(delimiter="\t"),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "excel's sep line": "sep=;\n" + saved(delimiter=";"),
    "byte-order mark": saved(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "utf-16": saved(delimiter="\t").encode("utf-16"),
    "utf-32": saved().encode("utf-32"),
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
    "zstandard": pa.compress(saved().encode(), "zstd", asbytes=True),
    "zstandard in frames": b"".join(
        pa.compress(part.encode(), "zstd", asbytes=True) for part in (saved()[:9], saved()[9:])
    ),
    "jsonl": "".join(json.dumps(dict(zip(CELLS[0], row, strict=True))) + "\n" for row in CELLS[1:]),
    "parquet": as_parquet({name: list(cells) for name, *cells in zip(*CELLS, strict=True)}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_ones_prompts(form):
    assert prompts(FORMS[form], "table" if form in ("jsonl", "parquet") else "table.csv") == EXPECTED


@pytest.mark.parametrize("indent", [None, 2, "\t"])
@pytest.mark.parametrize("name", ["t.json", "table"])
def test_a_json_array_is_read_like_its_lines(indent, name):
    text = json.dumps([dict(zip(CELLS[0], row, strict=True)) for row in CELLS[1:]], indent=indent)
    assert prompts(f"\ufeff\n{text}\n".replace("\n", "\r\n"), name) == EXPECTED


def test_a_bad_element_of_an_array_fails_alone_and_a_huge_array_is_refused(monkeypatch):
    first, bad, gap = prompts('[{"a": 1.50},\n\n 7, {"a": NaN}]', "t.json", "{{ a }}")
    assert (first, bad.message.startswith("Line 3 of"), gap.param) == ("1.5", True, "a")
    monkeypatch.setattr(json_array, "MAX_ARRAY_CHARACTERS", 5)
    with pytest.raises(Refused, match="more than 5 characters"):
        prompts('[{"a": 1}]', "t.json", "{{ a }}")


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
    assert prompts('text\na\n""\n\nb\n', prompt="<{{ text | default('') }}>") == ["<a>", "<>", "<b>"]


def test_a_folders_files_may_spell_their_header_differently():
    assert prompts({"a.csv": "id,text\n1,a\n", "b.csv": "ID;Text\n2;b\n"}, prompt="{{ text }}") == ["a", "b"]


def test_signs_in_a_header_tell_columns_of_two_files_apart():
    files = {"a.csv": "id,price $\n1,5\n", "b.csv": "id,price €\n2,6\n"}
    with pytest.raises(Refused, match=r"could be 'price \$' or 'price €'"):
        prompts(files, prompt="{{ price }}")


@pytest.mark.parametrize("encoding", ["cp1251", "koi8-r", "shift_jis", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_an_encoding_is_named_and_never_guessed(encoding):
    table, objects = "id,text\n1,Жук\n".encode(encoding), '{"text": "Жук"}\n'.encode(encoding)
    for content, name in ((table, "t.csv"), (objects, "t.jsonl"), (gzip.compress(table), "t.csv.gz")):
        assert prompts(content, name, "{{ text }}", encoding=encoding) == ["Жук"]
        with pytest.raises(Refused, match=r"Line [12] of .* --encoding"):
            prompts(content, name, "{{ text }}")


def test_a_byte_order_mark_wins_over_the_named_encoding():
    files = {"a.csv": "text\nЩи".encode("cp1251"), "b.csv": "text\nЁж".encode("utf-8-sig")}
    assert prompts(files, prompt="{{ text }}", encoding="cp1251") == ["Щи", "Ёж"]


def test_a_jsonl_line_that_is_not_text_fails_alone():
    good, bad = prompts(b'{"text": "a"}\n{"text": "\xe9"}', "t.jsonl", "{{ text }}")
    assert good == "a"
    assert re.search("Line 2 of .* --encoding", bad.message)


@pytest.mark.parametrize(
    "content",
    [
        "word\napple\ntext\nplum\n",
        "word\n\ntext\nplum\n",
        ",word,count\n0,text,1\n1,plum,2\n",
        "word,lang\napple,en\ntext,en,x\nplum,en\n",
        "word\napple\ntext, plain\nplum\n",
        "id,body,\n1,a,\n2,text,x\n3,b,y\n",
        ",word\n0,text\n1,plum\n",
        "word,count\napple,\ntext,2\nplum,3\n",
    ],
)
def test_a_cell_is_never_taken_for_the_header(content):
    with pytest.raises(Refused, match="'text', which the table does not have"):
        prompts(content, prompt="{{ text }}")


spark_cells = st.text('a\\",\n', min_size=1, max_size=6).filter(str.strip)


def as_spark_writes(cell):
    return '"' + re.sub(r'([\\"])', r"\\\1", cell) + '"' if re.search('[",\n]', cell) else cell


@settings(max_examples=150)
@given(st.lists(spark_cells, min_size=1, max_size=3))
def test_backslash_escapes_give_sparks_cells(cells):
    content = "text,id\n" + "".join(f"{as_spark_writes(cell)},1\n" for cell in cells)
    assert prompts(content, prompt="{{ text }}", backslash_escapes=True) == cells


def test_what_was_skipped_short_or_empty_is_counted():
    with collecting_notes() as notes:
        found = prompts("id,text,note\n1,a,b\n2,c\n,,\n3,d\n4,,e\n", prompt="{{ id }}{{ text }}")
    assert found == ["1a", "2c", "3d", "4"]
    assert [re.sub(r"\S+\.csv", "it", note) for note in notes] == [
        "Skipped 1 row of it in which every cell is empty.",
        "it has 2 rows with fewer cells than its header, first on line 3; the missing cells are null.",
        "In 1 of 4 rows, a cell that the prompt reads is empty.",
    ]


def test_a_prompt_that_says_nothing_of_its_row_fails_as_for_a_null():
    *empty, full = prompts("id,text\n1,\n2,  \n3,a\n", prompt="Classify: {{ text }}")
    (null,) = prompts('{"text": null}', "t.jsonl", "Classify: {{ text }}")
    assert (empty, full) == ([null, null], "Classify: a")


@pytest.mark.parametrize("form", ["clean", "jsonl", "parquet"])
def test_a_slice_has_the_whole_runs_numbers_and_seeds(form):
    with saved_as(FORMS[form], "table") as address:
        whole, part = rows_at(address, PROMPT), rows_at(address, PROMPT, offset=1, limit=1)
    assert [(row.line, row.request) for row in part] == [(2, whole[1].request)]


def test_a_row_over_the_limit_is_refused_before_it_is_read_whole(monkeypatch):
    monkeypatch.setattr(csv_records, "MAX_LINE_CHARACTERS", 100)
    cut_short = gzip.compress(b"text\n" + b"a" * 10**7)[:-20]  # Reading it to its end would give another error.
    for content in (cut_short, 'text,id\na,1\n"' + "a\n" * 60 + '",2\n'):
        with pytest.raises(Refused, match=r"on line [23] of .* longer than 100 characters"):
            prompts(content, prompt="{{ text }}")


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
        ("first_name,note\nZoë,a\n".encode() + "Åke,b\n".encode("cp1252"), "t.csv", "Line 3 .* not UTF-8 text"),
        ('first_name,note\na,"12\\" pipe"\n', "t.csv", "line 2 of .* add --backslash-escapes"),
        ('first_name\tnote\na\t"12\\" pipe"\n', "t.tsv", "add --backslash-escapes"),
        ("note,first_name\n\nnote,first_name,x\na,b,c\n", "t.csv", "Line 1 and line 3 .* both be its header"),
        (",".join(["first_name", "note", *map(str, range(10_000))]), "t.csv", "10,002 columns, and the limit"),
        ("first_name,note\n", "t.csv", "has no rows"),
        ("\n", "t.csv", "is empty"),
        ('{"first_name": {"0": "a"}, "note": {"0": "b"}}', "t.json", "a table by columns"),
        ("first_name,note\nこ、,a\n".encode("shift_jis"), "t.csv", "Line 2 .* --encoding"),
        ('first_name\tnote\na\t"Open\nb\tc\nd\t15"\n', "t.tsv", "1 row if . quotes a cell, and 3"),
        ('first_name\tnote\na\t"two\nlines"\nb\t"Hi" she said\n', "t.tsv", "line 4 of .* is not valid"),
        (b"PK\x03\x04....", "t.xlsx", "Excel"),
        ('{\n"rows": []}', "t.json", "one JSON object"),
        ('[{"first_name": "a"},\n{"first_name": }]', "t.json", "not a valid JSON array, at line 2"),
        ('[{"first_name": "a"}', "t.json", "Expecting ',' or"),
        ('[{"first_name": "a"}] []', "t.json", "More follows"),
        (pa.compress(saved().encode(), "zstd", asbytes=True)[:-4], "t.csv.zst", "to its end"),
        ("first_name,note\na,b\n", "t.jsonl", "No line of .* is a JSON object"),
        (FORMS["parquet"][:-9], "t.parquet", "as Parquet"),
        ({"a.csv": saved(), "b.jsonl": FORMS["jsonl"]}, "", "both CSV and JSONL"),
        ({"a.parquet": as_parquet({"note": [1]}), "b.parquet": FORMS["parquet"]}, "", "disagree on a column's type"),
        ({"notes.txt": "x"}, "", "holds no JSON,"),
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
