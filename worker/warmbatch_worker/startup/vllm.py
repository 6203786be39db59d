"""Starts vLLM. It opens the device, loads the model and starts any other ranks itself."""

import importlib.util
import json
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, redirect_stdout, suppress
from importlib.metadata import packages_distributions, version
from typing import Any, NoReturn

import psutil

from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.engines.base import Engine, dummy_run
from warmbatch_worker.engines.vllm.arguments import check_settings_for_vllm, command_line
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading.source import Models, in_a_folder
from warmbatch_worker.profile import DeviceMemory, WorkerProfile
from warmbatch_worker.scratch import fresh_folder
from warmbatch_worker.startup_cache import digest_of
from warmbatch_worker.text.base import Processor

_VARIABLES = {  # The operator's own values stand.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # A step is then one step, and its errors are raised here.
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}


def check_installed() -> None:
    if not importlib.util.find_spec("vllm"):
        raise Refused("--engine vllm needs vLLM; install it, and vllm-gaudi on Gaudi, in this environment.")


def start_vllm(
    models: Models, settings: WorkerSettings, phase: Callable[[str], AbstractContextManager[None]]
) -> tuple[Engine, Processor, WorkerProfile]:
    """The profile has no times yet."""
    check_installed()
    _set_environment(settings)
    with phase("libraries"):
        from vllm import LLMEngine
        from vllm.lora.request import LoRARequest
        from vllm.platforms import current_platform

        from warmbatch_worker.checkpoints import model as loading
        from warmbatch_worker.engines.vllm.engine import VllmEngine
        from warmbatch_worker.text.processor import ModelFacts, TextProcessor

    with phase("checks"):
        if (device := current_platform.device_type) != settings.device != "auto":
            raise Refused(f"--device is {settings.device}, and the vLLM here is for {device or 'none'}; leave it out.")
        check_settings_for_vllm(settings, models, device)
        _parsed(command_line(settings, models, device), models.main.token)  # Before the download.

    with phase("tokenizer"):
        loading.quieten()
        tokenizer = loading.load_tokenizer(models.main)
        generation_config = loading.generation_config(models.main)

    with phase("weights"):  # It gets folders, since it too would take a file that it could not fetch for absent.
        models = models._replace(main=in_a_folder(models.main), draft=models.draft and in_a_folder(models.draft))
        arguments = _parsed(command_line(settings, models, device), models.main.token)

    with phase("warm_up"), redirect_stdout(sys.stderr):
        named = enumerate(models.row_adapters, 1)
        adapters = [LoRARequest(name, number, str(source.folder)) for number, (name, source) in named]
        theirs = LLMEngine.from_engine_args(arguments)
        for adapter in adapters:  # Else one that does not fit would be found by a row, and end the engine.
            theirs.add_lora(adapter)
        dummy_run(engine := VllmEngine(theirs, device, settings, adapters), tokens=1)

    model, context = theirs.model_config, theirs.model_config.max_model_len
    ends = loading.end_tokens(model.hf_text_config, tokenizer, generation_config)
    facts = ModelFacts(context, context, model.get_vocab_size(), ends, adapters=models.adapter_names)
    release = version(packages_distributions()["vllm"][0])
    changes = [settings.vllm_args, settings.kv_cache_dtype == "fp8", settings.fp8 and settings.fp8.config]
    variant = f"vLLM {release}" + f", options {digest_of(changes)[:8]}" * any(changes)
    dtype = str(model.dtype).removeprefix("torch.")
    profile = WorkerProfile(models.main.name, models.main.version, "vllm", dtype, device, {}, variant, context=context)
    return engine, TextProcessor(tokenizer, facts), profile


def host_memory() -> DeviceMemory:
    """vLLM tells nothing of a card's, and may hold the model in other processes."""
    own, machine, in_use = psutil.Process(), psutil.virtual_memory(), 0
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error):
            in_use += process.memory_info().rss
    return DeviceMemory(in_use, in_use, machine.available, machine.total)


def _set_environment(settings: WorkerSettings) -> None:
    for name, value in _VARIABLES.items():
        os.environ.setdefault(name, value)
    if settings.fp8:
        (path := fresh_folder(settings.scratch_dir) / "fp8.json").write_text(json.dumps(settings.fp8.config))
        os.environ["QUANT_CONFIG"] = str(path)


def _parsed(words: list[str], token: str | None) -> Any:
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise Refused(f"vLLM does not take these options ({message[:300]}); check --vllm-args.")

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(allow_abbrev=False, add_help=False))
    parser.error = refuse
    arguments = EngineArgs.from_cli_args(parser.parse_args(words))
    arguments.hf_token = token or arguments.hf_token
    arguments.structured_outputs_config.backend = "guidance"  # Our grammars are llguidance's.
    return arguments
