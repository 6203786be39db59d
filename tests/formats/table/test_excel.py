"""Excel workbooks in and out."""

import datetime
import io
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from support.tables import prompts_of
from warmbatch.formats.table import workbook
from warmbatch.formats.table.readers import excel
from warmbatch_worker.errors import Refused

ROWS = [["name", "note"], ["Zoë", "two\nlines"], ["Åke", "b"]]
EXPECTED = ["Zoë|two\nlines", "Åke|b"]
ASKING = ("--prompt", "{{ number }}", "--max-tokens", 2)


def saved(*, hidden=(), edit=lambda sheet, book: None, **sheets):
    with xlsxwriter.Workbook(file := io.BytesIO(), {"default_date_format": "dd/mm/yyyy"}) as book:
        for title, rows in sheets.items():
            sheet = book.add_worksheet(title)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
            if title in hidden:
                sheet.hide()
        edit(sheet, book)
    return file.getvalue()


def from_pandas(rows, **options):
    pd.DataFrame(rows[1:], columns=rows[0]).to_excel(file := io.BytesIO(), engine="openpyxl", **options)
    return file.getvalue()


def with_wrong_size(content):
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'<dimension ref="A1:B3"', b'<dimension ref="A1"'))
    return file.getvalue()


def prompts(content, name="t.xlsx", prompt="{{ name }}|{{ note }}", **options):
    return prompts_of(content, name, prompt, **options)


FORMS = {
    "plain": saved(data=ROWS),
    "pandas, with its index": from_pandas(ROWS),
    "away from the corner": from_pandas(ROWS, startrow=3, startcol=2, index=False),
    "title and blank rows": saved(data=[["Notes of 2024"], [], ROWS[0], ROWS[1], [" "], ROWS[2]]),
    "formatted empty rows": saved(data=ROWS, edit=lambda s, book: s.write_blank(900, 30, None, book.add_format())),
    "a cover and an empty sheet": saved(cover=[["Read me"], ["Hello"]], data=ROWS, empty=[]),
    "a hidden sheet": saved(data=ROWS, old=[ROWS[0], ["x", "y"]], hidden=["old"]),
    "a formula": saved(data=ROWS, edit=lambda sheet, _: sheet.write_formula("B3", '=LOWER("B")', None, "b")),
    "a wrong size": with_wrong_size(saved(data=ROWS)),
    "text under a workbook's name": 'name,note\nZoë,"two\nlines"\nÅke,b\n',
}


@pytest.mark.parametrize("form", FORMS)
def test_a_workbook_as_people_save_it_gives_the_same_prompts(form):
    assert prompts(FORMS[form]) == EXPECTED


def test_a_sheet_is_chosen_by_name_and_never_guessed():
    content = saved(Jan=[ROWS[0], ["a", "b"]], Feb=ROWS)
    assert (prompts(content, sheet="feb"), prompts(content, sheet="Feb", offset=1, limit=1)) == (EXPECTED, EXPECTED[1:])
    for options, said in [({}, "the sheets 'Jan', 'Feb'; name one with --sheet"), ({"sheet": "Mar"}, "no sheet 'Mar'")]:
        with pytest.raises(Refused, match=said):
            prompts(content, **options)
    with pytest.raises(Refused, match="--sheet is for an Excel workbook"):
        prompts("name,note\na,b\n", "t.csv", sheet="Jan")


def test_a_folder_takes_workbooks_only_if_it_has_no_other_table():
    assert prompts({"a.xlsx": FORMS["plain"], "~$a.xlsx": b"lock", "README": "Hello"}, "") == EXPECTED
    assert prompts({"a.xlsx": FORMS["plain"], "b.csv": "name,note\na,b\n"}, "") == ["a|b"]


