"""How a tokenizer joins a query and a document, and how a pair that is too long is cut."""

from dataclasses import dataclass
from typing import Any

from warmbatch_worker.errors import Refused


@dataclass(frozen=True, kw_only=True)
class PairFormat:
    """The special tokens around two texts."""

    before: list[int]
    between: list[int]
    after: list[int]
    # How many of them have the second token type, which the second text has too. None if all have the first.
    second_marks: int | None

    @classmethod
    def of(cls, tokenizer: Any) -> "PairFormat":
        """Learn the format from one pair."""
        pair = tokenizer("a", "b", return_special_tokens_mask=True)
        tokens = pair["input_ids"]
        own = [at for at, is_special in enumerate(pair["special_tokens_mask"]) if not is_special]
        first_length = len(tokenizer.encode("a", add_special_tokens=False))
        second_start = own[first_length]
        types = pair.get("token_type_ids") or [0] * len(tokens)
        if types != sorted(types) or types[own[first_length - 1]] or types[second_start] != types[-1] or types[-1] > 1:
            raise Refused("The model's tokenizer gives a pair's tokens types in an unusual order; use another model.")
        return cls(
            before=tokens[: own[0]],
            between=tokens[own[first_length - 1] + 1 : second_start],
            after=tokens[own[-1] + 1 :],
            second_marks=sum(types) - (len(own) - first_length) if types[-1] else None,
        )

    @property
    def marks(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def join(self, query: list[int], document: list[int]) -> tuple[list[int], int]:
        """Return the pair's tokens, and how many of the last ones have the second token type."""
        second_text = 0 if self.second_marks is None else self.second_marks + len(document)
        return [*self.before, *query, *self.between, *document, *self.after], second_text


def kept_lengths(query: int, document: int, room: int, truncated_text: str) -> tuple[int, int]:
    """Return how many tokens of each text to keep. They exceed the room if the text that may not be cut fills it."""
    if truncated_text == "query":
        return min(query, max(1, room - document)), document
    if truncated_text == "document":
        return query, min(document, max(1, room - query))
    # As transformers' `longest_first`: the shorter text keeps up to half the room, and the longer gets the rest.
    if query > document:
        document = min(document, room // 2)
        return min(query, room - document), document
    query = min(query, room // 2)
    return query, min(document, room - query)
