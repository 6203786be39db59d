"""Folders as Spark, DuckDB, pandas and `datasets` lay them out."""

from decimal import Decimal

import datasets
import duckdb
import pandas as pd
import pyarrow as pa
import pytest

from support.tables import as_parquet, prompts_at, prompts_of
from warmbatch_worker.errors import Refused


def texts(*cells):
    return as_parquet({"text": list(cells)})


def test_a_folder_is_read_in_order_with_its_partitions():
    files = {
        "day=a%20b/part-10.jsonl": '{"text": "third", "late": 1}',
        "day=a%20b/part-2.jsonl": '{"text": "second", "day": "a b"}',
        "day=1/part-0.jsonl": '{"text": "first"}',
        ".hidden/x.jsonl": "{",
        "_SUCCESS": "",
        "dataset_info.json": "{}",
    }
    found = prompts_of(files, "", "{{ day }} {{ text }} {{ late | default(0) }}")
    assert found == ["1 first 0", "a b second 0", "a b third 1"]
    assert prompts_of(files, "", "{{ text }}", limit=2) == ["first", "second"]


def test_sparks_empty_parts_and_partitions_that_begin_with_an_underscore():
    files = {"_day=1/part-0.csv": "", "_day=1/part-1.csv": "text\na\n", "_temporary/0/part-2.csv": "text\nb\n"}
    assert prompts_of(files, "", "{{ _day }} {{ text }}") == ["1 a"]


def test_the_partitions_of_duckdb_and_pandas(tmp_path):
    frame = pd.DataFrame({"text": ["a", "b"], "the place": ["x/y é+", None]})
    frame.to_parquet(tmp_path / "pandas", partition_cols=["the place"])
    duckdb.sql(f"""copy frame to '{tmp_path}/duckdb' (format parquet, partition_by ("the place"))""")
    for name in ("pandas", "duckdb"):
        assert sorted(prompts_at(tmp_path / name, "{{ text }} {{ the_place | default('-') }}")) == ["a x/y é+", "b -"]


def test_a_saved_dataset_is_read_without_its_caches(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("test", "train")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": "mapped"})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    assert prompts_at(tmp_path, "{{ text }}") == ["test", "train"]
    assert prompts_at(tmp_path / "train", "{{ text }}") == ["train"]


def test_feather(tmp_path):
    pd.DataFrame({"text": ["a", "b"]}).to_feather(tmp_path / "t.feather")
    assert prompts_at(tmp_path / "t.feather", "{{ text }}") == ["a", "b"]


def test_a_dataset_card_says_which_files_are_data():
    card = """---
configs:
- {config_name: default, data_files: [{split: train, path: data/train-*.parquet}]}
- {config_name: rejected, data_files: rejected/*.parquet}
---
"""
    night = {"README.md": card, "data/train-00000.parquet": texts("good"), "rejected/part-00000.parquet": texts("bad")}
    assert prompts_of(night, "", "{{ text }}") == ["good"]
    nights = {f"{day}/{path}": content for day in (1, 2) for path, content in night.items()}
    assert prompts_of(nights | {"README.md": "---\n: [\n---"}, "", "{{ text }}") == ["good", "good"]
    with pytest.raises(Refused, match="configurations all, rejected, and none is the default"):
        prompts_of(night | {"README.md": card.replace("default", "all")}, "", "{{ text }}")


def test_hives_parts_have_no_extension():
    assert prompts_of({"000000_0": texts("a"), "000001_0": texts("b")}, "", "{{ text }}") == ["a", "b"]


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("_delta_log/00000000000000000000.json", "a Delta Lake table"),
        ("orders/_delta_log/00000000000000000000.json", "a Delta Lake table"),
        ("metadata/v1.metadata.json", "an Iceberg table"),
        (".hoodie/hoodie.properties", "a Hudi table"),
        ("_spark_metadata/0", "a Spark stream"),
        ("part-1.csv.bz2", "only gzip and Zstandard are read"),
    ],
)
def test_a_folder_whose_rows_would_be_wrong_is_refused_by_name(path, said):
    with pytest.raises(Refused, match=said):
        prompts_of({"part-0.parquet": texts("a"), path: "{}"}, "", "{{ text }}")


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ([pa.array(["a"]), pa.array(["b"]).dictionary_encode(), pa.array(["c"], pa.string_view())], ["a", "b", "c"]),
        ([pa.array([1], pa.int8()), pa.array([2**40])], ["1", str(2**40)]),
        ([pa.array([1]), pa.array([2.5])], ["1.0", "2.5"]),
        ([pa.array([[None]]), pa.array([["a"]], pa.list_(pa.large_string(), 1))], ["[null]", '["a"]']),
        ([pa.array([{"a": None}]), pa.array([{"b": 1}])], ['{"a": null, "b": null}', '{"a": null, "b": 1}']),
    ],
)
def test_parts_may_store_one_column_in_several_ways(columns, expected):
    files = {f"{at}.parquet": as_parquet({"cell": column}) for at, column in enumerate(columns)}
    assert prompts_of(files, "", "{{ cell }}") == expected


@pytest.mark.parametrize(
    "columns",
    [
        [pa.array(["a"]), pa.array([b"b"])],
        [pa.array([0.1], pa.float32()), pa.array([0.1])],
        [pa.array([Decimal("0.1")]), pa.array([0.1])],
        [pa.array([2**60 + 1]), pa.array([0.1])],
        [pa.array([10**17], pa.timestamp("us")), pa.array([1], pa.timestamp("ns"))],
    ],
)
def test_parts_are_refused_if_one_type_would_change_a_value(columns):
    files = {f"{at}.parquet": as_parquet({"cell": column}) for at, column in enumerate(columns)}
    with pytest.raises(Refused, match="disagree on a column's type: 'cell'"):
        prompts_of(files, "", "{{ cell }}")