def test_cells_have_their_true_values():
    def edit(sheet, book):
        sheet.write_number("A2", 1234, book.add_format({"num_format": "000\\-00"}))
        sheet.write_formula("F3", "=1/0", None, "#DIV/0!")

    day = datetime.date(2024, 2, 29)
    content = saved(
        data=[["zip", "mixed", "day", "count", "flag", "text"], [0, 7, day, 3, True, "a\r\nb"], ["x"] * 2],
        edit=edit,
    )
    first, second = prompts(content, prompt="{{ zip }} {{ mixed }} {{ day }} {{ count + 1 }} {{ not flag }} {{ text }}")
    assert first == "012-34 7 2024-02-29 4 False a\r\nb"
    assert second.message == "Cell F3 holds the error #DIV/0!; correct it."
    assert prompts(content, prompt="{{ zip }}") == ["012-34", "x"]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (FORMS["plain"][:-40], "as an Excel workbook"),
        (b"\xd0\xcf\x11\xe0" + bytes(600), "save it as .xlsx"),
        (saved(data=[]), "is empty"),
        (saved(data=ROWS[:1]), "has no rows"),
        (saved(data=[["name", "name", "note"], ["a"] * 3]), "'name' twice"),
    ],
    ids=range(5),
)
def test_what_cannot_be_read_is_refused(content, said):
    with pytest.raises(Refused, match=said):
        prompts(content)


@pytest.mark.parametrize("save", [lambda rows: from_pandas(rows, index=False), lambda rows: saved(data=rows)])
def test_a_formula_that_was_never_calculated_fails_only_a_row_that_reads_it(save):
    content = save([ROWS[0], ["a", "=1+1"], ["b", 0]])
    failed, zero = prompts(content)
    assert (failed.message.startswith("Cell B2 is a formula that was never"), zero) == (True, "b|0")
    assert prompts(content, prompt="{{ name }}") == ["a", "b"]


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_no_prompt_depends_on_the_rows_below(limit):
    days = [datetime.date(2024, 1, 1), datetime.datetime(2024, 1, 1, 9), "soon"]
    content = saved(data=[ROWS[0], *zip([1, 2.5, "n/a"], days, strict=True)])
    assert prompts(content, limit=limit) == ["1|2024-01-01", "2.5|2024-01-01T09:00:00", "n/a|soon"][:limit]


def test_a_workbook_with_too_much_text_is_refused(monkeypatch):
    monkeypatch.setattr(excel, "MAX_SHARED_BYTES", 2**20)
    with pytest.raises(Refused, match="more than 1 MiB"):
        prompts(saved(data=[ROWS[0], *([f"{number}" * 9000, "b"] for number in range(100))]))


def test_in_the_output_text_stays_text_and_the_rest_keeps_its_type(ask, tmp_path):
    texts = [
        "=1+1",
        "{=A1}",
        "007",
        "https://example.com",
        "<r><t>x</t></r>",
        "<r>a & b</r>",
        " a\x07\r\n",
        "#N/A",
        "_x000D_",
    ]
    row = {
        "number": 1.5,
        "long": 2**60,
        "day": datetime.date(2024, 2, 29),
        "old": datetime.date(1800, 1, 1),
        "tags": ["a"],
        "flag": True,
    }
    pq.write_table(pa.Table.from_pylist([{"=text": text, **row} for text in texts]), table := tmp_path / "in.parquet")
    assert ask(table, *ASKING, to="out.xlsx").status == 0
    header, *cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    assert {(each[0].data_type, each[0].hyperlink) for each in [header, *cells]} == {("s", None)}
    expected = [1.5, str(2**60), datetime.datetime(2024, 2, 29), "1800-01-01", '["a"]', True]
    assert [cell.value for cell in cells[0][1:7]] == expected
    assert prompts((tmp_path / "out.xlsx").read_bytes(), prompt="{{ text }}") == texts


def test_what_a_sheet_cannot_hold_is_refused_before_the_model_loads(ask, tmp_path, monkeypatch):
    monkeypatch.setattr(workbook, "MAX_ROWS", 3)
    (table := tmp_path / "in.csv").write_text("number,other\n1,a\n2,b\n")
    many = ask(table, *ASKING, "--n", 2, "--temperature", 1, to="out.xlsx")
    table.write_text(f"number,other\n1,{'😀' * 20_000}\n")
    long = ask(table, *ASKING, to="out.xlsx")
    for refused, said in [(many, "holds 3 rows"), (long, "32,767 characters")]:
        assert (refused.status, said in refused.err, "Loading" in refused.err) == (2, True, False), refused.err
