"""Decides whether a worker answers as a job's first worker did. Local runs, workers and the controller all ask here."""

from dataclasses import dataclass
from typing import NamedTuple

from warmbatch.jobs.records import ModelPin
from warmbatch_worker.options import flag_name
from warmbatch_worker.profile import WorkerProfile


class Difference(NamedTuple):
    """One way in which a worker is not what a job needs, in the words of a message."""

    subject: str
    needed: str
    found: str


class PinnedEngine(NamedTuple):
    """The part of a pin that `--engine auto` can follow. Gaudi's mode is among the settings."""

    engine: str
    settings: str

    def matches(self, pin: ModelPin) -> bool:
        return pin.engine == self.engine and pin.settings in (None, self.settings)


@dataclass(frozen=True, kw_only=True)
class ModelFingerprint:
    """All about a worker that changes its answers."""

    model_version: str
    dtype: str
    engine: str
    variant: str
    settings: str
    adapters: dict[str, str]  # The version of each adapter that rows may choose.
    context: int | None

    @classmethod
    def of(cls, profile: WorkerProfile) -> "ModelFingerprint":
        return cls(
            model_version=profile.version,
            dtype=profile.dtype,
            engine=profile.engine,
            variant=profile.variant,
            settings=profile.settings,
            adapters=profile.adapters,
            context=profile.context,
        )

    def difference_from(self, pin: ModelPin) -> Difference | None:
        """Return the first difference. What the pin does not say, as an older one may not, is no difference."""
        compared = [
            ("the model version", pin.model_version, self.model_version),
            ("the dtype", pin.dtype, self.dtype),
            ("the engine", pin.engine, self.engine),
            ("the variant", pin.variant, self.variant),
            ("the settings", pin.settings, self.settings),
        ]
        if pin.context and self.context:
            compared.append((flag_name("max_model_len"), str(pin.context), str(self.context)))
        for name, version in pin.adapters.items():
            compared.append((f"the adapter {name} in the version", version, self.adapters.get(name, "")))
        for subject, needed, found in compared:
            if needed not in (None, found):
                return Difference(subject, needed or "none", found or "none")
        return None
