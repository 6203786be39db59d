"""From escaped text to token ids: all of them, or only those at one end of a text that may be huge."""

import json
import re
import threading
from typing import Any, Literal

from tokenizers import Tokenizer

from warmbatch_worker.errors import BadRequest
from warmbatch_worker.text.control_tokens import SEPARATOR, ControlTokens, unescape

Side = Literal["left", "right"]

# Tokenizing takes over 100 bytes of memory for each character, and no real text has this many characters to a token.
_HOPELESS_CHARACTERS_PER_TOKEN = 200
_ALWAYS_COUNTED_CHARACTERS = 2_000_000
_SMALLEST_WINDOW = 8192
# A run of repeated characters is split into tokens from its start. Taking a multiple of this length out of its middle
# leaves the tokens at both ends as they are.
_PERIOD = 2**7 * 3**2 * 5 * 7
_WORD_END = re.compile(r"\S\s")


def max_characters(tokens: int) -> int:
    """Return the length of the longest text that is tokenized in search of that many tokens."""
    return max(_ALWAYS_COUNTED_CHARACTERS, _HOPELESS_CHARACTERS_PER_TOKEN * tokens)


class TextTokenizer:
    """Gives the tokens that transformers gives, except that escaped control tokens are tokenized as text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.controls = ControlTokens(tokenizer)
        self._control_ids = frozenset(self.controls.ids.values()) - {tokenizer.unk_token_id}
        self._renamed: _RenamedTokenizer | None = None
        self._renaming = threading.Lock()
        bare, marked = (tokenizer.encode("a", add_special_tokens=marks) for marks in (False, True))
        start = next(at for at in range(len(marked) + 1) if marked[at : at + len(bare)] == bare)
        # What `add_special_tokens` puts around a text.
        self.before: list[int] = marked[:start]
        self.after: list[int] = marked[start + len(bare) :]

    def encode(self, escaped: str) -> list[int]:
        """Return the text's tokens, with no special tokens around them."""
        text = unescape(escaped)
        wanted = self.controls.count(escaped)
        if len(text) == len(escaped) or self.controls.count(text) == wanted:
            tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
            # A normalizer can make a control token of other characters, such as full-width brackets.
            if sum(map(self._control_ids.__contains__, tokens)) <= wanted:
                return tokens
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            return self._encode_in_pieces(escaped)
        with self._renaming:  # It takes a moment and some memory, which most jobs are spared.
            self._renamed = self._renamed or _RenamedTokenizer(self._tokenizer.backend_tokenizer, self.controls)
        return self._renamed.encode(escaped)

    def encode_end(self, escaped: str, count: int, cut_side: Side, field: str) -> list[int]:
        """Return at most `count` tokens, cutting on that side. Only as much is tokenized as that takes."""
        size = max(_SMALLEST_WINDOW, 4 * count)
        if len(escaped) > 2 * size:
            escaped = _without_long_runs(escaped, margin=_PERIOD + 16 * count)
        previous = None
        while size <= 2 * max_characters(count):
            if len(escaped) <= 2 * size:
                return cut(self.encode(escaped), count, cut_side)
            tokens = cut(self.encode(_window(escaped, size, cut_side)), count, cut_side)
            # Tokens near the window's edge may differ from the whole text's, and then change as the window grows.
            if len(tokens) == count and tokens == previous:
                return tokens
            previous = tokens
            size = 2 * size
        message = f"{max_characters(count):,} characters of the text make fewer than {count:,} tokens; shorten it."
        raise BadRequest(message, field, "context_length_exceeded")

    def _encode_in_pieces(self, escaped: str) -> list[int]:
        """Tokenize with a tokenizer that is written in Python, which splits a text at its control tokens too."""
        tokens = []
        for at, piece in enumerate(re.split(f"({self.controls.pattern.pattern})", escaped)):
            if at % 2:
                tokens.append(self.controls.ids[piece])
                continue
            own = self._tokenizer.encode(
                unescape(piece), add_special_tokens=False, split_special_tokens=True, verbose=False
            )
            if made := self._control_ids.intersection(own):
                spelling = self._tokenizer.convert_ids_to_tokens(min(made))
                raise BadRequest(f"The text holds `{spelling}`, which this tokenizer cannot keep as text; remove it.")
            tokens += own
        return tokens


class _RenamedTokenizer:
    """A copy of a tokenizer in which control tokens have secret spellings, so that their usual ones are text."""

    def __init__(self, backend: Any, controls: ControlTokens) -> None:
        self._pattern = controls.pattern
        self._names = {spelling: f"\0{SEPARATOR[::-1]}:{token}\0" for spelling, token in controls.ids.items()}
        config = json.loads(backend.to_str()) | {"post_processor": None, "truncation": None, "padding": None}
        self._rename_pieces(config["model"])
        for token in config["added_tokens"]:
            if name := self._names.get(token["content"]):
                token.update(content=name, normalized=False, single_word=False)
        self._backend = Tokenizer.from_str(json.dumps(config))
        # Added tokens are numbered anew on loading.
        self._ids = {self._backend.token_to_id(token["content"]): token["id"] for token in config["added_tokens"]}

    def encode(self, escaped: str) -> list[int]:
        text = unescape(self._pattern.sub(lambda match: self._names[match[0]], escaped))
        return [self._ids.get(token, token) for token in self._backend.encode(text, add_special_tokens=False).ids]

    def _rename_pieces(self, model: dict[str, Any]) -> None:
        """SentencePiece vocabularies hold control tokens as pieces too, which plain text would reach."""
        names = self._names
        if isinstance(model["vocab"], list):
            model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
        else:
            model["vocab"] = {names.get(piece, piece): token for piece, token in model["vocab"].items()}
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if names.keys().isdisjoint([*pair, "".join(pair)])]
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]


def cut(tokens: list[int], count: int, side: Side) -> list[int]:
    """Return at most `count` tokens, dropping the others on that side."""
    return tokens[:count] if side == "right" else tokens[max(0, len(tokens) - count) :]


def _without_long_runs(text: str, margin: int) -> str:
    """Shorten each huge run of whitespace, or of other characters, and keep `margin` characters at both its ends."""
    least = 2 * margin + _PERIOD
    parts = []
    position = 0
    for run in re.finditer(rf"(?<!\S)\S{{{least},}}|(?<!\s)\s{{{least},}}", text):
        parts.append(text[position : run.start() + margin])
        position = run.start() + margin + (run.end() - run.start() - 2 * margin) // _PERIOD * _PERIOD
    return "".join([*parts, text[position:]])


def _window(text: str, size: int, cut_side: Side) -> str:
    """Return at least `size` characters from the end that is kept. A window on the text's end begins between words."""
    if cut_side == "right":
        return text[:size]
    latest = len(text) - size
    for reach in (2**power for power in range(8, latest.bit_length())):
        if ends := [match.start() + 1 for match in _WORD_END.finditer(text, latest - reach, latest)]:
            return text[ends[-1] :]
    return text
