"""Reads a model's configuration, tokenizer and weights through transformers, 4.55 or 5."""

import copy
import json
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
import transformers
from huggingface_hub.utils.tqdm import enable_progress_bars
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForTextEncoding,
    AutoTokenizer,
)
from transformers.models.auto import modeling_auto

from warmbatch_worker.architectures.table import architecture_named, architecture_of, encoder_support
from warmbatch_worker.checkpoints import composite
from warmbatch_worker.checkpoints.classifier import has_classifier_head
from warmbatch_worker.checkpoints.quantized.description import method_of
from warmbatch_worker.checkpoints.quantized.formats import check_method, format_of
from warmbatch_worker.checkpoints.quantized.weights import QuantizedWeights
from warmbatch_worker.checkpoints.rope_fields import fill_in_rope_fields
from warmbatch_worker.checkpoints.source import SKELETON, ModelSource, folder_with, optional_file
from warmbatch_worker.checkpoints.unused_weights import check_has_no_head, check_unused
from warmbatch_worker.errors import Refused, first_line
from warmbatch_worker.options import option_name, option_set_to

DTYPE = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
_USUAL_CONTEXT = 2048  # For a model whose positions have no end.


def silence_transformers() -> None:
    """Leave only a download's progress bar, and that only on a terminal."""
    transformers.logging.set_verbosity_error()
    with warnings.catch_warnings(action="ignore"):  # They warn if the user's variables say otherwise, which then win.
        transformers.logging.disable_progress_bar()
        if sys.stderr.isatty():
            enable_progress_bars()


def read_hf_config(source: ModelSource) -> Any:
    """Return a model's configuration as transformers reads it, without judging whether we can run the model."""
    with reading(source, "configuration"):
        config = pretrained(AutoConfig, _without_needless_code(source))
        fill_in_rope_fields(config)
    if not source.folder:  # Transformers corrects the tokenizers of some models, which it knows by their hub id.
        config.name_or_path = source.name
    # A name such as owner/kernel has transformers download that code and run it.
    if "/" in (config._attn_implementation or "") and not source.trust_remote_code:
        raise _needs_own_code(source)
    return config


def read_config(source: ModelSource) -> Any:
    """Return the configuration of any kind of model that we can load. Of a composite model, that is its text model."""
    config = read_hf_config(source)
    text_config = composite.text_config_of(config) if composite.has_text_model(config) else config
    check_method(source.name, text_config)
    return text_config


def load_config(source: ModelSource) -> Any:
    """Return the configuration of a model that generates text."""
    config = read_config(source)
    check_has_no_head(source.name, config)
    if not _generates_text(config) and not runs_own_code(source, config):
        name = next(iter(config.architectures or []), config.model_type)
        remedy = "use a text-generation model"
        if is_encoder(config):
            remedy += ", or ask for embeddings"
        else:
            remedy += f", or {option_set_to('engine', 'vllm')} if vLLM has this one"
        raise Refused(f"The architecture {name} ({config.model_type}) is not supported; {remedy}.")
    return config


def is_encoder(config: Any) -> bool:
    is_masked = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not _generates_text(config)
    support = architecture_of(config).encoder
    return is_masked or (support is not None and support.encoder_class in (config.architectures or []))


def runs_own_code(source: ModelSource, config: Any) -> bool:
    classes = getattr(config, "auto_map", None) or {}
    is_allowed = source.trust_remote_code and not architecture_of(config).ignores_remote_code
    return is_allowed and _loader(config).__name__ in classes


def load_tokenizer(source: ModelSource) -> Any:
    options = {}
    if not source.folder:
        with suppress(Refused):  # vLLM runs some models that transformers has no configuration for.
            options["config"] = read_hf_config(source)
    with reading(source, "tokenizer"):
        tokenizer = pretrained(AutoTokenizer, source, **options)
    if optional_file(source, "chat_template.jinja") and not _default_template(tokenizer).strip():
        raise Refused(f"The chat_template.jinja of {source.name} is empty; copy it again, or delete it.")
    # A model for images keeps its template for its processor, and its tokenizer's may be one for text alone.
    path = optional_file(source, "chat_template.json")
    if path and (not tokenizer.chat_template or optional_file(source, "preprocessor_config.json")):
        with reading(source, "chat_template.json"):
            tokenizer.chat_template = json.loads(path.read_bytes())["chat_template"]
    # Without its files, transformers 5 makes up an empty tokenizer.
    if not set(tokenizer.encode("a", add_special_tokens=False)) - set(tokenizer.all_special_ids):
        raise Refused(f"{source.name} has no usable tokenizer; save one beside the weights.")
    return tokenizer


def _default_template(tokenizer: Any) -> str:
    templates = tokenizer.chat_template
    return str((templates.get("default") if isinstance(templates, dict) else templates) or "")


