"""One call of `generate()`. It is told of no end token and no sampling: our hooks choose the tokens and the end."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor

from warmbatch_worker.architectures.table import architecture_of
from warmbatch_worker.config.settings import DecodingOptions
from warmbatch_worker.engines.padded.shapes import BatchShape

Choice = Tensor | list[int]  # The scores from which `generate()` takes the next tokens, or those tokens themselves.


class Hooks(Protocol):
    """Our part in a call of `generate()`."""

    @property
    def is_done(self) -> bool: ...

    def choose(self, tokens: Tensor, logits: Tensor) -> Choice:
        """Act as the logits processor."""

    def options(self) -> dict[str, Any]:
        """Return further arguments for `generate()`."""


class HfGenerator:
    """Calls a Hugging Face model's `generate()` on a padded batch."""

    def __init__(self, model: Any, pad: int, decoding: DecodingOptions, assistant: Any) -> None:
        self.model = model
        self.assistant = assistant
        self.pad = pad
        self.decoding = decoding
        self.is_encoder_decoder: bool = model.config.is_encoder_decoder
        self.is_padded = allows_padding(decoding, model.config) and not has_own_code(model)  # That may refuse padding.
        self.prefix_length: int = getattr(model, "prefix_length", 0)  # An adapter's prefix, which is always cached.
        self.own_config = model.generation_config
        for each in filter(None, (model, assistant)):
            each.generation_config = self._plain_config(each)

    def decoding_by(self, decoding: DecodingOptions) -> "HfGenerator":
        """Return a generator for the same model with other decoding settings, and without an assistant."""
        other = copy.copy(self)
        other.decoding = decoding
        other.assistant = None
        return other

    def on_host(self) -> "HfGenerator":
        """Return a generator that runs on the host, for a model that was not placed on the device."""
        return self

    def answer_start(self, shape: BatchShape) -> int:
        """Return the column of `generate()`'s output at which the answers begin."""
        return 1 if self.is_encoder_decoder else shape.prompt

    def generate(self, prompts: list[list[int]], shape: BatchShape, hooks: Hooks) -> Tensor:
        """Pad the prompts to the shape, and return `generate()`'s output.

        Empty slots repeat the first prompt, since a row that is all padding would have nothing to attend to.
        """
        tokens = torch.full(shape[:2], self.pad)
        mask = torch.zeros(shape[:2], dtype=torch.long)
        for row, prompt in enumerate(prompts + prompts[:1] * (shape.rows - len(prompts))):
            place = slice(len(prompt)) if self.is_encoder_decoder else slice(shape.prompt - len(prompt), None)
            tokens[row, place] = torch.tensor(prompt)
            mask[row, place] = 1
        arguments = {
            "max_new_tokens": shape.answer,
            "do_sample": False,
            "use_cache": self.decoding.use_kv_cache,
            "logits_processor": transformers.LogitsProcessorList([partial(_next_scores, hooks)]),
            "stopping_criteria": transformers.StoppingCriteriaList([_Until(lambda: hooks.is_done)]),
        }
        return self._generate(tokens, mask, arguments | hooks.options())

    def merge_end_tokens(self, scores: Tensor, end_tokens: frozenset[int]) -> Tensor:
        """Return the scores with all end tokens merged into one, if the beam search knows only one."""
        return scores

    def _generate(self, tokens: Tensor, mask: Tensor, arguments: dict[str, Any]) -> Tensor:
        device = self.model.device
        sequences: Tensor = self.model.generate(
            input_ids=tokens.to(device), attention_mask=mask.to(device), **arguments
        )
        return sequences

    def _plain_config(self, model: Any, kind: Any = transformers.GenerationConfig) -> Any:
        """Return a generation config without the model's own defaults, which would override ours."""
        names = ("bos_token_id", "decoder_start_token_id", "forced_bos_token_id")
        kept = {name: getattr(model.generation_config, name, None) for name in names}
        if self.is_encoder_decoder and kept["decoder_start_token_id"] is None:
            kept["decoder_start_token_id"] = getattr(model.config, "decoder_start_token_id", None)
        return kind(pad_token_id=self.pad, **kept)


def allows_padding(decoding: DecodingOptions, config: Any) -> bool:
    """An assistant takes one row only, and padding changes a contrastive search and some models' answers."""
    return not (decoding.assistant_model or decoding.penalty_alpha or architecture_of(config).misreads_padding)


def _next_scores(hooks: Hooks, tokens: Tensor, logits: Tensor) -> Tensor:
    """Return the hooks' scores, or scores that leave each row no token but the one that they chose."""
    choice = hooks.choose(tokens, logits)
    if isinstance(choice, Tensor):
        return choice
    return torch.full_like(logits, -torch.inf).scatter(1, torch.tensor(choice)[:, None].to(logits.device), 0.0)


def has_own_code(model: Any) -> bool:
    return type(model).__module__.startswith("transformers_modules")


class _Until(transformers.StoppingCriteria):  # type: ignore[misc]
    def __init__(self, condition: Callable[[], bool]) -> None:
        self._condition = condition

    def __call__(self, tokens: Tensor, _scores: Any, needs_tensor_output: bool = True, **_: Any) -> Tensor | bool:
        """Return whether to stop, as a tensor or a boolean: optimum-habana says which it wants."""
        if not needs_tensor_output:
            return self._condition()
        return torch.full((len(tokens),), self._condition(), device=tokens.device)
