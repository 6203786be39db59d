"""A worker's options as its user writes them, and the settings and models that they stand for.

The options that name models and files are declared here, and the others in `warmbatch_worker.config.settings`.
"""

import logging
import re
import shlex
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from warmbatch.models.fp8_files import read_calibration_data, read_quant_config
from warmbatch.models.resolve import base_of, locate
from warmbatch_worker.checkpoints.source import (
    ADAPTER,
    INC_WEIGHTS,
    MODEL,
    CheckpointKind,
    Models,
    ModelSource,
    in_a_folder,
)
from warmbatch_worker.config.settings import (
    VLLM_ARGS,
    DecodingOptions,
    EngineOptions,
    Fp8Settings,
    GaudiOptions,
    LoadingOptions,
    ParallelOptions,
    QuantizeSettings,
    Task,
    WorkerSettings,
)
from warmbatch_worker.config.validation import check_settings
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import BadOption, Option, declared_options, fraction, option_name, option_set_to

log = logging.getLogger(__name__)

_FOR_ALL_ROWS = ""  # The name of the adapter that was given without one.


@dataclass(frozen=True)
class HubOptions:
    help_panel = "Model"

    revision: Annotated[
        str | None, Option("The model's branch, tag or commit on the Hub.", changes_answers=True, metavar="REF")
    ] = None
    token: Annotated[
        str | None,
        Option("For gated and private models; HF_TOKEN works too.", metavar="TOKEN", flags=("--token", "--hf-token")),
    ] = None


@dataclass(frozen=True)
class ModelOptions(HubOptions):
    help_panel = "Model"

    trust_remote_code: Annotated[
        bool,
        Option(
            "Let the model's repository run its own Python code.",
            changes_answers=True,
            flags=("--trust-remote-code/--no-trust-remote-code",),
        ),
    ] = False
    adapter: Annotated[
        list[str] | None,
        Option(
            "A PEFT adapter of --model: for all rows, or for those whose `model` is NAME.",
            changes_answers=True,
            metavar="[NAME=]PATH",
            one_per_line=True,
        ),
    ] = None
    inc_weights: Annotated[
        str | None,
        Option("4-bit weights that Neural Compressor saved for --model.", changes_answers=True, metavar="DIR"),
    ] = None


@dataclass(frozen=True)
class QuantizeOptions:
    help_panel = "FP8 and int8"

    quantize: Annotated[
        Literal["fp8", "int8"] | None,
        Option("Quantize the model: to FP8, which is calibrated once, or on a CPU to int8.", changes_answers=True),
    ] = None
    quant_config: Annotated[
        str | None,
        Option(
            "Neural Compressor's JSON; it turns FP8 on.", changes_answers=True, metavar="FILE", variable="QUANT_CONFIG"
        ),
    ] = None
    calibration_data: Annotated[
        str | None,
        Option("A Batch file to calibrate FP8 on, or to check int8 on.", changes_answers=True, metavar="FILE"),
    ] = None
    min_agreement: Annotated[
        float | None,
        Option(
            f"Refuse a lower agreement with the original model; {QuantizeSettings.min_agreement} by default.",
            check=fraction,
            metavar="FRACTION",
        ),
    ] = None


