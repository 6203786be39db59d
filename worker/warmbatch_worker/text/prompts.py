"""From a prompt to its token ids."""

import inspect
import json
import re
from datetime import UTC, datetime
from functools import lru_cache
from itertools import takewhile
from operator import eq
from typing import Any

from msgspec.structs import replace

from warmbatch_worker.errors import BadRequest, first_line
from warmbatch_worker.request import Chat, Encoding, Prompt, Tools
from warmbatch_worker.text.tools import in_plain_words, knows_tools

# Tokenizing megabytes takes long, and no real text has this many characters to a token.
_HOPELESS_CHARACTERS_PER_TOKEN = 200
_ALWAYS_COUNTED_CHARACTERS = 2_000_000
_CLOCK_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def field_of(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"


class PromptEncoder:
    def __init__(self, tokenizer: Any, context: int) -> None:
        self._tokenizer, self._context = tokenizer, context
        # A row's template variables share a call with these arguments, and must not be able to set them.
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, "self", "conversations", "messages", "strftime_now"} - {"documents"}

    def encode(
        self, prompt: Prompt, encoding: Encoding, room: int, today: float, tools: Tools | None = None, tail: str = ""
    ) -> list[int]:
        """`room` is how many tokens fit beside the answer. `tail` is tokenized as part of a prompt's text."""
        template = self._tokenizer.chat_template
        if isinstance(prompt, Chat) and prompt.may_be_plain and not template:
            prompt = "\n\n".join(message["content"] for message in prompt.messages)
            encoding = replace(encoding, add_special_tokens=True)
        if isinstance(prompt, Chat) and tools and not knows_tools(template):
            prompt, tools = in_plain_words(prompt, tools), None
        limit = max(1, room) if encoding.truncate_prompt_tokens == -1 else encoding.truncate_prompt_tokens
        if isinstance(prompt, list):
            return _truncate(prompt, limit, encoding, kept=0)
        text = self._apply_template(prompt, today, tools, tokenize=False) if isinstance(prompt, Chat) else prompt
        text += tail
        if not limit and len(text) > max(_ALWAYS_COUNTED_CHARACTERS, _HOPELESS_CHARACTERS_PER_TOKEN * self._context):
            message = (
                f"The prompt has {len(text):,} characters, far more than the context of {self._context:,} tokens "
                "holds; shorten it or set `truncate_prompt_tokens`."
            )
            raise BadRequest(message, field_of(prompt), "context_length_exceeded")
        # Such a tokenizer keeps control tokens inside messages as plain text, which it cannot once they are rendered.
        if isinstance(prompt, Chat) and getattr(self._tokenizer, "sanitize_control_tokens", False):
            if encoding.add_special_tokens:
                message = "This model's chat template decides the special tokens; remove `add_special_tokens`."
                raise BadRequest(message, "add_special_tokens", "unsupported_value")
            rendered = self._apply_template(prompt, today, tools, tokenize=True)
            return _truncate(rendered + self._tokenizer.encode(tail, add_special_tokens=False), limit, encoding, kept=0)
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=encoding.add_special_tokens, verbose=False)
        beginning = [self._tokenizer.bos_token_id]
        begins = encoding.add_special_tokens and tokens[:1] == beginning
        if begins and tokens[1:2] == beginning and self._tokenizer.encode("a")[:1] == beginning:
            tokens = tokens[1:]  # The text brought its own beginning token.
        return _truncate(tokens, limit, encoding, kept=int(begins))

    def with_continuation(self, prompt: Prompt, encoding: Encoding, today: float, text: str) -> tuple[list[int], int]:
        """The tokens of both, and how many are the prompt's. One that spans the seam is the continuation's."""
        own, both = (self.encode(prompt, encoding, self._context, today, tail=tail) for tail in ("", text))
        if given := sum(1 for _ in takewhile(bool, map(eq, own, both))):
            return both, given
        starts = (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id)  # Something must predict the first one.
        return [next((token for token in starts if token is not None), 0), *both], 1

    def _apply_template(self, chat: Chat, today: float, tools: Tools | None, tokenize: bool) -> Any:
        variables = chat.template_variables
        if not self._tokenizer.chat_template:
            message = "The model has no chat template; use /v1/completions, or an instruction-tuned model."
            raise BadRequest(message, "messages", "unsupported_value")
        if reserved := sorted(self._reserved & variables.keys()):
            message = f"`chat_template_kwargs` takes template variables, and `{reserved[0]}` is not one; remove it."
            raise BadRequest(message, "chat_template_kwargs")
        if "documents" in variables and "documents" not in str(self._tokenizer.chat_template):
            message = "The model's chat template has no place for `documents`; put their text in a message."
            raise BadRequest(message, "documents", "unsupported_parameter")
        if chat.reasoning_effort:
            if "reasoning_effort" not in str(self._tokenizer.chat_template):
                message = "The model's chat template has no `reasoning_effort`; use `thinking_token_budget` instead."
                raise BadRequest(message, "reasoning_effort", "unsupported_parameter")
            variables = variables | {"reasoning_effort": chat.reasoning_effort}
        if tools:
            variables = variables | {"tools": [{"type": "function", "function": each} for each in tools.functions]}
        try:
            return self._tokenizer.apply_chat_template(
                chat.messages,
                chat_template=_with_fixed_clock(self._tokenizer.get_chat_template(), today),
                tokenize=tokenize,
                return_dict=False,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                **variables,
            )
        except Exception as error:  # A template is a program, and can fail in any way on a row's data.
            message = f"The model's chat template refused the messages: {first_line(error)}."
            raise BadRequest(message, "messages") from error


@lru_cache(maxsize=64)
def _with_fixed_clock(template: str, today: float) -> str:
    """Some templates write the date, which must not change in the middle of a job. Transformers has no hook for it."""
    moment = datetime.fromtimestamp(today, UTC)
    return _CLOCK_CALL.sub(lambda call: json.dumps(moment.strftime(call[2])), template)


def _truncate(tokens: list[int], limit: int | None, encoding: Encoding, kept: int) -> list[int]:
    """The first `kept` tokens survive a cut on the left."""
    if limit is None or len(tokens) <= limit:
        return tokens
    if encoding.truncation_side == "right":
        return tokens[:limit]
    kept = min(kept, limit - 1)
    return tokens[:kept] + tokens[kept - limit :]
