"""int8 needs no measurements, since each token gets its own scale. The original runs only for the check."""

import logging
from pathlib import Path

from warmbatch_worker.checkpoints.source import ModelSource
from warmbatch_worker.loading.quantization import calibration
from warmbatch_worker.startup.quantizers.base import Quantizer
from warmbatch_worker.startup_cache import StartupCache, cache_key

log = logging.getLogger(__name__)


class Int8Quantizer(Quantizer):
    name = "int8"

    def find_or_measure(self, cache: StartupCache, source: ModelSource) -> None:
        runner = self._runner
        resolved = runner.resolved

        def answer(folder: Path) -> None:
            log.info("Running the original model once, to check int8 against.")
            runner.load_original(source)
            engine, processor = runner.create_engine()
            _, held_out = calibration.split_sequences(self._requests, processor)
            calibration.run_to_end(engine, held_out)
            calibration.write_reference(folder, held_out)
            del engine
            runner.drop_original()

        adapter = resolved.models.adapter
        key = cache_key(
            "int8",
            weights=resolved.models.main.version,
            adapter=adapter and adapter.version,
            dtype=resolved.dtype,
            data=[self._requests, resolved.context],
        )
        cache.get_or_create(key, self._folder, answer)
