"""Every Arrow type reaches the prompt with its true value, and comes back unchanged."""

import base64
import io
import json
import re
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import datasets
import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from support.tables import as_parquet, prompts_at, prompts_of, saved_as
from warmbatch.formats.table import record_batches
from warmbatch.formats.table.answers import AnswerColumns
from warmbatch.formats.table.prompt_spec import PromptSpec
from warmbatch.formats.table.reader import ReadOptions, read_table
from warmbatch.formats.table.writers import OutputBatch, TableWriter
from warmbatch.jobs.formats.given_rows import RowsFile
from warmbatch.jobs.formats.table import TABLE
from warmbatch_worker.errors import Refused


class Kind(NamedTuple):
    type: pa.DataType
    cells: Any  # A strategy for pairs: what Arrow is given, and the JSON value that stands for it.


def kind(arrow_type, values, expected=lambda value: value):
    return Kind(arrow_type, values.map(lambda value: (value, expected(value))))


def iso(moment):
    whole, point, rest = moment.isoformat().partition(".")
    return whole + point + rest[:6].rstrip("0") + rest[6:]


def short_floats(digits):
    return st.builds(lambda whole, power: float(f"{whole}e{power}"), st.integers(0, 10**digits - 1), st.integers(-3, 1))


def in_base64(data):
    return base64.b64encode(data).decode()


texts, blobs = st.text(max_size=20), st.binary(max_size=20)
moments = st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1))
LEAVES = [
    kind(pa.null(), st.none()),
    kind(pa.bool_(), st.booleans()),
    kind(pa.int8(), st.integers(-128, 127)),
    kind(pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    kind(pa.uint32(), st.integers(0, 2**32 - 1)),
    kind(pa.uint64(), st.integers(0, 2**64 - 1)),
    kind(pa.float16(), short_floats(3)),
    kind(pa.float32(), short_floats(6)),
    kind(pa.float64(), st.floats(allow_nan=False, allow_infinity=False)),
    kind(pa.decimal32(6, 2), st.decimals(-999, 999, places=2).map(lambda number: number + 0), str),
    kind(pa.decimal256(50, 0), st.integers(-(10**49), 10**49).map(Decimal), str),
    *(kind(each, texts) for each in (pa.string(), pa.large_string(), pa.string_view())),
    kind(pa.dictionary(pa.int8(), pa.string()), texts),
    *(kind(each, blobs, in_base64) for each in (pa.binary(), pa.large_binary(), pa.binary_view())),
    kind(pa.binary(12), st.binary(min_size=12, max_size=12), in_base64),
    kind(pa.date32(), st.dates(), str),
    kind(pa.time64("us"), st.times(), iso),
    kind(pa.timestamp("us"), st.datetimes(), iso),
    kind(pa.timestamp("ns"), moments, iso),
    kind(
        pa.timestamp("us", "America/St_Johns"),
        moments.map(lambda moment: moment.replace(tzinfo=UTC)),
        lambda moment: iso(moment.astimezone(ZoneInfo("America/St_Johns"))),
    ),
    kind(pa.duration("ns"), st.integers(1, 9), lambda count: f"PT0.00000000{count}S"),
]


def or_null(of):
    return st.just((None, None)) | of.cells


def unzipped(pairs):
    return [given for given, _ in pairs], [expected for _, expected in pairs]


def list_of(make, item):
    size = {"min_size": 2, "max_size": 2} if make is None else {"max_size": 3}
    return Kind(make(item.type) if make else pa.list_(item.type, 2), st.lists(or_null(item), **size).map(unzipped))


def named(names, pairs):
    return tuple(dict(zip(names, values, strict=False)) for values in unzipped(pairs))


def struct_of(fields):
    cells = st.tuples(*map(or_null, fields)).map(lambda pairs: named("abc", pairs))
    return Kind(pa.struct(dict(zip("abc", (each.type for each in fields), strict=False))), cells)


def map_of(item):
    cells = st.lists(or_null(item), max_size=2).map(lambda pairs: named("xy", pairs))
    return Kind(pa.map_(pa.string(), item.type), cells)


kinds = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        st.builds(list_of, st.sampled_from([pa.list_, pa.large_list, pa.list_view, None]), inner)
        | st.builds(struct_of, st.lists(inner, min_size=1, max_size=3))
        | st.builds(map_of, inner)
    ),
    max_leaves=4,
)