def load_weights(source: ModelSource, dtype: torch.dtype, **options: Any) -> Any:
    """Load a model onto the host.

    The configuration is read again, because on Gaudi its class has been replaced since the checks.
    """
    if source.kind == SKELETON:
        return _zeroed(source, dtype)
    config = load_config(source)
    options |= _build_options(config, dtype)
    is_composite = composite.has_text_model(read_hf_config(source))
    generation_config(source)  # Transformers would take a damaged one for an absent one.
    with reading(source, "weights"), ExitStack() as loading:
        if is_composite:
            options |= loading.enter_context(composite.loading_options(config))
        model, report = pretrained(
            _loader(config),
            _without_needless_code(source),
            weights=True,
            config=config,
            output_loading_info=True,
            **options,
        )
    if missing := sorted(report["missing_keys"]):  # Transformers would fill them with random numbers.
        raise Refused(f"{source.name} has no weights for {missing[0]}; use a whole text-generation checkpoint.")
    unused = [key for key in report["unexpected_keys"] if not (is_composite and composite.is_of_another_part(key))]
    check_unused(source.name, config, unused)
    return model.eval().requires_grad_(False)


def check_finite(model: Any, source: ModelSource) -> None:
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            raise Refused(f"{source.name} has NaN or infinity in {name}; use an earlier checkpoint.")


def _zeroed(source: ModelSource, dtype: torch.dtype) -> Any:
    module = "modeling_utils" if transformers.__version__.startswith("4.") else "initialization"
    with import_module(f"transformers.{module}").no_init_weights():  # Random numbers would take minutes.
        model = empty_model(source, dtype).eval().requires_grad_(False)
    model.tie_weights()
    for parameter in model.parameters():
        parameter.zero_()
    return model


def load_encoder(source: ModelSource, dtype: torch.dtype) -> Any:
    config = read_config(source)
    loader: Any = AutoModelForTextEncoding if encoder_support(config).encoder_class else AutoModel
    if has_classifier_head(config):
        loader = transformers.AutoModelForSequenceClassification
    with reading(source, "weights"):
        options = {DTYPE: dtype, "config": config, "output_loading_info": True}
        model, report = pretrained(loader, source, weights=True, **options)
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise Refused(f"{source.name} has no weights for {missing[0]}; use a whole checkpoint.")
    check_unused(source.name, config, report["unexpected_keys"], is_encoder=True)
    return model.eval().requires_grad_(False)


def empty_model(source: ModelSource, dtype: torch.dtype, **options: Any) -> Any:
    """Build a model without reading its weights, for a library that fills them in itself."""
    config = load_config(source)
    model = _loader(config).from_config(config, **_build_options(config, dtype), **options)
    model.generation_config = generation_config(source) or model.generation_config
    return model


def generation_config(source: ModelSource) -> Any:
    """Return the model's generation config, which names end tokens, or None if it has none."""
    if (path := optional_file(source, "generation_config.json")) is None:
        return None
    with reading(source, "generation_config.json"):
        return transformers.GenerationConfig.from_pretrained(path.parent)


def load_draft_model(source: ModelSource, flag: str, dtype: torch.dtype, model: Any, tokenizer: Any) -> Any:
    """Load a model that drafts tokens for another. `flag` is the option that named it."""
    assistant = load_weights(source, dtype)
    has_same_size = assistant.config.vocab_size == model.config.vocab_size
    if not has_same_size or load_tokenizer(source).get_vocab() != tokenizer.get_vocab():
        raise Refused(f"{flag} {source.name} has another vocabulary; use one of the model's family.")
    if assistant.config.is_encoder_decoder != model.config.is_encoder_decoder:
        raise Refused(f"{flag} {source.name} is another kind of model; use one of the model's family.")
    return assistant


def checkpoint_dtype(config: Any) -> torch.dtype | None:
    return getattr(config, DTYPE, None)


def count_parameters(source: ModelSource, config: Any, as_encoder: bool = False) -> int:
    """Count from the configuration alone, so that nothing has to be downloaded first."""
    return sum(parameter.numel() for parameter in meta_model(source, config, as_encoder).parameters())


def meta_model(source: ModelSource, config: Any, as_encoder: bool = False) -> Any:
    """Return the unquantized model, with tensors that have shapes but no values."""
    loader = AutoModel if as_encoder else _loader(config)
    is_own = not as_encoder and runs_own_code(source, config)
    with reading(source, "configuration"), torch.device("meta"):
        return loader.from_config(_unquantized(config), trust_remote_code=is_own)


def position_limit(config: Any) -> int | None:
    names = ("max_position_embeddings", "max_seq_len", "seq_length")
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def context_length(config: Any, requested: int | None) -> int:
    if (longest := position_limit(config)) is None:
        return requested or getattr(config, "n_positions", _USUAL_CONTEXT)
    if requested and requested > longest:
        raise Refused(
            f"{option_name('max_model_len')} is {requested:,}, but the model has {longest:,} positions; lower it."
        )
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    # LongRoPE has other frequencies for long texts. One set serves all rows, so the long ones are the operator's call.
    if not requested and rope.get("rope_type", rope.get("type")) == "longrope":
        return int(
            getattr(config, "original_max_position_embeddings", None) or rope["original_max_position_embeddings"]
        )
    return requested or longest


