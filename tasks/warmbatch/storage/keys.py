"""Every key in a store. Each is written once; docs/internals/store.md describes the records."""

import hashlib
import re

from warmbatch.storage.store.base import PROBE_KEY

FLEET = "fleet.json"
JOBS = "jobs/"
ACTIVE = "active/"  # It has the flags of submitted jobs that are not over, and is all that a controller lists.
JOB_DELETIONS = "due/"  # The expiry queue of jobs, and of what is left of deleted ones.
DEFAULT_TEAM = "default"
FILE_EXPIRIES = "expiring/"  # The expiry queue of teams' files. A file whose record says a later time stays.
DOCTOR_PROBES = "checkups/"
RECIPES = "recipes/names/"
ACTIVE_RUNS = "recipes/active/"  # It has a key NAME/ID for each submitted run that is not over.
SCHEDULES = "schedules/defined/"  # It has a numbered log for each schedule, whose last entry is in force.
TEAMS = "teams/of/"
TOMBSTONES = "deleted/"
WEBHOOK_EVENTS = "webhooks/events/"
WEBHOOK_TEAMS = "webhooks/teams/"  # It has an empty key for each team that has a receiver.
# Every key begins with one of these names.
TOP_LEVEL = (
    "active",
    "cache",
    "checkups",
    "datasets",
    "deleted",
    "due",
    "engines",
    "expiring",
    "jobs",
    "keys",
    "recipes",
    "runs",
    "schedules",
    "teams",
    "webhooks",
    "weights",
    "working",
    FLEET,
    PROBE_KEY,
)


def doctor_probe(token: str) -> str:
    """Return a key that `doctor` writes and deletes again."""
    return f"{DOCTOR_PROBES}{token}"


def job_folder(job_id: str) -> str:
    return f"{JOBS}{job_id}/"


def job(job_id: str) -> str:
    return f"{JOBS}{job_id}/job.json"


def pending_input(job_id: str) -> str:
    return f"{JOBS}{job_id}/ticket.json"


def work_attempts(name: str) -> str:
    """Return the folder with an empty key for each process that is doing this work, or has died while doing it.

    A second key marks a process whose death is blamed on the work.
    """
    return f"working/{name}/"


def constraint(job_id: str, digest: str) -> str:
    return f"{JOBS}{job_id}/constraints/{digest}.json"


def shards(job_id: str) -> str:
    return f"{JOBS}{job_id}/shards/"


def shard(job_id: str, number: int) -> str:
    return f"{shards(job_id)}{number:08}.jsonl"


def table(job_id: str) -> str:
    return f"{JOBS}{job_id}/table/"


def table_batch(job_id: str, number: int) -> str:
    return f"{table(job_id)}{number:08}.arrow"


def table_columns(job_id: str) -> str:
    return f"{table(job_id)}columns.json"


def image(job_id: str, digest: str) -> str:
    return f"{JOBS}{job_id}/images/{digest}"


def image_outcome(job_id: str, address_digest: str) -> str:
    """Return the key that says what a path or a web address gave. It is written after the image."""
    return f"{JOBS}{job_id}/image-addresses/{address_digest}.json"


def manifest(job_id: str) -> str:
    """Return the key of the manifest, which is written after all shards."""
    return f"{JOBS}{job_id}/manifest.json"


def pin(job_id: str) -> str:
    return f"{JOBS}{job_id}/pin.json"


def context(job_id: str) -> str:
    return f"{JOBS}{job_id}/context.json"


def start(job_id: str) -> str:
    return f"{JOBS}{job_id}/start.json"


def chunks(job_id: str) -> str:
    return f"{JOBS}{job_id}/chunks/"


def chunk(job_id: str, shard_number: int, number: int) -> str:
    """Return the key of a chunk. A shard's chunks are numbered from 0 without gaps."""
    return f"{chunks(job_id)}{shard_number:08}/{number:08}.jsonl"


def job_attempts(job_id: str) -> str:
    return f"{JOBS}{job_id}/attempts/"


def attempts(job_id: str, shard_number: int) -> str:
    return f"{job_attempts(job_id)}{shard_number:08}/"


