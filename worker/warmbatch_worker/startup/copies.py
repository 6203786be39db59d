"""Gives an embedding model a copy on every card, unless the operator has said how many copies to run.

A rank takes its card when the device is opened, so this comes first.
"""

import logging
from dataclasses import replace

from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.engine_choice import is_for_embeddings
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.devices.choose import count_cards
from warmbatch_worker.options import option_set_to

log = logging.getLogger(__name__)


def on_every_card(models: Models, settings: WorkerSettings, cards: int | None = None) -> WorkerSettings:
    """Return the settings with as many copies of an embedding model as the cards hold. Others stay as they are.

    A caller that has opened the device already passes the `cards` that it counted before.
    """
    if settings.data_parallel or settings.tensor_parallel > 1 or not is_for_embeddings(models, settings):
        return settings
    copies = (count_cards(settings) if cards is None else cards) // settings.pipeline_parallel
    if copies < 2:
        return settings
    log.info(
        f"Using {copies * settings.pipeline_parallel} cards for {copies} copies of the model; "
        f"{option_set_to('data_parallel', 1)} runs one."
    )
    return replace(settings, data_parallel=copies)
