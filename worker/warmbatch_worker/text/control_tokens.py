"""Keeps the spelling of a control token, such as `<|im_end|>`, from becoming that token where it is a user's text.

A user's text is *escaped*: a separator is put inside each such spelling. Escaped text can go through a chat template
like any other. The control tokens that are still whole afterwards are the template's own, and only those count.
"""

import re
import secrets
from collections.abc import Iterable
from typing import Any

# Digits pass unchanged through `tojson`, `upper` and a template's other filters. No text holds these by chance.
SEPARATOR = str(10**17 + secrets.randbelow(9 * 10**17))

_BRACKETED = re.compile(r"<\S+>|\[\S+\]")
# Added tokens that look like control tokens, and stand for ordinary text: bytes, and HTML in Gemma's vocabulary.
_ORDINARY = re.compile(
    r"<0x[0-9A-F]{2}>|</?(a|b|blockquote|body|br|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|ol|p|s|span"
    r"|strong|sub|sup|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)
_BRACKETS = "<>[]|\uff5c/"
_LONG_TEXT = 100_000
_END_OF_LONG_TEXT = 1_000


class ControlTokens:
    """A tokenizer's special tokens, and its added tokens in brackets, such as Qwen's `<tool_call>`."""

    def __init__(self, tokenizer: Any) -> None:
        special = set(tokenizer.all_special_tokens)
        self.ids: dict[str, int] = {
            token.content: token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if _is_control(token.content, token.special or token.content in special)
        }
        self.pattern = re.compile(_any_of(self.ids) if self.ids else "(?!)")
        self._openers = {spelling[0] for spelling in self.ids if not spelling[0].isalnum()}
        self._names = {spelling.strip(_BRACKETS) for spelling in self.ids} - {""}

    def count(self, text: str) -> int:
        """Return how many control tokens are spelled out in the text."""
        return len(self.pattern.findall(text))

    def escape(self, text: str) -> str:
        """Return the text with every control token in it escaped."""
        if len(text) > _LONG_TEXT and self.pattern.search(text):  # In parts, since each match takes memory.
            parts = (text[start : start + _LONG_TEXT] for start in range(0, len(text), _LONG_TEXT))
            return SEPARATOR.join(map(self._escape_part, parts))
        return self._escape_part(text)

    def escape_fragments(self, text: str) -> str:
        """Escape whatever could become a control token once a template joins it to other text, or edits it."""
        if text.strip(_BRACKETS) in self._names:  # Some templates print `<`, a key and `>`.
            text = SEPARATOR + text
        start = len(text) - _END_OF_LONG_TEXT if len(text) > _LONG_TEXT else 0
        end = text[start:]
        for opener in self._openers:
            end = end.replace(opener, opener + SEPARATOR)
        is_unchanged = len(end) == len(text) - start  # Then a huge text need not be copied.
        return self.escape(text if is_unchanged else text[:start] + end)

    def escape_outside(self, text: str, spans: Iterable[tuple[int, int]]) -> str:
        """Escape every control token that does not lie wholly within one of the spans."""
        parts = []
        position = 0
        for start, end in sorted(spans):
            start = max(start, position)
            if start > position:
                parts += [SEPARATOR, self.escape(text[position:start]), SEPARATOR]
            parts.append(text[start:end])
            position = max(start, end)
        return "".join([*parts, SEPARATOR, self.escape(text[position:])])

    def _escape_part(self, text: str) -> str:
        found = 1
        while found:  # One spelling may lie within another.
            text, found = self.pattern.subn(lambda match: match[0][0] + SEPARATOR + match[0][1:], text)
        return text


def unescape(text: str) -> str:
    return text.replace(SEPARATOR, "")


def _is_control(spelling: str, is_special: bool) -> bool:
    if len(spelling.strip()) < 2 or spelling.isdigit():  # A padding token may be `!`, which text cannot do without.
        return False
    return is_special or bool(_BRACKETED.fullmatch(spelling) and not _ORDINARY.fullmatch(spelling))


def _any_of(spellings: Iterable[str]) -> str:
    """Return a pattern for the longest of the spellings. It is a trie, since a tokenizer may have thousands."""
    rests: dict[str, list[str]] = {}
    for spelling in spellings:
        rests.setdefault(spelling[:1], []).append(spelling[1:])
    branches = [re.escape(first) + _any_of(rest) for first, rest in rests.items() if first]
    if "" in rests:
        branches.append("")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