def end_tokens(config: Any, tokenizer: Any, generation_config: Any) -> frozenset[int]:
    """Return every end token that any of the model's files names, since they often disagree."""
    named = [getattr(owner, "eos_token_id", None) for owner in (config, generation_config, tokenizer)]
    tokens = (token for ids in named for token in (ids if isinstance(ids, list) else [ids]))
    return frozenset(token for token in tokens if token is not None and 0 <= token < config.vocab_size)


def pad_token(model: Any, tokenizer: Any) -> int:
    """Return any id that the model has. The mask hides it, and no row's end is found by it."""
    named = (getattr(owner, "pad_token_id", None) for owner in (model.generation_config, tokenizer))
    ends = sorted(end_tokens(model.config, tokenizer, model.generation_config))
    return next(id for id in (*named, *ends, 0) if isinstance(id, int) and 0 <= id < model.config.vocab_size)


def _generates_text(config: Any) -> bool:
    if not hasattr(config, "vocab_size"):  # It has parts for images or sound too.
        return False
    if config.is_encoder_decoder:
        return config.model_type in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    # BERT and its kin have a causal class too, which their checkpoints were not trained for.
    is_encoder = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    looks_ahead = getattr(
        config, "use_bidirectional_attention", is_encoder and not getattr(config, "is_decoder", False)
    )
    is_causal = not looks_ahead or looks_ahead == "vision"  # Gemma 4 looks ahead within an image alone.
    return config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and is_causal


def _build_options(config: Any, dtype: torch.dtype) -> dict[str, Any]:
    # The fused attention that transformers would choose ignores these.
    is_unusual = any(
        getattr(config, name, None) for name in ("scale_attn_by_inverse_layer_idx", "attn_logit_softcapping")
    )
    if is_unusual:
        return {DTYPE: dtype, "attn_implementation": "eager"}
    return {DTYPE: dtype}


def _loader(config: Any) -> Any:
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


def _without_needless_code(source: ModelSource) -> ModelSource:
    """Return the source without trust in its code, if its architecture's row says that the code is outdated."""
    if not source.trust_remote_code:
        return source
    settings, _ = transformers.PretrainedConfig.get_config_dict(str(folder_with(source, weights=False)))
    architecture = architecture_named(str(settings.get("model_type")))
    return replace(source, trust_remote_code=not architecture.ignores_remote_code)


def pretrained(
    loader: Any,
    source: ModelSource,
    *,
    weights: bool = False,
    unread: Collection[str] = (),
    is_needed: Callable[[str], bool] = lambda _: True,
    **options: Any,
) -> Any:
    """Call `from_pretrained` on a folder, and never on a Hub id: `hub.py` says why.

    A quantized checkpoint is loaded as a plain one. Of its quantized weights, those that are `unread` get no values,
    and those that are not needed are left out.
    """
    folder = folder_with(source, weights=weights)
    if weights and (quantized := quantized_weights(source)):
        return _from_tensors(loader, source, quantized.state_dict(options[DTYPE], unread, is_needed), **options)
    return loader.from_pretrained(str(folder), trust_remote_code=source.trust_remote_code, **options)


def quantized_weights(source: ModelSource) -> QuantizedWeights | None:
    """Return the weights of a checkpoint that can be expanded, or None for any other."""
    config = read_hf_config(source)
    text_config = _text_part(config)
    weight_format = format_of(source.name, config if method_of(config) else text_config)
    with reading(source, "weights"):
        return QuantizedWeights(source, weight_format, text_config.model_type) if weight_format else None


def _from_tensors(loader: Any, source: ModelSource, state: dict[str, Any], **options: Any) -> Any:
    config = _unquantized(options.pop("config", None) or read_hf_config(source))
    if not issubclass(loader, transformers.PreTrainedModel):  # An automatic class takes no tensors.
        with torch.device("meta"):
            loader = type(loader.from_config(copy.deepcopy(config), trust_remote_code=source.trust_remote_code))
    return loader.from_pretrained(
        None, config=config, state_dict=state, generation_config=generation_config(source), **options
    )


def _unquantized(config: Any) -> Any:
    plain = copy.deepcopy(config)
    for part in (plain, _text_part(plain)):
        vars(part).pop("quantization_config", None)
    return plain


def _text_part(config: Any) -> Any:
    """Return a composite configuration's `text_config`, or any other one itself."""
    text_config = getattr(config, "text_config", None)
    return text_config if isinstance(text_config, transformers.PretrainedConfig) else config


def _needs_own_code(source: ModelSource) -> Refused:
    return Refused(
        f"{source.name} needs to run its own code; read that code, then pass {option_name('trust_remote_code')}."
    )


@contextmanager
def reading(source: ModelSource, part: str) -> Iterator[None]:
    """Turn whatever a library raises while it reads that part of a model into a refusal."""
    try:
        yield
    except Refused:
        raise
    except Exception as error:  # Each file format's library has errors of its own.
        if "trust_remote_code" in str(error):
            raise _needs_own_code(source) from error
        raise Refused(f"Cannot load the {part} of {source.name}: {first_line(error)}.") from error
