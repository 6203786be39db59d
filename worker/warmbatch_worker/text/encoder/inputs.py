"""From a text, or a pair of texts, to the tokens that an encoder reads."""

from functools import cache, lru_cache
from typing import Any

from jinja2 import TemplateError

from warmbatch_worker.checkpoints.embedding_layout import ChatInput, EmbeddingLayout
from warmbatch_worker.engines.base import SamplingParams, Sequence
from warmbatch_worker.errors import BadRequest, first_line
from warmbatch_worker.request import Encoding, Prompt, Request, Reranking, Sampling
from warmbatch_worker.text.control_tokens import SEPARATOR
from warmbatch_worker.text.encoder.pairs import PairFormat, kept_lengths
from warmbatch_worker.text.tokenizing import TextTokenizer, cut

Spans = list[tuple[int, int]] | None

_NO_SAMPLING = Sampling()
_COMPARED_CONTEXTS = 16  # If both texts of a pair fill the context, they are read this far to find the longer one.


class EncoderInputs:
    def __init__(self, tokenizer: Any, layout: EmbeddingLayout, context: int, vocabulary_size: int) -> None:
        self.context = context
        self._tokenizer = tokenizer
        self._text = TextTokenizer(tokenizer)
        self._layout = layout
        self._vocabulary_size = vocabulary_size
        self._pair_format = None if layout.why_not("rerank") else PairFormat.of(tokenizer)
        self._params = lru_cache(256)(self._params_after)

    def prefix(self, name: str | None = None, own: str | None = None) -> str:
        """Return the text that goes before each input. Only the model's own prompts may hold control tokens."""
        prompts = self._layout.prompts
        if name is not None and name not in prompts:
            known = f"it has {', '.join(prompts)}" if prompts else "it has none, so give the text as `prompt_prefix`"
            raise BadRequest(f"The model has no prompt named {name!r}; {known}.", "prompt_name")
        if own is not None:
            return self._escaped(own)
        return self._cased(prompts.get(name or self._layout.default_prompt or "", ""))

    def count(self, text: str, prefix: str, limit: int) -> int:
        """Return how many tokens the model reads for the text, or any number above the limit if they are more."""
        marks = 0 if self._layout.chat else len(self._text.before) + len(self._text.after)
        return marks + len(self._text.encode_end(self._with_prefix(text, prefix), limit + 1, "right", "input"))

    def has_control_tokens(self, text: str, spans: Spans) -> bool:
        """Return whether a control token is spelled out within one of the spans."""
        return any(self._text.controls.count(self._cased(text[start:end])) for start, end in spans or [])

    def sequence(self, prompt: Prompt, prefix: str, request: Request) -> Sequence:
        """Return the sequence of one text, or of token ids, which are taken as they are."""
        encoding = request.encoding
        before: list[int] = []
        after: list[int] = []
        if isinstance(prompt, str) and encoding.add_special_tokens and not self._layout.chat:
            before = self._text.before
            after = self._text.after
        room = self._room(encoding, len(before) + len(after))
        if isinstance(prompt, str):
            escaped = self._with_prefix(prompt, prefix, encoding.control_spans)
            # One token more than fits tells whether the text is cut.
            own = self._text.encode_end(escaped, room + 1, encoding.truncation_side, "input")
        else:
            assert isinstance(prompt, list)
            if max(prompt) >= self._vocabulary_size:
                raise BadRequest(f"Token ids end at {self._vocabulary_size - 1}.", "input")
            own = prompt
            prefix = ""
        is_truncated = len(own) > room
        if is_truncated and encoding.truncate_prompt_tokens is None:
            raise self._too_long("The text has", "input")
        tokens = [*before, *cut(own, room, encoding.truncation_side), *after]
        if is_truncated and isinstance(prompt, str) and self._layout.chat:  # The template's end is what is pooled.
            ending = self._text.encode(self._with_prefix(SEPARATOR, prefix).rpartition(SEPARATOR)[2])
            tokens = cut(tokens[: len(tokens) - len(ending)] + ending, room, "left")
        params = self._params(prefix, len(before), request.cache_salt)
        if len(tokens) <= params.unpooled:
            raise BadRequest("The text has no tokens; give it some words.", "input")
        return Sequence(prompt=tokens, params=params, seed=0, is_truncated=is_truncated)

    def pairs(self, request: Request, reranking: Reranking) -> list[Sequence]:
        """Return the sequence of each document with its query."""
        pair_format = self._pair_format
        assert pair_format
        encoding = request.encoding
        side = encoding.truncation_side
        room = self._room(encoding, pair_format.marks)
        prefix = self.prefix()

        @cache  # A query may serve many documents.
        def tokens_of(escaped: str, most: int | None, read: int) -> tuple[list[int], bool]:
            """Return a text's tokens within its own limit, and whether that limit has cut it."""
            tokens = self._text.encode_end(escaped, min(most or read, read) + 1, side, "documents")
            return cut(tokens, most or len(tokens), side), most is not None and len(tokens) > most

        queries = [self._with_prefix(query, prefix, reranking.query_spans) for query in reranking.queries]
        sequences = []
        for index, text in enumerate(request.prompts):
            assert isinstance(text, str)
            escaped = self._escaped(text, encoding.control_spans)
            for read in (room, _COMPARED_CONTEXTS * room):
                query, is_query_cut = tokens_of(queries[index % len(queries)], reranking.max_query_tokens, read)
                document, is_document_cut = tokens_of(escaped, reranking.max_document_tokens, read)
                if min(len(query), len(document)) <= room:
                    break
            lengths = len(query), len(document)
            if encoding.truncate_prompt_tokens is not None:
                lengths = kept_lengths(*lengths, room, reranking.truncated_text)
            if sum(lengths) > room:
                document_name = f"document {index}" if len(request.prompts) > 1 else "the document"
                if len(query) > room:
                    raise self._too_long("The query has", "query")
                raise self._too_long(f"The query and {document_name} have", "documents")
            tokens, second_text = pair_format.join(cut(query, lengths[0], side), cut(document, lengths[1], side))
            if not tokens:
                raise BadRequest("The texts have no tokens; give them some words.", "documents")
            params = SamplingParams(_NO_SAMPLING, max_tokens=0, cache_salt=request.cache_salt, second_text=second_text)
            is_truncated = is_query_cut or is_document_cut or lengths != (len(query), len(document))
            sequences.append(Sequence(prompt=tokens, params=params, seed=0, is_truncated=is_truncated))
        return sequences

    def _room(self, encoding: Encoding, marks: int) -> int:
        """Return how many tokens of text fit beside that many special tokens."""
        requested = encoding.truncate_prompt_tokens
        limit = self.context if requested is None or requested == -1 else min(requested, self.context)
        if limit <= marks:
            raise BadRequest(f"{limit} tokens leave no room for text; allow more.", "truncate_prompt_tokens")
        return limit - marks

    def _too_long(self, subject: str, field: str) -> BadRequest:
        message = (
            f"{subject} more than {self.context:,} tokens, which is all that fit; shorten the text, or cut it "
            "with --truncate COLUMN or `truncate_prompt_tokens`."
        )
        return BadRequest(message, field, "context_length_exceeded")

    def _with_prefix(self, text: str, prefix: str, spans: Spans = None) -> str:
        """Return the escaped text as the model reads it."""
        if self._layout.chat:
            return self._as_chat(self._layout.chat, prefix, self._escaped(text, spans))
        return prefix + SEPARATOR + self._escaped(text, spans)

    def _as_chat(self, chat: ChatInput, prefix: str, escaped: str) -> str:
        contents = {"system": prefix, "user": escaped} if prefix else {"user": escaped}
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if chat.has_parts else text}
            for role, text in contents.items()
        ]
        try:
            return str(self._tokenizer.apply_chat_template(messages, **chat.options | {"tokenize": False}))
        except TemplateError as error:
            raise BadRequest(f"The model's chat template failed on the text: {first_line(error)}.", "input") from None

    def _params_after(self, prefix: str, marks: int, cache_salt: str) -> SamplingParams:
        unpooled = 0
        if prefix and not self._layout.pools_prompt and not self._layout.chat:
            unpooled = marks + len(self._text.encode_end(prefix, self.context, "right", "prompt_prefix"))
        return SamplingParams(_NO_SAMPLING, max_tokens=0, unpooled=unpooled, cache_salt=cache_salt)

    def _escaped(self, text: str, spans: Spans = None) -> str:
        """Return the text in the model's case, with the control tokens outside the spans escaped."""
        if not self.has_control_tokens(text, spans):
            return self._text.controls.escape(self._cased(text))
        # A letter may be longer in lower case.
        moved = [(len(self._cased(text[:start])), len(self._cased(text[:end]))) for start, end in spans or []]
        return self._text.controls.escape_outside(self._cased(text), moved)

    def _cased(self, text: str) -> str:
        return text.lower() if self._layout.lower_case else text
