"""From token ids to text, a token at a time."""

import re
from functools import cache
from typing import Any

from warmbatch_worker.text.reasoning import ReasoningTracker

_INCOMPLETE = "\ufffd"  # What tokenizers give for part of a character.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies spell printable bytes as themselves, and the others as the characters from 256 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Vocabulary:
    def __init__(self, tokenizer: Any, stand_ins: dict[int, str] | None = None) -> None:
        """`stand_ins` gives some tokens another text than their own, in running text."""
        self._tokenizer = tokenizer
        self._stand_ins = stand_ins or {}
        # SentencePiece drops the space of a text's first word, so running text is decoded behind another word.
        self._lead: list[int] = tokenizer.encode("a", add_special_tokens=False)
        self._lead_length = len(self._decode(self._lead, False))
        self.piece = cache(lambda token, skip_special=False: self.text([token], skip_special, mid_text=True))

    def text(self, tokens: list[int], skip_special: bool, mid_text: bool) -> str:
        """Decode the tokens. `mid_text` says that they continue a text, and do not begin one."""
        if mid_text and len(tokens) == 1 and tokens[0] in self._stand_ins:
            return self._stand_ins[tokens[0]]
        if mid_text:
            return self._decode(self._lead + tokens, skip_special)[self._lead_length :]
        return self._decode(tokens, skip_special)

    def partial_bytes(self, token: int) -> list[int] | None:
        """Return a token's bytes if they are not whole characters, and otherwise None."""
        if _INCOMPLETE not in self.piece(token):
            return None
        spelling = self._tokenizer.convert_ids_to_tokens(token)
        if match := _BYTE_TOKEN.fullmatch(spelling):
            return [int(match[1], 16)]
        return [_BYTE_OF_LETTER[letter] for letter in spelling] if {*spelling} <= _BYTE_OF_LETTER.keys() else None

    def _decode(self, tokens: list[int], skip_special: bool) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False))


class IncrementalDetokenizer:
    """Decodes a text token by token. Several tokens may make up one character."""

    def __init__(self, vocabulary: Vocabulary, skip_special: bool, mid_text: bool, lead: str = "") -> None:
        """`lead` is what the first token begins with that is no part of the text."""
        self._vocabulary = vocabulary
        self._skip_special = skip_special
        self._mid_text = mid_text
        self._lead = lead
        self._settled = ""
        self._open_tokens: list[int] = []
        self._open_text = ""

    @property
    def text(self) -> str:
        return self._settled + self._open_text

    @property
    def whole_characters(self) -> str:
        return self._settled + self._open_text.rstrip(_INCOMPLETE)

    def append(self, token: int) -> None:
        self._open_tokens.append(token)
        if self._mid_text and len(self._open_tokens) == 1:
            self._open_text = self._vocabulary.piece(token, self._skip_special)
        else:
            self._open_text = self._vocabulary.text(self._open_tokens, self._skip_special, self._mid_text)
        self._open_text = self._open_text.removeprefix(self._lead)
        if not self._open_text.endswith(_INCOMPLETE):
            self._lead = ""
            self._settled += self._open_text
            self._open_tokens = []
            self._open_text = ""
            self._mid_text = self._mid_text or bool(self._vocabulary.piece(token, self._skip_special))


class StopChecker:
    """Watches an answer for stop strings, which may start and end anywhere within tokens. Thinking does not count."""

    def __init__(
        self, detokenizer: IncrementalDetokenizer, stops: list[str], reasoning: ReasoningTracker | None = None
    ) -> None:
        self._detokenizer = detokenizer
        self._stops = stops
        self._reasoning = reasoning
        self.text_before = ""

    def __call__(self, token: int, may_stop: bool) -> str | None:
        """Take the next token, and return the stop string that it completes, if the answer may stop there."""
        if self._reasoning and self._reasoning.accept_token(token):
            return None
        searched = len(self._detokenizer.whole_characters)
        self._detokenizer.append(token)
        text = self._detokenizer.whole_characters
        first = len(text) - len(text.lstrip()) if self._reasoning and self._reasoning.length else 0
        starts = [(text.find(stop, max(first, searched - len(stop) + 1)), stop) for stop in self._stops]
        found = [(start, stop) for start, stop in starts if start >= 0]
        if not (found and may_stop):
            return None
        start, stop = min(found)
        self.text_before = text[:start]
        return stop
