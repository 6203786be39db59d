"""Chooses one engine and mode for the models that share a process on Gaudi.

The bridge's mode and optimum-habana's patches hold for a whole process, and only one process can have the card.
"""

import logging

from warmbatch.jobs.records import ModelPin
from warmbatch.models.engine_selection import select_engine
from warmbatch.storage.store.base import Store
from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.engine_choice import with_gaudi_default
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.devices.gaudi.environment import hpu_mode
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name
from warmbatch_worker.startup.candidates import Candidate

log = logging.getLogger(__name__)


def with_shared_engine(
    generators: list[Models], settings: WorkerSettings, store: Store, pin: ModelPin | None
) -> WorkerSettings:
    """Return the settings for all the models that generate text. `pin` is that of any of them, if one has begun."""
    selections = [select_engine(models, settings, store, pin) for models in generators]
    for note in dict.fromkeys(each.note for each in selections if each.note):
        log.info(note)
    preferred = [with_gaudi_default(each.settings, models) for each, models in zip(selections, generators, strict=True)]
    if any(each.engine == "auto" for each in preferred):  # That model's start-up will refuse it, and say why.
        return settings
    candidates = list(dict.fromkeys(Candidate(each.engine, hpu_mode(each)) for each in preferred))
    if len(candidates) == 1:
        return preferred[0]
    for candidate in candidates:
        if not any(candidate.why_unsuitable(models, settings, "hpu") for models in generators):
            log.info(f"Using {candidate} for all of the recipe's models, since they share a card.")
            return candidate.applied_to(settings)
    raise Refused(
        "On Gaudi a recipe's models share one engine, and none runs all of these in static shapes; "
        f"use `recipe submit`, or name one with {option_name('engine')}."
    )
