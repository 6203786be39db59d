"""Makes the plan from the models' configurations alone, or refuses what cannot work."""

import logging
from dataclasses import replace

from warmbatch_worker.devices.base import Device
from warmbatch_worker.engines.choose import choose_engine
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading import fit
from warmbatch_worker.loading import model as loading
from warmbatch_worker.loading.adapters import adaptation_of
from warmbatch_worker.loading.routes import check_route, choose_route
from warmbatch_worker.loading.source import Models
from warmbatch_worker.plan import Plan
from warmbatch_worker.settings import WorkerSettings

log = logging.getLogger(__name__)

_COMPILED_CONTEXT = 4096  # Each doubling adds shapes, and time to every start.


def make_plan(models: Models, settings: WorkerSettings, device: Device) -> Plan:
    source = models.main
    config = loading.load_config(source)
    engine = choose_engine(settings, device.name, config, loading.runs_own_code(source, config))
    context = loading.context_length(config, settings.max_model_len)
    if (
        (device.compiles_shapes or settings.static_shapes)
        and not settings.max_model_len
        and context > _COMPILED_CONTEXT
    ):
        log.info(f"Compiling for a context of {_COMPILED_CONTEXT:,} tokens; --max-model-len allows more.")
        context = _COMPILED_CONTEXT
    dtype = device.choose_dtype(settings.dtype, loading.checkpoint_dtype(config))
    adaptation = adaptation_of(models, config)
    if adaptation.length > context // 2:
        raise Refused(
            f"The adapter takes {adaptation.length} of the context's {context} tokens; raise --max-model-len."
        )
    route = choose_route(models, settings, device.name, config)
    plan = Plan(models, settings, engine, str(dtype).removeprefix("torch."), context, route, adaptation)
    check_route(plan, device.name, config)
    device.check_libraries(plan)
    weight_bytes, original_fits = fit.check_fit(plan, loading.count_parameters(source, config), device)
    return replace(plan, weight_bytes=weight_bytes, original_fits=original_fits)
