"""Chooses the engine for a model on this machine's kind of device, and stores the choice for `--engine auto`."""

import time
from dataclasses import replace

from warmbatch.comparison.sample import Sample
from warmbatch.comparison.trials import rank, run_trials
from warmbatch.models import engine_records
from warmbatch.models.child_process import call_in_child
from warmbatch.models.engine_records import EngineRecord
from warmbatch.storage.store.base import Store
from warmbatch_worker.config.engine_choice import is_for_embeddings
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_set_to
from warmbatch_worker.startup.candidates import candidates_for
from warmbatch_worker.startup.device_identity import identify_device


def calibrate_engine(sample: Sample, store: Store, rounds: int) -> EngineRecord:
    """Compare the engines, and return the record. It is stored only if it has a winner."""
    models = sample.models
    settings = sample.settings
    if is_for_embeddings(models, settings):
        raise Refused("Embeddings have one engine, so there is none to choose; `warmbatch verify` measures it.")
    if settings.engine == "vllm":
        auto = option_set_to("engine", "auto")
        raise Refused(f"{auto} never takes vllm, so there is none to choose; `warmbatch verify` measures it.")
    device = call_in_child(identify_device, models.main, settings)
    candidates = candidates_for(models, settings, device.name)
    # An engine that was named only narrows the field. It is skipped too if `auto` would not follow its win.
    as_auto = replace(sample, settings=replace(settings, engine="auto"))
    *_, trials = run_trials(as_auto, candidates, device.name, store, rounds)
    record = EngineRecord(
        format=engine_records.FORMAT,
        created_at=time.time(),
        model=models.main.name,
        device=device,
        form=engine_records.model_form(models, settings),
        ranking=rank(trials),
        trials=trials,
    )
    if record.ranking:
        engine_records.write_record(store, models, record)
    return record
