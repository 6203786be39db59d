"""A vocabulary without bytes, such as T5's, in the form that llguidance needs."""

import string
from typing import Any

from warmbatch_worker.text.detokenizer import Vocabulary

_SPECIAL = b"\xff"  # llguidance's mark before a token that is no text.
# JSON's own come first, in case there are too few spare tokens for all.
_NEEDED = "}{" + string.punctuation + string.digits + string.ascii_letters + "\n\t"


class PieceVocabulary:
    """T5 has no token for `{` or `}`. Under a constraint, its spare special tokens stand in for such characters."""

    bos_token_id = None

    def __init__(self, tokenizer: Any, size: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(end_tokens, default=tokenizer.eos_token_id)
        vocabulary = Vocabulary(tokenizer)
        special = set(tokenizer.all_special_ids) | end_tokens
        self.tokens = [_SPECIAL + b"<[%d]>" % token for token in range(max(size, len(tokenizer)))]
        for token in set(range(min(size, len(tokenizer)))) - special:
            if spelled := bytes(vocabulary.partial_bytes(token) or vocabulary.piece(token).encode()):
                self.tokens[token] = spelled
        known = set(self.tokens)
        missing = [character for character in dict.fromkeys(_NEEDED) if character.encode() not in known]
        # The model has seen the unknown token wherever its texts had a brace, so that is the one that closes an object.
        in_use = {tokenizer.unk_token_id, tokenizer.pad_token_id, tokenizer.bos_token_id, *end_tokens}
        spare = [tokenizer.unk_token_id, *sorted(special - in_use)]
        spare = [token for token in spare if token is not None and token < size and token not in end_tokens]
        self.stand_ins: dict[int, str] = dict(zip(spare, missing, strict=False))
        for token, character in self.stand_ins.items():
            self.tokens[token] = character.encode()
        self._ids = {spelled: token for token, spelled in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))
        self.starts_with_space = self._spelled(tokenizer.encode("a", add_special_tokens=False)) == b" a"

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize text that a grammar forces: as the model's tokenizer does, where that spells the same text."""
        own: list[int] = self._tokenizer.encode(text.decode(), add_special_tokens=False, verbose=False)
        return own if self._spelled(own) == text else self._longest_first(text)

    def can_spell(self, text: str) -> bool:
        return self._spelled(self._longest_first(text.encode())) == text.encode()

    def _longest_first(self, text: bytes) -> list[int]:
        """Tokenize by taking the longest token each time. Stop at the first character that has no token."""
        tokens = []
        start = 0
        while start < len(text):
            ends = range(min(len(text), start + self._longest), start, -1)
            if (end := next((end for end in ends if text[start:end] in self._ids), None)) is None:
                break
            tokens.append(self._ids[text[start:end]])
            start = end
        return tokens

    def _spelled(self, tokens: list[int]) -> bytes:
        return b"".join(self.tokens[token] for token in tokens)
