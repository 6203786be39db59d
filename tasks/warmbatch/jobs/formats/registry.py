"""Lists the formats, and says which one a job has."""

from warmbatch.jobs.formats.base import JobFormat
from warmbatch.jobs.formats.batch import BATCH
from warmbatch.jobs.formats.table import TABLE
from warmbatch.jobs.options import InputOptions
from warmbatch.jobs.progress.statistics import Statistics
from warmbatch.jobs.records import JobRecord

# The first that recognizes a job has it. The Batch file is the default, so it is the last.
FORMATS: list[JobFormat] = [TABLE, BATCH]


def format_for_options(options: InputOptions) -> JobFormat:
    return next(each for each in FORMATS if each.is_chosen_by(options))


def format_of_job(job: JobRecord) -> JobFormat:
    return next(each for each in FORMATS if each.is_format_of(job))


def format_in_statistics(statistics: Statistics) -> JobFormat:
    """Return a job's format for a reader that has only its statistics, such as a client of the API."""
    return BATCH if statistics.table is None else TABLE