def attempt(job_id: str, shard_number: int, lease_token: str) -> str:
    return f"{attempts(job_id, shard_number)}{lease_token}.json"


def report(job_id: str, shard_number: int) -> str:
    """Return the key of a shard's report, which is written after its last chunk."""
    return f"{JOBS}{job_id}/reports/{shard_number:08}.json"


def end(job_id: str) -> str:
    return f"{JOBS}{job_id}/end.json"


def timeline(job_id: str) -> str:
    return f"{JOBS}{job_id}/timeline/"


def result_files_written(job_id: str) -> str:
    """Return the empty key which says that the job's output and error files have been made."""
    return f"{JOBS}{job_id}/filed"


def statistics(job_id: str) -> str:
    """Return the key of the statistics, which are the last that is written of a job."""
    return f"{JOBS}{job_id}/statistics.json"


def retries(job_id: str) -> str:
    """Return the folder with an empty key for each job that retries this one, named by its id."""
    return f"{JOBS}{job_id}/retries/"


def job_flags(job_id: str) -> str:
    return f"{ACTIVE}{job_id}/"


def tombstone(job_id: str) -> str:
    return f"{TOMBSTONES}{job_id}"


def cache(key: str) -> str:
    """Return the folder of what one start-up left for the next: an archive, and the claims to make it."""
    return f"cache/{key}/"


def engine_records(model_version: str) -> str:
    """Return the folder of the numbered logs in which `calibrate` leaves its choices for one model."""
    return f"engines/{model_version}/"


def publications(model: str) -> str:
    """Return the numbered log with an entry for each time that weights were published."""
    return f"weights/{_hashed(model)}/published/"


def weights(model: str, version: str) -> str:
    return f"weights/{_hashed(model)}/files/{version}/"


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def idempotency_log(idempotency_key: str, team: str) -> str:
    """Return the numbered log of the jobs that were submitted under one idempotency key."""
    return f"{idempotency_logs(team)}{_hashed(idempotency_key)}/"


def idempotency_logs(team: str) -> str:
    return "keys/" if team == DEFAULT_TEAM else f"{_team(team)}keys/"


def _team(name: str) -> str:
    return f"{TEAMS}{name}/"


def team_jobs(team: str) -> str:
    """Return the folder with an empty key for each job, named by its id."""
    return f"{_team(team)}jobs/"


def usage(team: str) -> str:
    return f"{_team(team)}usage/"


def usage_days(team: str) -> str:
    return f"{_team(team)}days/"


def usage_day(team: str, day: str) -> str:
    return f"{usage_days(team)}{day}.json"


def job_sizes(team: str) -> str:
    """Return the folder with an empty key JOB/BYTES for each job that has ended."""
    return f"{_team(team)}sizes/"


def webhook_subscription(team: str) -> str:
    return f"{WEBHOOK_TEAMS}{team}"


def webhook_events(team: str) -> str:
    """Return the folder of the events that are not delivered yet, oldest first."""
    return f"{WEBHOOK_EVENTS}{team}/"


def team_content(team: str) -> str:
    return f"{_team(team)}content/"


def team_files(team: str) -> str:
    """Return the folder with a record for each file, which is named by its id and written after its content."""
    return f"{_team(team)}files/"


def file_content(team: str, file_id: str) -> str:
    """Return the folder of a file's parts, and of the records of the Upload that brought them."""
    return f"{team_content(team)}{file_id}/"


def upload_record(team: str, file_id: str, name: str) -> str:
    """Return the key of a record of an Upload. The name is `upload`, a part's name, `end` or `published`."""
    return f"{file_content(team, file_id)}{name}.json"


def file_chunk(folder: str, part: str, number: int) -> str:
    return f"{folder}{part}/{number:08}"


def resume_log(fingerprint: str) -> str:
    """Return the numbered log of the jobs that `run` has used for one input, model and seed."""
    return f"runs/{fingerprint}/"


def output_log(digest: str) -> str:
    """Return the numbered log of the jobs that `run` has used for one output and model, whatever their input."""
    return f"runs/output-{digest}/"


def log_entry(log: str, number: int) -> str:
    return f"{log}{number:08}.json"


def runs_of(recipe: str) -> str:
    """Return the folder with an empty key for each run, named by its id."""
    return f"{RECIPES}{recipe}/"


