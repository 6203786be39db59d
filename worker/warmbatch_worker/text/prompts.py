"""From a prompt to its token ids."""

from itertools import takewhile
from operator import eq
from typing import Any

from warmbatch_worker.engines.prompt_images import PromptImages
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Chat, Encoding, Prompt, Request, Tools
from warmbatch_worker.text.chat.template import ChatTemplate
from warmbatch_worker.text.control_tokens import SEPARATOR, unescape
from warmbatch_worker.text.images import ImageFacts, ImagePrompts
from warmbatch_worker.text.tokenizing import TextTokenizer, cut, max_characters


def field_of(prompt: Prompt) -> str:
    """Return the name of the request's field that holds such a prompt, for error messages."""
    return "messages" if isinstance(prompt, Chat) else "prompt"


class PromptEncoder:
    def __init__(self, tokenizer: Any, context: int, images: ImageFacts | None = None) -> None:
        self._images = ImagePrompts(images)
        self._has_processor = images is not None
        self._tokenizer = tokenizer
        self._context = context
        self._text = TextTokenizer(tokenizer)
        self.template = ChatTemplate(tokenizer, self._text.controls)

    def encode(
        self, prompt: Prompt, encoding: Encoding, room: int, today: float, tools: Tools | None = None, tail: str = ""
    ) -> list[int]:
        """Return the prompt's tokens.

        `room` is how many tokens fit beside the answer. `tail` is a user's text that follows the prompt.
        """
        limit = max(1, room) if encoding.truncate_prompt_tokens == -1 else encoding.truncate_prompt_tokens
        if isinstance(prompt, list):
            return prompt if limit is None else cut(prompt, limit, encoding.truncation_side)
        controls = self._text.controls
        adds_special_tokens = self._adds_special_tokens(prompt, encoding)
        if isinstance(prompt, str):
            spans = encoding.control_spans
            escaped = prompt if spans is None else controls.escape_outside(prompt, spans)
        elif prompt.images:
            self._images.check_takes_images()
            escaped = self._images.expand(self.template.render(prompt, tools, today), prompt.images)
        elif prompt.may_be_plain and not self.template.exists:
            escaped = controls.escape("\n\n".join(message["content"] for message in prompt.messages))
            adds_special_tokens = True
        else:
            escaped = self.template.render(prompt, tools, today)
        if tail:
            escaped += SEPARATOR + controls.escape(tail)
        before, after = (self._text.before, self._text.after) if adds_special_tokens else ([], [])
        if limit is None:
            self._check_length(escaped, field_of(prompt))
            return self._joined(before, self._text.encode(escaped), after)
        # One token more than the limit is asked for, since a beginning token of the text's own may be dropped.
        own = self._text.encode_end(escaped, limit + 1, encoding.truncation_side, field_of(prompt))
        tokens = self._joined(before, own, after)
        begins = adds_special_tokens and tokens[:1] == [self._tokenizer.bos_token_id]
        if begins and encoding.truncation_side == "left" and len(tokens) > limit > 1:
            return [tokens[0], *cut(tokens, limit - 1, "left")]
        return cut(tokens, limit, encoding.truncation_side)

    def with_continuation(self, prompt: Prompt, encoding: Encoding, today: float, text: str) -> tuple[list[int], int]:
        """Return the tokens of the prompt and the text together, and how many are the prompt's.

        A token that spans the seam counts as the continuation's.
        """
        own, both = (self.encode(prompt, encoding, self._context, today, tail=tail) for tail in ("", text))
        if given := sum(1 for _ in takewhile(bool, map(eq, own, both))):
            return both, given
        starts = (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id)  # Something must predict the first one.
        return [next((token for token in starts if token is not None), 0), *both], 1

    def images_in(self, tokens: list[int], request: Request, today: float) -> PromptImages | None:
        """Return the request's images, each with its place among the tokens that `encode` gave."""
        if not request.images:
            return None
        (chat,) = request.prompts
        assert isinstance(chat, Chat)
        short_prompt = self._text.encode(self.template.render(chat, request.tools, today))
        if self._adds_special_tokens(chat, request.encoding):
            short_prompt = self._joined(self._text.before, short_prompt, self._text.after)
        return self._images.locate(chat.images, tokens, short_prompt)

    def _adds_special_tokens(self, prompt: Prompt, encoding: Encoding) -> bool:
        """A processor adds them to a chat too, so LLaVA's template has no beginning token."""
        return encoding.add_special_tokens or (self._has_processor and isinstance(prompt, Chat))

    def _joined(self, before: list[int], own: list[int], after: list[int]) -> list[int]:
        if before and before == own[:1] == [self._tokenizer.bos_token_id]:
            return own + after  # The text brought its own beginning token.
        return before + own + after

    def _check_length(self, escaped: str, field: str) -> None:
        if (length := len(unescape(escaped))) > max_characters(self._context):
            message = (
                f"The prompt has {length:,} characters, far more than the context of {self._context:,} tokens "
                "holds; shorten it or set `truncate_prompt_tokens`."
            )
            raise BadRequest(message, field, "context_length_exceeded")
