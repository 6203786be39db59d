"""Starts vLLM. It opens the device, loads the model and starts any other ranks itself."""

import importlib.util
import json
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, redirect_stdout, suppress
from dataclasses import replace
from importlib.metadata import packages_distributions, version
from typing import Any, NoReturn

import psutil

from warmbatch_worker.checkpoints.source import Models, in_a_folder
from warmbatch_worker.config.engine_choice import check_vllm
from warmbatch_worker.config.fingerprint import vllm_variant_of
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.engines.base import Engine, dummy_run
from warmbatch_worker.engines.vllm.arguments import command_line
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name
from warmbatch_worker.profile import DeviceMemory, WorkerProfile
from warmbatch_worker.scratch import fresh_folder
from warmbatch_worker.startup.context import capped_context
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
    """Return the engine, its processor and a profile that has no start-up times yet."""
    check_installed()
    _set_environment(settings)
    with phase("libraries"):
        from vllm import LLMEngine
        from vllm.lora.request import LoRARequest
        from vllm.platforms import current_platform

        from warmbatch_worker.checkpoints import model as checkpoint
        from warmbatch_worker.engines.vllm.engine import VllmEngine
        from warmbatch_worker.loading.images import image_facts
        from warmbatch_worker.text.processor import ModelFacts, TextProcessor

    with phase("checks"):
        device = current_platform.device_type
        if settings.device not in ("auto", device):
            raise Refused(
                f"{option_name('device')} is {settings.device}, and the vLLM here is for {device or 'none'}; "
                "leave it out."
            )
        check_vllm(settings, models, device)
        settings = _with_capped_context(settings, models, device)
        _parse_arguments(command_line(settings, models, device), models.main.token)  # It refuses before the download.

    with phase("tokenizer"):
        checkpoint.silence_transformers()
        tokenizer = checkpoint.load_tokenizer(models.main)
        generation_config = checkpoint.generation_config(models.main)

    with phase("weights"):  # It gets folders, since it too would take a file that it could not fetch for absent.
        models = models._replace(main=in_a_folder(models.main), draft=models.draft and in_a_folder(models.draft))
        arguments = _parse_arguments(command_line(settings, models, device), models.main.token)

    with phase("warm_up"), redirect_stdout(sys.stderr):
        named = enumerate(models.row_adapters, 1)
        adapters = [LoRARequest(name, number, str(source.folder)) for number, (name, source) in named]
        llm_engine = LLMEngine.from_engine_args(arguments)
        for adapter in adapters:  # Else one that does not fit would be found by a row, and end the engine.
            llm_engine.add_lora(adapter)
        engine = VllmEngine(llm_engine, device, settings, adapters)
        dummy_run(engine, tokens=1)

    model = llm_engine.model_config
    facts = ModelFacts(
        context=model.max_model_len,
        open_ended_context=model.max_model_len,
        vocabulary_size=model.get_vocab_size(),
        end_tokens=checkpoint.end_tokens(model.hf_text_config, tokenizer, generation_config),
        adapters=models.adapter_names,
        images=image_facts(models.main, "vllm"),
    )
    profile = WorkerProfile(
        model=models.main.name,
        version=models.main.version,
        engine="vllm",
        dtype=str(model.dtype).removeprefix("torch."),
        device=device,
        startup={},
        variant=vllm_variant_of(settings, release=version(packages_distributions()["vllm"][0])),
        context=model.max_model_len,
    )
    return engine, TextProcessor(tokenizer, facts), profile


def host_memory() -> DeviceMemory:
    """Return the host's memory, since vLLM tells nothing of a card's. Its child processes count as ours."""
    own = psutil.Process()
    machine = psutil.virtual_memory()
    in_use = 0
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error):
            in_use += process.memory_info().rss
    return DeviceMemory(in_use=in_use, peak=in_use, free=machine.available, total=machine.total)


def _with_capped_context(settings: WorkerSettings, models: Models, device: str) -> WorkerSettings:
    """Return the settings with a shorter context if vllm-gaudi would otherwise warm up shapes for a very long one."""
    from warmbatch_worker.checkpoints import model as checkpoint

    with suppress(Refused):  # vLLM runs some models that transformers has no configuration for.
        context = checkpoint.context_length(checkpoint.read_hf_config(models.main).get_text_config(), None)
        if (capped := capped_context(context, settings, device)) < context:
            return replace(settings, max_model_len=capped)
    return settings


def _set_environment(settings: WorkerSettings) -> None:
    for name, value in _VARIABLES.items():
        os.environ.setdefault(name, value)
    if settings.fp8:
        path = fresh_folder(settings.scratch_dir) / "fp8.json"
        path.write_text(json.dumps(settings.fp8.config))
        os.environ["QUANT_CONFIG"] = str(path)


def _parse_arguments(words: list[str], token: str | None) -> Any:
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise Refused(f"vLLM does not take these options ({message[:300]}); check {option_name('vllm_args')}.")

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(allow_abbrev=False, add_help=False))
    parser.error = refuse
    arguments = EngineArgs.from_cli_args(parser.parse_args(words))
    arguments.hf_token = token or arguments.hf_token
    arguments.structured_outputs_config.backend = "guidance"  # Our grammars are llguidance's.
    return arguments