@dataclass(frozen=True)
class WorkerOptions(
    GaudiOptions, DecodingOptions, QuantizeOptions, ParallelOptions, EngineOptions, LoadingOptions, ModelOptions
):
    """All of a worker's options side by side, each under the name of its flag."""

    vllm_args: Annotated[str | None, VLLM_ARGS] = None

    def settings(self, task: Task = "auto", takes_new_weights: bool = False) -> WorkerSettings:
        """Return the checked settings. This reads the FP8 files, but looks for no model."""
        self._check_values()
        settings = WorkerSettings(
            **self._values_of(EngineOptions),
            **self._values_of(ParallelOptions),
            task=task,
            takes_new_weights=takes_new_weights,
            vllm_args=self._vllm_words(),
            loading=LoadingOptions(**self._values_of(LoadingOptions)),
            decoding=DecodingOptions(**self._values_of(DecodingOptions)),
            gaudi=GaudiOptions(**self._values_of(GaudiOptions)),
            fp8=self._fp8(),
            int8=self._int8(),
        )
        check_settings(settings)
        return settings

    @property
    def adapter_names(self) -> list[str]:
        """The names by which rows may choose an adapter."""
        return [name for name in self._adapter_paths() if name != _FOR_ALL_ROWS]

    def find_models(self, name: str, kind_of_model: CheckpointKind = MODEL) -> Models:
        """Find the model of that name and those that the options name. The name may also be that of an adapter."""
        if name in self.adapter_names:
            raise Refused(f"{name} names both the model and an adapter; give the adapter another name.")
        if self.trust_remote_code:
            log.warning(
                f"With {option_name('trust_remote_code')}, any code in {name} runs with your permissions; read it, "
                "and pin the revision that you read."
            )
        adapter_paths = self._adapter_paths()
        assistant = self._find_if_named(self.assistant_model, MODEL)
        adapter = self._find_if_named(adapter_paths.pop(_FOR_ALL_ROWS, None), ADAPTER)
        inc_weights = self._find_if_named(self.inc_weights, INC_WEIGHTS)
        draft = None if self.speculate == "ngram" else self._find_if_named(self.speculate, MODEL)

        kinds = (kind_of_model,) if adapter else (kind_of_model, ADAPTER)
        main = locate(name, self.revision, self.token, self.trust_remote_code, kinds)
        if main.kind == ADAPTER:
            adapter = in_a_folder(main)
            main = base_of(adapter, self.token)
        row_adapters = [(key, in_a_folder(self._find(path, ADAPTER))) for key, path in sorted(adapter_paths.items())]
        return Models(
            main=main,
            assistant=assistant,
            adapter=adapter and in_a_folder(adapter),
            inc_weights=inc_weights,
            draft=draft,
            row_adapters=tuple(row_adapters),
        )

    def _find(self, name: str, kind: CheckpointKind) -> ModelSource:
        return locate(name, None, self.token, self.trust_remote_code, (kind,))

    def _find_if_named(self, name: str | None, kind: CheckpointKind) -> ModelSource | None:
        return None if name is None else self._find(name, kind)

    def _adapter_paths(self) -> dict[str, str]:
        """Return the adapters' paths by their names."""
        paths: dict[str, str] = {}
        for given in self.adapter or []:
            named = None if Path(given).is_dir() else re.fullmatch(r"([\w.-]{1,200})=(.*)", given, re.DOTALL)
            name, path = named.groups() if named else (_FOR_ALL_ROWS, given)
            if name in paths:
                raise Refused(f"Two adapters are for {name or 'all rows'}; give each its own name, as NAME=PATH.")
            paths[name] = path
        return paths

    def _check_values(self) -> None:
        """Make the checks that the command line makes while it parses, since a Python caller has not been there."""
        types = get_type_hints(WorkerOptions)
        for name, option in declared_options(WorkerOptions).items():
            if (value := getattr(self, name)) is None:
                continue
            try:
                _check_type(value, types[name])
                if option.check:
                    option.check(value)
            except ValueError as error:
                raise BadOption(f"{option_set_to(name, value)} is not valid; {error}.", name) from None

    def _values_of(self, group: Any) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(group)}
        return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}

    def _vllm_words(self) -> tuple[str, ...]:
        try:
            return tuple(shlex.split(self.vllm_args or ""))
        except ValueError as error:
            raise Refused(
                f"Cannot read {option_name('vllm_args')}: {str(error).lower()}; quote it as a shell would."
            ) from None

    def _fp8(self) -> Fp8Settings | None:
        if not self.quantize and not self.quant_config:
            if self.calibration_data is not None or self.min_agreement is not None:
                both = f"{option_name('calibration_data')} and {option_name('min_agreement')}"
                raise Refused(f"{both} are for FP8 and int8; add {option_set_to('quantize', 'fp8')} or int8.")
            return None
        if self.quantize == "int8":
            return None
        return Fp8Settings(read_quant_config(self.quant_config) if self.quant_config else {}, **self._check_of_8_bits())

    def _int8(self) -> QuantizeSettings | None:
        if self.quantize != "int8":
            return None
        if self.quant_config:
            config = f"{option_name('quant_config')} or QUANT_CONFIG"
            raise Refused(f"{config} turns FP8 on; leave out that, or {option_set_to('quantize', 'int8')}.")
        return QuantizeSettings(**self._check_of_8_bits())

    def _check_of_8_bits(self) -> dict[str, Any]:
        return {
            "prompts": () if self.calibration_data is None else read_calibration_data(self.calibration_data),
            "min_agreement": QuantizeSettings.min_agreement if self.min_agreement is None else self.min_agreement,
        }


def _check_type(value: object, annotation: Any) -> None:
    """Refuse a word that is not among an option's choices, and one string where a list of them belongs."""
    for member in (annotation, *get_args(annotation)):
        if get_origin(member) is Literal and value not in get_args(member):
            raise ValueError(f"give one of {', '.join(get_args(member))}")
        if get_origin(member) in (list, tuple) and isinstance(value, str):
            raise ValueError("give a list")