def active_run(recipe: str, run_id: str) -> str:
    return f"{ACTIVE_RUNS}{recipe}/{run_id}"


def recipe_run_log(fingerprint: str) -> str:
    """Return the numbered log of the runs of one recipe, source and seed, or of one due time."""
    return f"recipes/begun/{fingerprint}/"


def dataset(recipe: str, run_id: str) -> str:
    """Return the folder in which a run without an output is published."""
    return f"datasets/{recipe}/{run_id}/"


class RunKeys:
    """The keys of one run of a recipe."""

    def __init__(self, run_id: str) -> None:
        self.folder = f"recipes/runs/{run_id}/"
        self.run = f"{self.folder}run.json"  # It is written after the run's tables.
        self.baseline = f"{self.folder}basis.json"
        self.end = f"{self.folder}end.json"
        self.published = f"{self.folder}published.json"
        self.failures = f"{self.folder}failures/"  # A numbered log.
        self.jobs = f"{self.folder}jobs/"
        self.pins = f"{self.folder}pins/"
        self.work = f"{self.folder}work/"  # It is deleted when the run is published.

    def job_log(self, name: str) -> str:
        """Return the numbered log of a step's job and its retries."""
        return f"{self.jobs}{name}/"

    def pin(self, model_digest: str) -> str:
        return f"{self.pins}{model_digest}.json"

    def table(self, digest: str, batch: int) -> str:
        return f"{self.work}tables/{digest}/{batch:08}.zst"

    def image(self, address_digest: str) -> str:
        return f"{self.work}images/{address_digest}"

    def table_signatures(self, digest: str) -> str:
        """Return the folder of the signatures that `dedupe` has computed of a table."""
        return f"{self.work}prints/{digest}/"

    def round(self, number: int) -> "RoundKeys":
        return RoundKeys(f"{self.folder}rounds/{number:04}/", f"{self.work}{number:04}/")


class RoundKeys:
    """The keys of one round of a run."""

    def __init__(self, folder: str, work: str) -> None:
        self._folder = folder
        self.work = work  # It is deleted when the round has its result.
        self.plan = f"{folder}plan.json"
        self.result = f"{folder}outcome.json"  # It is written after the round's accepted and rejected rows.

    def batch(self, step: int, number: int) -> str:
        return f"{self.work}{step:03}/{number:08}.zst"

    def step_result(self, step: int) -> str:
        """Return the key of a step's result, which is written after the step's batches."""
        return f"{self._folder}steps/{step:03}.json"

    def accepted(self, number: int) -> str:
        return f"{self._folder}accepted/{number:08}.zst"

    def rejected(self, number: int) -> str:
        return f"{self._folder}rejected/{number:08}.zst"

    def signatures(self, digest: str) -> str:
        """Return the folder of the signatures that `dedupe` has computed of the accepted rows."""
        return f"{self._folder}prints/{digest}/"


def signature_part(folder: str, number: int) -> str:
    return f"{folder}{number:08}.npy"


def signature_index(folder: str) -> str:
    """Return the key of the record that counts a folder's parts, which is written after them."""
    return f"{folder}parts.json"


def schedule(name: str) -> str:
    return f"{SCHEDULES}{name}/"


def triggers(name: str) -> str:
    """Return the numbered log of what became of a schedule's due times. It has no gaps, and the times rise."""
    return f"schedules/fired/{name}/"


def launches(name: str) -> str:
    """Return the numbered log of what each trigger started, under the trigger's number."""
    return f"schedules/launched/{name}/"


def schedule_files(name: str) -> str:
    """Return the folder of the copies of a schedule's local inputs."""
    return f"schedules/files/{name}/"


def schedule_copy(name: str, digest: str, token: str) -> str:
    """Return the folder of one copy of an input. The digest is of its path, and the token tells its copies apart."""
    return f"{schedule_files(name)}{digest}-{token}/"


def source_identity(address: str) -> str:
    """Return what all copies of one input have in common, so that a run begins where the last one stopped."""
    return re.sub(r"(/schedules/files/[^/]+/[0-9a-f]{12})-[0-9a-f]{8}/", r"\1/", address)
