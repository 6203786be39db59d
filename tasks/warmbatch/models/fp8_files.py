"""Reads the operator's files for FP8."""

import json
from itertools import islice
from random import Random
from typing import Any

from warmbatch.formats.openai.reader import check_is_batch, read_rows
from warmbatch.formats.text_files import open_lines
from warmbatch.storage.addresses import file_at
from warmbatch_worker.errors import Refused, first_line
from warmbatch_worker.options import option_name
from warmbatch_worker.request import Request

_ROWS_READ = 20_000
_ROWS_USED = 512


def read_quant_config(address: str) -> dict[str, Any]:
    with open_lines(file_at(address)) as file:
        try:
            config = json.loads("\n".join(line.text or "" for line in file.lines()))
        except (ValueError, RecursionError) as error:
            raise Refused(f"QUANT_CONFIG, {file.name}, is not valid JSON: {first_line(error)}.") from error
    if not isinstance(config, dict):
        raise Refused(f"QUANT_CONFIG, {file.name}, must be one JSON object.")
    return config


def read_calibration_data(address: str) -> tuple[Request, ...]:
    """Return the prompts of a Batch file. A large one is sampled, so that a job's own input will do."""
    requests = []
    with open_lines(file_at(address)) as file:
        check_is_batch(file)
        for row in islice(read_rows(file, 0, None), _ROWS_READ):
            if row.failure:
                raise Refused(f"Line {row.line} of {option_name('calibration_data')} is wrong: {row.failure.message}")
            assert row.request
            requests.append(Request(row.request.prompts, seed=0, encoding=row.request.encoding))
    return tuple(requests if len(requests) <= _ROWS_USED else Random(0).sample(requests, _ROWS_USED))
