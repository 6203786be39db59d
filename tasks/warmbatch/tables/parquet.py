"""Reads Parquet a piece at a time."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from warmbatch.formats.lines import LineFile
from warmbatch.tables.pieces import PIECE_BYTES, PIECE_ROWS, Piece
from warmbatch_worker.errors import Refused, first_line


def read_parquet(file: LineFile) -> Iterator[Piece]:
    try:
        with file.raw() as stream:
            reader = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            if len(set(names := reader.schema_arrow.names)) < len(names):
                raise Refused(f"{file.name} has two columns of one name; give each its own.")
            yield Piece(reader.schema_arrow.empty_table(), {})
            for number in range(reader.num_row_groups):
                group = reader.metadata.row_group(number)
                rows = min(PIECE_ROWS, max(1, PIECE_BYTES * group.num_rows // max(1, group.total_byte_size)))
                for batch in reader.iter_batches(rows, row_groups=[number]):
                    yield Piece(pa.Table.from_batches([batch]), {})
    except pa.ArrowException as error:
        raise Refused(f"Cannot read {file.name} as Parquet ({first_line(error)}); write or copy it again.") from error
