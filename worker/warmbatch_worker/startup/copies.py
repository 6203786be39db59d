"""Decides how many copies of a model run, and on which cards.

The copies of an embedding model are the ranks of one worker. Those of a model that generates are separate workers,
which the caller starts. A process takes its card when the device is opened, so all this comes first.
"""

import logging
import os
from dataclasses import replace
from typing import NamedTuple

from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.engine_choice import check_one_copy, is_for_embeddings, with_gaudi_default
from warmbatch_worker.config.settings import ENCODER_TASKS, WorkerSettings
from warmbatch_worker.devices.choose import count_cards, may_be_gaudi
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name, option_set_to

log = logging.getLogger(__name__)

_VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "hpu": "HABANA_VISIBLE_MODULES"}


class Devices(NamedTuple):
    name: str  # As in --device.
    number: int  # Of cards, or of a CPU's cores.


def on_every_card(models: Models, settings: WorkerSettings, cards: int | None = None) -> WorkerSettings:
    """Return the settings with as many copies of an embedding model as the cards hold. Others stay as they are.

    A caller that has opened the device already passes the `cards` that it counted before.
    """
    if settings.data_parallel or settings.separate_copies > 1:
        return settings
    if settings.task in ("generate", "score"):  # A fleet's worker does not know its task.
        _note_idle_cards(settings, count_cards(with_gaudi_default(settings, models)) if cards is None else cards)
    if settings.tensor_parallel > 1 or not is_for_embeddings(models, settings):
        return settings
    copies = (count_cards(settings) if cards is None else cards) // settings.pipeline_parallel
    if copies < 2:
        return settings
    log.info(
        f"Using {copies * settings.pipeline_parallel} cards for {copies} copies of the model; "
        f"{option_set_to('data_parallel', 1)} runs one."
    )
    return replace(settings, data_parallel=copies)


def _note_idle_cards(settings: WorkerSettings, cards: int) -> None:
    if (copies := cards // settings.ranks) > 1:
        log.info(
            f"Using {settings.ranks} of {cards} cards; with {option_set_to('data_parallel', copies)}, "
            f"`run` starts {copies} copies of the model."
        )


def for_one_copy(models: Models, settings: WorkerSettings) -> WorkerSettings:
    """Return the settings of each worker, if the copies are separate workers. Other settings stay as they are."""
    if settings.copies == 1 or settings.task in ENCODER_TASKS or is_for_embeddings(models, settings):
        return settings
    one = replace(settings, data_parallel=None, separate_copies=settings.copies)
    check_one_copy(one)
    return one


def count_devices(settings: WorkerSettings) -> Devices:
    """Return the devices that copies could take. It loads torch, but takes no card."""
    cards = count_cards(settings)
    if settings.device in _VISIBLE:
        return Devices(settings.device, cards)
    from warmbatch_worker.devices.host import allowed_cores

    if not cards:
        return Devices("cpu", allowed_cores())
    if may_be_gaudi(settings):
        from warmbatch_worker.devices.gaudi.device import has_card

        if has_card():
            return Devices("hpu", cards)
    return Devices("cuda", cards)


def place_copies(settings: WorkerSettings, devices: Devices) -> list[dict[str, str]]:
    """Return the environment variables that give each separate copy its own cards, or refuse too few devices."""
    _check_devices(settings, devices)
    copies = settings.separate_copies
    each = settings.tensor_parallel
    if devices.name == "cpu":
        return [{} for _ in range(copies)]
    variable = _VISIBLE[devices.name]
    given = os.environ.get(variable)
    if devices.name == "hpu" and each == 1 and not given:
        # The modules of a container may have any numbers. Without one, the bridge takes a card that is free.
        return [{} for _ in range(copies)]
    cards = [card.strip() for card in given.split(",")] if given else [str(card) for card in range(devices.number)]
    placed = [{variable: ",".join(cards[copy * each : (copy + 1) * each])} for copy in range(copies)]
    if devices.name == "hpu" and each == 1:  # The bridge picks from the visible modules only for several ranks.
        return [variables | {"HLS_MODULE_ID": variables[variable]} for variables in placed]
    return placed


def _check_devices(settings: WorkerSettings, devices: Devices) -> None:
    requested = option_set_to("data_parallel", settings.separate_copies)
    needed = settings.separate_copies
    kind = "core" if devices.name == "cpu" else "card"
    if kind == "core" and settings.engine == "vllm":
        raise Refused(f"On a CPU, vLLM divides the cores itself; leave out {option_name('data_parallel')}.")
    if kind == "card" and settings.tensor_parallel > 1:
        requested += f" with {option_set_to('tensor_parallel', settings.tensor_parallel)}"
        needed *= settings.tensor_parallel
    if needed <= devices.number:
        return
    limits = [f"{name}={os.environ[name]}" for name in (*_VISIBLE.values(), "HLS_MODULE_ID") if name in os.environ]
    cause = f" with {' and '.join(limits)}" if limits and kind == "card" else ""
    raise Refused(f"{requested} needs {needed} {kind}s, but this process sees {devices.number}{cause}; ask for fewer.")
