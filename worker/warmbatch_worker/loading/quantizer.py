"""A worker's FP8: find the measurements or make them, convert, and check the result."""

import gc
import logging
from collections.abc import Callable
from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import Any

import torch

from warmbatch_worker.cache import Cache, cache_key
from warmbatch_worker.devices.base import Device
from warmbatch_worker.engines.base import Engine
from warmbatch_worker.errors import Refused, WarmbatchError, first_line
from warmbatch_worker.loading import calibration, fp8
from warmbatch_worker.scratch import fresh_folder
from warmbatch_worker.settings import WorkerSettings
from warmbatch_worker.worker import Codec

log = logging.getLogger(__name__)

# Given a model, and whether it is on the device: an engine that decodes greedily, and its codec.
GreedyEngine = Callable[[Any, bool], tuple[Engine, Codec]]


class Quantizer:
    def __init__(
        self, settings: WorkerSettings, device: Device, dtype: torch.dtype, weights: str, tokenizer: Any, context: int
    ) -> None:
        assert settings.fp8
        self._device, self._least = device, settings.fp8.min_agreement
        self._config = fp8.full_config(settings.fp8.config, dtype)
        self._requests = calibration.calibration_requests(settings.fp8.prompts, bool(tokenizer.chat_template))
        self._folder = fresh_folder(settings.scratch_dir)
        gaudi, decoding = settings.gaudi, settings.decoding
        self.key = cache_key(
            "fp8",
            weights=weights,
            adapter=None,
            # These decide which modules run, and one that was not measured raises when it is first called.
            engine=["padded", decoding.use_kv_cache, gaudi.use_flash_attention, gaudi.reuse_cache, gaudi.static_shapes],
            cards=1,
            device=device.kind,
            config=[self._config, version(packages_distributions()["neural_compressor"][0])],
            data=[self._requests, context, decoding.max_input_tokens, decoding.max_new_tokens],
        )

    def find_or_measure(self, cache: Cache, load: Callable[[], Any], engine_for: GreedyEngine, fits: bool) -> None:
        """An original that does not fit on the device is measured on the host, slowly."""

        def measure(folder: Path) -> None:
            log.info(f"Calibrating FP8 on {len(self._requests)} prompts" + ("." if fits else ", on the host."))
            model = load()
            if fits:
                self._device.place(model)
            engine, codec = engine_for(model, fits)
            measured, held_out = calibration.split_samples(self._requests, codec)
            calibration.run_to_end(engine, held_out)
            calibration.write_reference(folder, held_out)
            with fp8.measuring(model, self._config, folder, fits):
                calibration.run_to_end(engine, measured)
            model.to("meta")  # Neural Compressor keeps its modules in globals.

        cache.get_or_create(self.key, self._folder, measure)
        gc.collect()

    def convert(self, model: Any) -> None:
        fp8.convert(model, self._config, self._folder)

    def check(self, engine: Engine) -> float:
        """Returns the agreement."""
        try:
            agreement = round(calibration.agreement(engine, self._folder), 4)
        except WarmbatchError:
            raise
        except Exception as error:
            raise Refused(f"The FP8 model does not run: {first_line(error)}; check QUANT_CONFIG.") from error
        finding = f"In FP8 the model picks {agreement:.1%} of the original's tokens"
        if agreement < self._least:
            raise Refused(
                f"{finding}, and --min-agreement is {self._least:.1%}; calibrate on prompts like the job's, keep more "
                "layers out of FP8 with QUANT_CONFIG, or accept less."
            )
        log.info(f"{finding}.")
        return agreement