def written_back(address, suffix):
    """Return the output of a job on that table, in which no row has an answer."""
    with read_table("table", TABLE.input_files(address), ReadOptions()) as table:
        answers = AnswerColumns(PromptSpec(prompt=""), table.columns.names)
        stored = [record_batches.decode(record_batches.encode(batch.cells)) for batch in table]
        batches = (OutputBatch(cells, [[None] * len(cells)] * len(answers.all), 0) for cells in stored)
        TableWriter(table.columns, answers).write(batches, sink := io.BytesIO(), suffix.removeprefix("."))
    return sink.getvalue()


def as_column(cells, arrow_type):
    column = pa.array(cells, arrow_type)
    try:
        column.validate(full=True)
    except pa.ArrowInvalid:  # Below a null struct, `pa.array` points into a dictionary that may be empty.
        reject()
    return column


def as_arrow(columns):
    table = pa.table(columns)
    with pa.ipc.new_stream(sink := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def has_views_in_a_struct(arrow_type):
    """Arrow cannot write such a column as Parquet, so it has to change its type."""
    return bool(re.search("struct.*(string|binary)_view", str(arrow_type)))


@settings(max_examples=200)
@given(st.data(), kinds, st.booleans(), st.sampled_from(["1.0", "2.0", "arrow"]), st.integers(1, 4))
def test_any_column_has_its_true_values_and_comes_back(data, of, use_dictionary, version, piece_rows):
    given_cells, expected = unzipped(data.draw(st.lists(or_null(of), min_size=1, max_size=5)))
    column = as_column(given_cells, of.type)
    if version == "arrow" or has_views_in_a_struct(of.type):
        content = as_arrow({"cell": column})
    else:
        content = as_parquet({"cell": column}, use_dictionary=use_dictionary, data_page_version=version)
    with saved_as(content, "table") as address, pytest.MonkeyPatch.context() as patch:
        patch.setattr(record_batches, "BATCH_ROWS", piece_rows)
        assert [json.loads(each)[0] for each in prompts_at(address, "{{ [cell] }}")] == expected
        assert [json.loads(line)["cell"] for line in written_back(address, ".jsonl").splitlines()] == expected
        back = pq.read_table(io.BytesIO(written_back(address, ".parquet")))["cell"]
    assert back.to_pylist() == column.to_pylist()
    assert back.type == of.type or has_views_in_a_struct(of.type)


@settings(max_examples=100)
@given(st.data(), kinds)
def test_a_part_that_lacks_a_field_changes_no_other_value(data, of):
    (one, expected), (other, other_expected) = data.draw(or_null(of)), data.draw(or_null(of))
    first = as_column([[{"a": one}]], pa.list_(pa.struct({"a": of.type})))
    second = as_column([[{"a": other, "b": 1}]], pa.large_list(pa.struct({"b": pa.int8(), "a": of.type})))
    files = {"1.arrow": as_arrow({"cell": first}), "2.arrow": as_arrow({"cell": second})}
    found = [json.loads(each) for each in prompts_of(files, "", "{{ cell }}")]
    assert found == [[{"a": expected, "b": None}], [{"a": other_expected, "b": 1}]]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([0.1], pa.float32()), "0.1"),
        (pa.array([Decimal(0)], pa.decimal128(38, 18)), "0"),
        (pa.array([Decimal("1e-7")], pa.decimal128(38, 18)), "0.0000001"),
        (pa.array([Decimal("1.10")]), "1.10"),
        (pa.array([timedelta(days=-1, hours=-2, milliseconds=-500)]), "-P1DT2H0.5S"),
        (pa.array([timedelta(0)]), "PT0S"),
        (pa.array([time(1, 2, 3)], pa.time32("ms")), "01:02:03"),
        (pa.array([-1], pa.timestamp("ns", "UTC")), "1969-12-31T23:59:59.999999999Z"),
        (pa.array([0], pa.timestamp("ms", "-03:30")), "1969-12-31T20:30:00-03:30"),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(4).reshape(1, 2, 2)), "[[0, 1], [2, 3]]"),
        (pa.array([uuid.UUID(int=5).bytes], pa.uuid()), str(uuid.UUID(int=5))),
        (pa.array(['{"a": 1}'], pa.json_()), '{"a": 1}'),
        (pa.ExtensionArray.from_storage(pa.bool8(), pa.array([2], pa.int8())), "True"),
        (pa.array([[(1, "a"), (1, "b")]], pa.map_(pa.int8(), pa.string())), '[[1, "a"], [1, "b"]]'),
        (pa.array([[(date(2024, 1, 2), b"a")]], pa.map_(pa.date32(), pa.binary())), '{"2024-01-02": "YQ=="}'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_how_a_value_prints(column, expected):
    assert prompts_of(as_parquet({"cell": column}), "t.parquet", "{{ cell }}") == [expected]


def test_int96_timestamps_keep_far_years_and_nanoseconds():
    far = [datetime(9999, 12, 31), datetime(1, 1, 1)]
    content = as_parquet({"at": far, "within": [[each] for each in far]}, use_deprecated_int96_timestamps=True)
    with saved_as(content, "t.parquet") as address:
        assert prompts_at(address, "{{ at }} {{ within[0][:4] }}") == [
            "9999-12-31T00:00:00 9999",
            "0001-01-01T00:00:00 0001",
        ]
        assert pq.read_table(io.BytesIO(written_back(address, ".parquet")))["at"].to_pylist() == far
    fine = as_parquet({"at": pa.array([1001, None], pa.timestamp("ns"))}, use_deprecated_int96_timestamps=True)
    assert prompts_of(fine, "t.parquet", "{{ at | default('-') }}") == ["1970-01-01T00:00:00.000001001", "-"]


def test_duckdbs_types(tmp_path):
    cells = {
        "interval '1 year 2 months 3 days 4.5 seconds'": "P1Y2M3DT4.5S",
        "[interval 1 day]": '["P1D"]',
        "'00000000-0000-0000-0000-000000000005'::uuid": str(uuid.UUID(int=5)),
        "'infinity'::timestamp": "infinity",
        "'-infinity'::date": "-infinity",
        "'24:00:00'::time": "24:00:00",
        "'b'::enum('a', 'b')": "b",
        "map {1: 0.1::float}": '{"1": 0.1}',
    }
    columns = ", ".join(f"{cell} as c{at}" for at, cell in enumerate(cells))
    duckdb.sql(f"select {columns}, {{'a': 1}}::variant as packed").write_parquet(path := str(tmp_path / "t.parquet"))
    (found,) = prompts_at(path, "|".join(f"{{{{ c{at} }}}}" for at in range(len(cells))))
    assert found.split("|") == list(cells.values())
    assert "`packed` is a Parquet variant" in prompts_at(path, "{{ packed }}")[0].message


def test_the_types_of_pandas_from_a_file_and_from_a_frame(tmp_path):
    frame = pd.DataFrame(
        {
            "month": pd.period_range("2024-01", periods=1, freq="M"),
            "quarter": pd.period_range("2024-07", periods=1, freq="Q"),
            "week": pd.period_range("2024-01", periods=1, freq="W"),
            "size": pd.Categorical(["small"], ["large", "small"]),
            "count": pd.array([2**60 + 1], "Int64"),
            "vector": [np.array([0.1], np.float32)],
        },
        index=pd.Index(["first"], name="key"),
    )
    frame.to_parquet(path := tmp_path / "t.parquet")
    with RowsFile(frame).open() as file:
        file.seek(0)
        (handed := tmp_path / "handed").write_bytes(file.read())
    template = "{{ key }} {{ month }} {{ quarter }} {{ size }} {{ count }} {{ vector }}"
    for address in (path, handed):
        assert prompts_at(address, template) == [f"first 2024-01 2024Q3 small {2**60 + 1} [0.1]"]
    assert "`week` is a pandas period" in prompts_at(path, "{{ week }}")[0].message
    pd.testing.assert_frame_equal(
        pd.read_parquet(io.BytesIO(written_back(str(path), ".parquet")))[frame.columns], frame
    )


def test_a_named_index_that_pandas_saves_as_a_range_is_a_column(tmp_path):
    frame = pd.DataFrame({"text": list("abc")}, index=pd.RangeIndex(101, 107, 2, name="ticket"))
    frame.to_parquet(path := tmp_path / "t.parquet")
    assert prompts_at(path, "{{ ticket }}{{ text }}", offset=1) == ["103b", "105c"]
    back = pd.read_parquet(io.BytesIO(written_back(str(path), ".parquet")))
    assert (back.index.name, back["text"].to_dict()) == ("ticket", {101: "a", 103: "b", 105: "c"})


@pytest.mark.parametrize("rows", [["text"], [("a", 1)], b"text", {"text": ["a"]}, 5, pd.Series(["a"]), np.eye(2)])
def test_what_is_not_rows_is_refused(rows):
    with pytest.raises(Refused, match="give "):
        RowsFile(rows).open()


def test_the_types_of_datasets(tmp_path):
    features = datasets.Features(
        grid=datasets.Array2D((1, 2), "float32"), label=datasets.ClassLabel(names=["no", "yes"])
    )
    datasets.Dataset.from_dict({"grid": [[[0.1, 2]]], "label": [1]}, features).to_parquet(tmp_path / "t.parquet")
    assert prompts_at(tmp_path / "t.parquet", "{{ grid }} {{ label }}") == ["[[0.1, 2.0]] 1"]


def test_text_that_is_not_utf_8_fails_only_the_rows_that_use_it():
    texts = pa.array([b"a\xff", b"b"]).view(pa.string())
    content = as_parquet({"id": [1, 2], "flat": texts, "nested": pa.ListArray.from_arrays([0, 1, 2], texts)})
    assert prompts_of(content, "t.parquet", "{{ id }}") == ["1", "2"]
    for template in ("{{ flat | default('') }}", "{{ nested[0] }}"):
        bad, good = prompts_of(content, "t.parquet", template)
        assert (bad.code, good) == ("invalid_row", "b")


def test_a_damaged_page_is_noticed_by_its_checksum():
    content = as_parquet({"text": ["a" * 50, "plum", "z"]}, write_page_checksum=True, compression="none")
    with pytest.raises(Refused, match="as Parquet"):
        prompts_of(content.replace(b"plum", b"slum"), "t.parquet", "{{ text }}")


def test_infinities_and_long_numbers_are_not_lost_in_text_outputs():
    with saved_as(as_parquet({"x": [float("-inf")]}), "t.parquet") as address:
        assert json.loads(written_back(address, ".jsonl"))["x"] == "-Infinity"
    with saved_as('{"x": Infinity, "y": 12345678901234567.89, "z": NaN}', "t.jsonl") as address:
        assert json.loads(written_back(address, ".jsonl"))["x"] == "Infinity"
        assert written_back(address, ".csv").splitlines()[1].startswith(b"Infinity,12345678901234567.89,,")
        assert pq.read_table(io.BytesIO(written_back(address, ".parquet")))["x"].to_pylist() == [float("inf")]


@pytest.mark.parametrize("encoding", ["dictionary", "categorical", "prefixes", "empty columns"])
def test_a_small_file_of_long_rows_is_read_in_small_pieces(encoding, monkeypatch):
    monkeypatch.setattr(record_batches, "BATCH_BYTES", 100_000)
    cells = pa.array(["a" * 10_000] * 200)
    content, name = {
        "dictionary": (as_parquet({"text": cells}), "t.parquet"),
        "categorical": (as_parquet({"text": cells.dictionary_encode()}), "t.parquet"),
        "prefixes": (
            as_parquet({"text": cells}, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY"),
            "t.parquet",
        ),
        "empty columns": (",".join(map(str, range(625))) + "\n" + ("a" + "," * 624 + "\n") * 200, "t.csv"),
    }[encoding]
    with saved_as(content, name) as address, read_table(name, TABLE.input_files(address), ReadOptions()) as table:
        assert (table.rows, max(len(piece.cells) for piece in table)) == (200, 10)
