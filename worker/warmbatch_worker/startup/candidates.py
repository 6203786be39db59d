"""The engines and modes that `--engine auto` may stand for, and whether each suits a worker. It needs no torch."""

from dataclasses import dataclass, replace
from typing import Literal

from warmbatch_worker.checkpoints.outline import read_outline
from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.engine_choice import check_engine, check_gaudi_options, is_for_embeddings, why_only_by_name
from warmbatch_worker.config.settings import EngineName, HpuMode, WorkerSettings
from warmbatch_worker.devices.gaudi.environment import hpu_mode
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import as_flag, option_set_to

TEXT_ENGINES: tuple[EngineName, ...] = ("planned", "padded")
FAST_HPU_MODES: tuple[HpuMode, ...] = ("graphs", "compile")


@dataclass(frozen=True)
class Candidate:
    """An engine in one mode. It is stored, so its field names are fixed."""

    engine: EngineName
    mode: HpuMode | Literal["static"] = "auto"  # Gaudi's mode, or static shapes on CUDA.

    def __str__(self) -> str:
        if self.mode == "auto":
            return f"the {self.engine} engine"
        return f"the {self.engine} engine in {'static shapes' if self.mode == 'static' else f'{self.mode} mode'}"

    @property
    def flags(self) -> str:
        """The flags that ask for it by name."""
        engine = as_flag("engine", self.engine)
        if self.mode == "auto":
            return engine
        return f"{engine} {as_flag('static_shapes') if self.mode == 'static' else as_flag('hpu_mode', self.mode)}"

    def applied_to(self, settings: WorkerSettings) -> WorkerSettings:
        """Return the settings with this engine and mode, or refuse a mode that the operator has ruled out.

        An engine's default mode is left unnamed, so that the worker matches the pins of workers that took it too.
        """
        settings = replace(settings, engine=self.engine)
        if self.mode == "static":
            return replace(settings, static_shapes=True)
        if self.mode == "auto" or self.mode == hpu_mode(settings):
            return settings
        if settings.gaudi.hpu_mode != "auto":
            raise Refused(f"{option_set_to('hpu_mode', settings.gaudi.hpu_mode)} asks for another mode.")
        settings = replace(settings, gaudi=replace(settings.gaudi, hpu_mode=self.mode))
        hpu_mode(settings)  # It refuses a mode that contradicts the environment or another option.
        return settings

    def why_unsuitable(self, models: Models, settings: WorkerSettings, device: str) -> str | None:
        """Return why a worker cannot or must not take it, as far as its options and the model's outline show."""
        outline = read_outline(models.main)
        try:
            applied = self.applied_to(settings)
            if outline is None or self.engine not in TEXT_ENGINES:
                return None
            check_gaudi_options(applied, models, device)
            check_engine(self.engine, applied, models, device, outline)
        except Refused as refusal:
            return str(refusal)
        if self.engine == "padded" and device == "hpu" and settings.streams_weights:
            return "optimum-habana cannot read weights from disk."
        if settings.engine == "auto" and (why := why_only_by_name(self.engine, device, outline, outline.runs_own_code)):
            return f"{option_set_to('engine', 'auto')} never takes it, since {why}."
        return None


def candidates_for(models: Models, settings: WorkerSettings, device: str) -> list[Candidate]:
    """Return each engine in each of the device's fast modes. An engine or a mode that was asked for is the only one."""
    engines = TEXT_ENGINES if settings.engine == "auto" else (settings.engine,)
    if is_for_embeddings(models, settings):
        engines = ("encoder",)
    if device != "hpu" or settings.engine == "vllm":
        return [Candidate(engine) for engine in engines]
    others = FAST_HPU_MODES if settings.gaudi.hpu_mode == "auto" else ()
    return [
        Candidate(engine, mode)
        for engine in engines
        for mode in dict.fromkeys((hpu_mode(replace(settings, engine=engine)), *others))
    ]
