"""A byte-level tokenizer of invented words. Each word is one token, so a text can be given any length."""

import json
from itertools import islice, product
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from common import workloads

BEGIN, END, USER, ASSISTANT = SPECIAL = "<|begin|>", "<|end|>", "<|user|>", "<|assistant|>"
TEMPLATE_TOKENS = 4
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_SYLLABLES = [consonant + vowel for consonant in "bcdfghjklmnpqrstvwxz" for vowel in "aeiou"]


def schema_answers() -> list[str]:
    """Return every answer that the schema of `classify` allows."""
    properties = workloads.SCHEMA["properties"]
    choices = [each.get("enum", [True, False]) for each in properties.values()]
    return [json.dumps(dict(zip(properties, values, strict=True))) for values in product(*choices)]


class Vocabulary:
    def __init__(self, size: int) -> None:
        splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
        # As in a trained vocabulary, the words and the punctuation of JSON are tokens too.
        in_answers = {piece for answer in schema_answers() for piece, _ in splitter.pre_tokenize_str(answer)}
        pieces = [*SPECIAL, *sorted(in_answers.union(splitter.alphabet()))]
        spellings = islice(product(_SYLLABLES, repeat=3), size - len(pieces))
        self.words = [" " + "".join(syllables) for syllables in spellings]
        pieces += [splitter.pre_tokenize_str(word)[0][0] for word in self.words]
        # Like Llama 3's, it looks a whole word up first. Any other word becomes its bytes.
        self._tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [], ignore_merges=True))
        self._tokenizer.pre_tokenizer = splitter
        self._tokenizer.decoder = decoders.ByteLevel()
        self._tokenizer.add_special_tokens(list(SPECIAL))

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text).ids

    def prompts(self, bodies: list[dict]) -> list[list[int]]:
        """Return the tokens that the chat template makes of each row's one message."""
        texts = [f"{BEGIN}{USER}{body['messages'][0]['content']}{END}{ASSISTANT}" for body in bodies]
        return [encoding.ids for encoding in self._tokenizer.encode_batch(texts)]

    def save(self, folder: Path) -> None:
        self._tokenizer.save(str(folder / "tokenizer.json"))
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": BEGIN,
            "eos_token": END,
            "chat_template": _TEMPLATE,
        }
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
