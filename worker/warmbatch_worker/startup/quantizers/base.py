"""What every quantizer does: it runs the original once, and checks the quantized model against those answers."""

import logging
from abc import ABC, abstractmethod

from warmbatch_worker.checkpoints.source import ModelSource
from warmbatch_worker.config.settings import QuantizeSettings
from warmbatch_worker.engines.base import Engine
from warmbatch_worker.errors import Refused, WarmbatchError, first_line
from warmbatch_worker.loading.quantization import calibration
from warmbatch_worker.options import option_name
from warmbatch_worker.runners.base import GenerativeModelRunner
from warmbatch_worker.scratch import fresh_folder
from warmbatch_worker.startup_cache import StartupCache

log = logging.getLogger(__name__)


class Quantizer(ABC):
    name: str
    variant_key: str | None = None  # It names the measurements, if answers depend on them.

    def __init__(self, runner: GenerativeModelRunner, settings: QuantizeSettings) -> None:
        self._runner = runner
        self._min_agreement = settings.min_agreement
        self._requests = calibration.calibration_requests(settings.prompts, bool(runner.tokenizer.chat_template))
        self._folder = fresh_folder(runner.resolved.settings.scratch_dir)

    @property
    def has_cache_scales(self) -> bool:
        return False

    @abstractmethod
    def find_or_measure(self, cache: StartupCache, source: ModelSource) -> None:
        """Get what the original model has to tell, from the cache or by running it."""

    def check(self, engine: Engine) -> float:
        """Return the converted model's agreement with the original, or refuse it if that is too low."""
        engine = self._runner.greedy_engine(engine)
        try:
            agreement = round(calibration.agreement(engine, self._folder), 4)
        except WarmbatchError:
            raise
        except Exception as error:
            remedy = self._remedy_for_failure()
            raise Refused(f"The {self.name} model does not run: {first_line(error)}; {remedy}.") from error
        finding = f"In {self.name} the model picks {agreement:.1%} of the original's tokens"
        if agreement < self._min_agreement:
            raise Refused(
                f"{finding}, and {option_name('min_agreement')} is {self._min_agreement:.1%}; "
                f"{self._remedy_for_disagreement()}, or accept less."
            )
        log.info(f"{finding}.")
        return agreement

    def _remedy_for_failure(self) -> str:
        return f"leave {self.name} out"

    def _remedy_for_disagreement(self) -> str:
        return f"leave {self.name} out"
