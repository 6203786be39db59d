"""The records in which `calibrate` leaves its choice of engine.

There is a numbered log for each model, kind of device and form of the model. Its last entry is in force.
"""

from functools import partial
from typing import Literal

import msgspec

from warmbatch.errors import CorruptRecord
from warmbatch.storage import keys, records
from warmbatch.storage.numbered_log import NumberedLog
from warmbatch.storage.store.base import Store
from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name
from warmbatch_worker.profile import DeviceCounts, SelfCheck
from warmbatch_worker.record import Record
from warmbatch_worker.startup.candidates import Candidate
from warmbatch_worker.startup.device_identity import DeviceIdentity
from warmbatch_worker.startup_cache import digest_of

FORMAT = 1

# A skipped engine does not suit the model or the options. A wrong one has failed the self-check.
TrialState = Literal["ran", "skipped", "wrong", "failed"]


class TrialFigures(msgspec.Struct, frozen=True, kw_only=True):
    """What was measured of an engine that ran the sample to its end."""

    self_check: SelfCheck | None  # The vllm engine has none.
    device_counts: DeviceCounts
    startup_seconds: float
    seconds: float
    succeeded: int
    failed: int
    first_failure: str | None
    generated_tokens: int
    peak_bytes: int
    total_bytes: int
    context: int | None

    @property
    def tokens_per_second(self) -> float:
        return self.generated_tokens / self.seconds


class Trial(msgspec.Struct, frozen=True):
    """How one engine did in one mode. It has figures, or else the reason why it has none."""

    candidate: Candidate
    state: TrialState
    reason: str | None = None
    figures: TrialFigures | None = None


class EngineRecord(Record, frozen=True, kw_only=True):
    format: int
    created_at: float
    model: str
    device: DeviceIdentity
    form: str  # The digest from `model_form`.
    ranking: list[Candidate]  # The winner, and then the others that could have won.
    trials: list[Trial]


def model_form(models: Models, settings: WorkerSettings) -> str:
    """Return a digest of what changes the layers that an engine runs. Sizes and limits do not, so they may differ."""
    form: dict[str, object] = {
        "fp8": bool(settings.fp8),
        "from disk": bool(settings.streams_weights),
        "ranks": [settings.tensor_parallel, settings.parallel_strategy == "native"],
        "adapter": models.adapter and models.adapter.version,
        "4-bit": models.inc_weights and models.inc_weights.version,
    }
    if settings.int8:
        form["int8"] = True
    if settings.loading.load_format == "expanded":
        form["expanded"] = True
    return digest_of(form)


def has_records(store: Store, models: Models) -> bool:
    """Return whether the model has been calibrated at all, on any device."""
    return any(store.list(keys.engine_records(models.main.version)))


def write_record(store: Store, models: Models, record: EngineRecord) -> None:
    _log(store, _folder(models, record.form, record.device)).append(record)


def read_record(store: Store, models: Models, form: str, device: DeviceIdentity) -> EngineRecord | None:
    return _last_entry(store, _folder(models, form, device))


def records_on_any_device(store: Store, models: Models, form: str) -> list[EngineRecord]:
    """Return the record that is in force for each kind of device, the newest first."""
    prefix = f"{keys.engine_records(models.main.version)}{form}/"
    found = (_last_entry(store, f"{prefix}{name}/") for name in store.folders(prefix))
    return sorted(filter(None, found), key=lambda record: -record.created_at)


def _last_entry(store: Store, folder: str) -> EngineRecord | None:
    """Refuse a damaged record. If this worker took the default instead, it would differ from those before it."""
    try:
        return _log(store, folder).tail().last
    except CorruptRecord as error:
        raise Refused(
            f"The choice of engine in {folder} of {store} is damaged; run `warmbatch calibrate` on a sample again, "
            f"or give all workers the same {option_name('engine')}."
        ) from error


def _folder(models: Models, form: str, device: DeviceIdentity) -> str:
    return f"{keys.engine_records(models.main.version)}{form}/{digest_of(device)}/"


def _log(store: Store, folder: str) -> NumberedLog[EngineRecord]:
    check = partial(records.check_format, name="The stored choice of engine", newest=FORMAT)
    return NumberedLog(store, folder, EngineRecord, check=check)
