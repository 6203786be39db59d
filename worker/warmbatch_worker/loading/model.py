"""Reads a model's configuration, tokenizer and weights through transformers, 4.55 or 5."""

import copy
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from huggingface_hub.utils.tqdm import enable_progress_bars
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from warmbatch_worker.errors import Refused, first_line
from warmbatch_worker.loading.source import ModelSource

_DTYPE = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"


def quieten() -> None:
    """Leave only a download's progress bar, and that only on a terminal."""
    transformers.logging.set_verbosity_error()
    with warnings.catch_warnings(action="ignore"):  # They warn if the user's variables say otherwise, which then win.
        transformers.logging.disable_progress_bar()
        if sys.stderr.isatty():
            enable_progress_bars()


def load_config(source: ModelSource) -> Any:
    with _reading(source, "configuration"):
        config = _pretrained(AutoConfig, source)
    if getattr(config, "quantization_config", None):
        raise Refused(f"{source.name} is a quantized checkpoint, which is not supported; use the unquantized model.")
    return config


def load_tokenizer(source: ModelSource) -> Any:
    with _reading(source, "tokenizer"):
        tokenizer = _pretrained(AutoTokenizer, source)
    # Without its files, transformers 5 makes up an empty tokenizer.
    if not set(tokenizer.encode("a", add_special_tokens=False)) - set(tokenizer.all_special_ids):
        raise Refused(f"{source.name} has no usable tokenizer; save one beside the weights.")
    return tokenizer


def load_weights(source: ModelSource, config: Any, dtype: torch.dtype) -> Any:
    with _reading(source, "weights"):
        model, report = _pretrained(
            AutoModelForCausalLM, source, config=config, output_loading_info=True, **{_DTYPE: dtype}
        )
    if missing := sorted(report["missing_keys"]):  # Transformers would fill them with random numbers.
        raise Refused(f"{source.name} has no weights for {missing[0]}; use a whole text-generation checkpoint.")
    return model.eval().requires_grad_(False)


def checkpoint_dtype(config: Any) -> torch.dtype | None:
    return getattr(config, _DTYPE, None)


def count_parameters(source: ModelSource, config: Any) -> int:
    """From the configuration alone, so before any download."""
    with _reading(source, "configuration"), torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=False)
    return sum(parameter.numel() for parameter in skeleton.parameters())


def context_length(config: Any, asked: int | None) -> int:
    longest: int = config.max_position_embeddings
    if asked and asked > longest:
        raise Refused(f"--max-model-len is {asked:,}, but the model has {longest:,} positions; lower it.")
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    # LongRoPE has other frequencies for long texts. One set serves all rows, so the long ones are the operator's call.
    if not asked and rope.get("rope_type", rope.get("type")) == "longrope":
        return int(
            getattr(config, "original_max_position_embeddings", None) or rope["original_max_position_embeddings"]
        )
    return asked or longest


def end_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    """A model's files often disagree, and any of them ends an answer."""
    named = [getattr(owner, "eos_token_id", None) for owner in (model.config, model.generation_config, tokenizer)]
    tokens = (token for ids in named for token in (ids if isinstance(ids, list) else [ids]))
    return frozenset(token for token in tokens if token is not None and 0 <= token < model.config.vocab_size)


def _pretrained(loader: Any, source: ModelSource, **options: Any) -> Any:
    if source.folder is None:
        options |= {"revision": source.version, "token": source.token}
    return loader.from_pretrained(
        str(source.folder or source.name), trust_remote_code=source.trust_remote_code, **options
    )


@contextmanager
def _reading(source: ModelSource, part: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each file format's library has errors of its own.
        if "trust_remote_code" in str(error):
            message = f"{source.name} needs to run its own code; read that code, then pass --trust-remote-code."
            raise Refused(message) from error
        raise Refused(f"Cannot load the {part} of {source.name}: {first_line(error)}.") from error
