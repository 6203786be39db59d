"""A table's prompts and outputs, with no model between them."""

import io
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from warmbatch.jobs.create.inputs import open_input
from warmbatch.jobs.options import InputOptions


def rows_at(address, prompt, **options):
    with open_input(str(address), InputOptions(prompt=prompt, raw=True, **options), "model") as source:
        return list(source.rows(0))


def prompts_at(address, prompt, **options):
    """Return each row's prompt, or its failure."""
    return [row.request.prompts[0] if row.request else row.failure for row in rows_at(address, prompt, **options)]


@contextmanager
def saved_as(content, name):
    """Yield the path of a file with that content, or of a folder if the content is a dict of files."""
    with tempfile.TemporaryDirectory() as folder:
        files = content if isinstance(content, dict) else {name: content}
        for path, data in files.items():
            Path(folder, path).parent.mkdir(exist_ok=True, parents=True)
            Path(folder, path).write_bytes(data.encode() if isinstance(data, str) else data)
        yield folder if isinstance(content, dict) else f"{folder}/{name}"


def prompts_of(content, name, prompt, **options):
    with saved_as(content, name) as address:
        return prompts_at(address, prompt, **options)


def as_parquet(columns, **options):
    pq.write_table(pa.table(columns), sink := io.BytesIO(), **options)
    return sink.getvalue()
