"""Reads Arrow's own files: the streams that `datasets` saves, and Feather."""

from collections.abc import Iterator

import pyarrow as pa

from warmbatch.formats.table.readers.rebatching import RowBytes, rebatch
from warmbatch.formats.table.record_batches import RecordBatch
from warmbatch.formats.text_files import LineFile
from warmbatch_worker.errors import Refused, first_line

FILE_MAGIC = b"ARROW1"
STREAM_MAGIC = b"\xff\xff\xff\xff"


def read_arrow(file: LineFile) -> Iterator[RecordBatch]:
    with file.raw() as stream:
        is_stream = stream.read(len(FILE_MAGIC)) != FILE_MAGIC
        stream.seek(0)
        try:
            if is_stream:
                reader = batches = pa.ipc.open_stream(stream)
            else:
                reader = pa.ipc.open_file(stream)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            measured = map(RowBytes(reader.schema).measure, map(_validated, batches))
            yield from rebatch(reader.schema, measured, file.name)
        except pa.ArrowException as error:
            raise Refused(f"Cannot read {file.name} as Arrow ({first_line(error)}); write or copy it again.") from error


def _validated(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Check the batch. Arrow trusts a file's offsets, and would read past its buffers if they were damaged."""
    batch.validate(full=True)
    return batch
