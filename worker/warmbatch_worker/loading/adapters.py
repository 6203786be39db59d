"""Applies one PEFT adapter for all rows. The result is transformers' model, changed in place, not PEFT's wrapper."""

import logging
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from warmbatch_worker.checkpoints.model import reading
from warmbatch_worker.checkpoints.source import Models, ModelSource, adapter_config
from warmbatch_worker.config.resolved import Adaptation, ResolvedConfig
from warmbatch_worker.engines.planned.backend import CacheShape
from warmbatch_worker.errors import Refused, require
from warmbatch_worker.options import option_name

log = logging.getLogger(__name__)


def adaptation_of(models: Models, config: Any) -> Adaptation:
    """Return how the adapter for all rows acts, or refuse one that does not suit the model."""
    if not (adapter := models.adapter):
        return Adaptation()
    require("peft", "An adapter", "peft")
    described = adapter_config(adapter)
    kind = described.get("peft_type")
    length = described.get("num_virtual_tokens")
    task = described.get("task_type")
    if task not in (None, "SEQ_2_SEQ_LM" if config.is_encoder_decoder else "CAUSAL_LM"):
        raise Refused(
            f"The adapter {adapter.name} was trained for {task}; use one that generates text with this model."
        )
    if (base := described.get("base_model_name_or_path")) and base != models.main.name:
        log.info(f"The adapter names {base} as its base; it is applied to {models.main.name}.")
    if length is None:
        return Adaptation("layers" if kind == "ADAPTION_PROMPT" else "merged")
    kinds = ["PROMPT_TUNING", "P_TUNING"]
    if not config.is_encoder_decoder:
        kinds.append("PREFIX_TUNING")
    if kind not in kinds or not isinstance(length, int) or length < 1:
        raise Refused(f"The adapter {adapter.name} is a {kind} of {length} tokens; use one of {', '.join(kinds)}.")
    _check_sizes(adapter.name, described, config)
    if models.assistant:
        raise Refused(f"{option_name('assistant_model')} cannot follow a {kind} adapter; leave one out.")
    return Adaptation("prefix" if kind == "PREFIX_TUNING" else "embeddings", length)


def _check_sizes(name: str, described: dict[str, Any], config: Any) -> None:
    """Refuse an adapter of other sizes. PEFT builds virtual tokens in the adapter's, whatever the model's are."""
    sizes = {"token_dim": config.hidden_size}
    if described["peft_type"] == "PREFIX_TUNING":
        shape = CacheShape.of(config)
        sizes = {"num_layers": shape.layers, "token_dim": shape.kv_heads * shape.head_size}
    for key, size in sizes.items():
        if described.get(key) not in (None, size):
            raise Refused(
                f"Cannot load the adapter {name}: its {key} is {described[key]} and the model's is {size}; use the "
                "base that it was trained on."
            )


def tokenizer_source(models: Models) -> ModelSource:
    """Return the adapter if it has a tokenizer, since it was trained with that one, and otherwise the model."""
    adapter = models.adapter
    if adapter and adapter.folder and (adapter.folder / "tokenizer_config.json").is_file():
        return adapter
    return models.main


def adapt(model: Any, resolved: ResolvedConfig) -> Any:
    assert resolved.models.adapter
    adapter = resolved.models.adapter
    style = resolved.adaptation.style
    length = resolved.adaptation.length
    with reading(adapter, "adapter"), warnings.catch_warnings(action="ignore"), torch.no_grad():
        wrapper = wrap_with_peft(model, adapter)
        if style == "merged":
            model = wrapper.merge_and_unload(safe_merge=True)
        elif style == "embeddings":
            model.set_input_embeddings(
                _VirtualEmbedding(model.get_input_embeddings(), wrapper.get_prompt(1)[0, :length])
            )
        elif style == "prefix" and resolved.engine == "planned":
            model.learned_prefix = _LearnedPrefix(wrapper, model.config.vocab_size)
            model.set_input_embeddings(_VirtualEmbedding(model.get_input_embeddings(), None))
        elif style == "prefix":  # This is all that PEFT's own `generate()` does.
            model.prepare_inputs_for_generation = wrapper.prepare_inputs_for_generation
            model.prompt_encoder = wrapper.prompt_encoder
            model.prefix_length = length
    return model.eval().requires_grad_(False)


def wrap_with_peft(model: Any, adapter: ModelSource, may_change_embeddings: bool = True) -> Any:
    """Return PEFT's wrapper around the model. Call it inside `reading`, which explains its ValueErrors."""
    import peft

    folder = str(adapter.folder)
    saved = peft.load_peft_weights(folder, device="cpu")
    if (rows := _embedding_rows(saved)) and not may_change_embeddings:
        raise ValueError("it has embeddings of its own, which rows cannot choose; give it without NAME=")
    if rows > model.config.vocab_size:  # It added tokens.
        model.resize_token_embeddings(rows, mean_resizing=False)
    config = peft.PeftConfig.from_pretrained(folder)
    config.base_model_name_or_path = None  # Else PEFT looks it up, and it may have been on another machine.
    wrapper = peft.PeftModel.from_pretrained(model, folder, config=config, torch_device="cpu")
    # PEFT leaves a layer as it is if its weights are missing, and drops those that it has no layer for.
    wanted = peft.get_peft_model_state_dict(wrapper, save_embedding_layers=False).keys()
    extra = {key for key in saved.keys() - wanted if not _is_embedding(key)}
    if unmatched := sorted(wanted - saved.keys() | extra):
        raise ValueError(f"it and the model do not both have {unmatched[0]}; use the base that it was trained on")
    return wrapper


def _is_embedding(key: str) -> bool:
    return any(part in ("embed_tokens", "lm_head", "wte", "embed_in", "embed_out") for part in key.split("."))


def _embedding_rows(saved: dict[str, Tensor]) -> int:
    return max((len(weight) for key, weight in saved.items() if _is_embedding(key) and "lora_" not in key), default=0)


class _VirtualEmbedding(nn.Module):
    """Gives learned embeddings token ids past the vocabulary, so that they are batched and shared like any prefix."""

    def __init__(self, words: Any, learned: Tensor | None) -> None:
        super().__init__()
        self.words = words
        like = words.weight
        self.learned = nn.Buffer(like.new_zeros(1, like.shape[1]) if learned is None else learned.to(like).clone())

    @property
    def weight(self) -> Tensor:
        weight: Tensor = self.words.weight
        return weight

    def forward(self, tokens: Tensor) -> Tensor:
        beyond = tokens - len(self.weight)
        words = self.words(tokens.clamp(max=len(self.weight) - 1))
        learned = self.learned[beyond.clamp(0, len(self.learned) - 1)]
        return torch.where(beyond[..., None] < 0, words, learned.to(words.dtype))


class _LearnedPrefix(nn.Module):
    """Gives the virtual tokens their keys and values."""

    def __init__(self, wrapper: Any, vocabulary_size: int) -> None:
        super().__init__()
        config = wrapper.active_peft_config
        table = wrapper.prompt_encoder[wrapper.active_adapter].embedding.weight
        self._first_virtual_token = vocabulary_size
        self.states = nn.Buffer(table.detach().view(len(table), config.num_layers, 2, config.num_attention_heads, -1))

    def forward(self, layer: int, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return which tokens are virtual, and the keys and values that those have in that layer."""
        is_virtual = (tokens >= self._first_virtual_token)[:, None, None]
        keys, values = self.states[:, layer][(tokens - self._first_virtual_token).clamp(min=0)].unbind(1)
        return is_virtual, keys, values
