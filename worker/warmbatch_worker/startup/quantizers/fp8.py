"""Puts a worker's model into FP8: it finds or makes the measurements, converts, and checks the result."""

import logging
from pathlib import Path

from warmbatch_worker.checkpoints.source import ModelSource
from warmbatch_worker.loading.quantization import attention_ranges, calibration
from warmbatch_worker.runners.base import GenerativeModelRunner
from warmbatch_worker.runners.planned import PlannedModelRunner
from warmbatch_worker.startup.quantizers.base import Quantizer
from warmbatch_worker.startup_cache import StartupCache, cache_key

log = logging.getLogger(__name__)


class Fp8Quantizer(Quantizer):
    name = "FP8"

    def __init__(self, runner: GenerativeModelRunner) -> None:
        resolved = runner.resolved
        settings = resolved.settings
        assert settings.fp8
        super().__init__(runner, settings.fp8)
        # The runner whose KV cache is calibrated too, if there is one.
        self._cache_runner = runner if isinstance(runner, PlannedModelRunner) and resolved.calibrates_cache else None
        gaudi = settings.gaudi
        decoding = settings.decoding
        adapter = resolved.models.adapter
        # These decide which modules run, and one that was not measured raises when it is first called.
        paths = [
            decoding.use_kv_cache,
            bool(gaudi.use_flash_attention),
            bool(gaudi.reuse_cache),
            settings.static_shapes,
        ]
        self._key = self.variant_key = cache_key(
            "fp8",
            weights=resolved.models.main.version,
            adapter=adapter and adapter.version,
            engine=["padded", *paths] if resolved.engine == "padded" else [resolved.engine],
            cards=1 if resolved.ranks == 1 else [resolved.ranks, resolved.loader],
            device=runner.device.kind,
            config=runner.fp8.identity,
            data=[self._requests, resolved.context, decoding.max_input_tokens, decoding.max_new_tokens],
        )

    @property
    def has_cache_scales(self) -> bool:
        """Whether the measurements that were found cover the cache. Without that it stays as pinned jobs know it."""
        return self._cache_runner is not None and attention_ranges.file_of(self._folder, 0).exists()

    def find_or_measure(self, cache: StartupCache, source: ModelSource) -> None:
        """Get the measurements. An original that does not fit on the device is measured on the host, slowly."""
        runner = self._runner

        def measure(folder: Path) -> None:
            place = "" if runner.resolved.original_fits else ", on the host"
            log.info(f"Calibrating FP8 on {len(self._requests)} prompts{place}.")
            runner.load_original(source)
            engine, processor = runner.create_engine()
            measured, held_out = calibration.split_sequences(self._requests, processor)
            calibration.run_to_end(engine, held_out)
            calibration.write_reference(folder, held_out)
            engine.reset()  # A cached prefix would go unmeasured, and a text's first tokens have the largest values.
            runner.start_measuring(folder)
            if self._cache_runner:
                self._cache_runner.start_measuring_attention()
            calibration.run_to_end(engine, measured)
            if self._cache_runner:
                self._cache_runner.save_attention_ranges(folder)
            del engine
            runner.finish_measuring(folder)

        cache.get_or_create(self._key, self._folder, measure)

    def convert(self) -> None:
        self._runner.convert(self._folder)
        if self._cache_runner and self.has_cache_scales:
            self._cache_runner.load_attention_ranges(self._folder)
        elif self._cache_runner:
            log.warning(
                "The stored FP8 measurements have no scales for the KV cache, so the cache is not calibrated. "
                f"To measure them, delete cache/{self._key} in the store once the jobs that use it have finished."
            )

    def _remedy_for_failure(self) -> str:
        return "leave FP8 out" if self._runner.resolved.device == "cuda" else "check QUANT_CONFIG"

    def _remedy_for_disagreement(self) -> str:
        remedy = "calibrate on prompts like the job's"
        if self._runner.resolved.device == "cuda":
            return remedy
        return f"{remedy}, keep more layers out of FP8 with QUANT_CONFIG"
