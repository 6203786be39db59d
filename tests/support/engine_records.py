"""Stores a choice of engine without a race, whose winner would depend on the machine."""

import time

from warmbatch.models import engine_records
from warmbatch.models.engine_records import EngineRecord
from warmbatch.storage.addresses import store_at
from warmbatch_worker.checkpoints.source import Models, find_model
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.startup.candidates import Candidate
from warmbatch_worker.startup.device_identity import DeviceIdentity

CPU = DeviceIdentity("cpu", "cpu", "float32")


def store_choice(store, model, *ranking, device=CPU, **settings):
    """Each of the ranking is an engine's name, or that and a mode with a space between them."""
    models = Models(find_model(str(model)))
    record = EngineRecord(
        format=engine_records.FORMAT,
        created_at=time.time(),
        model=str(model),
        device=device,
        form=engine_records.model_form(models, WorkerSettings(**settings)),
        ranking=[Candidate(*each.split()) for each in ranking],
        trials=[],
    )
    engine_records.write_record(store_at(str(store)), models, record)
