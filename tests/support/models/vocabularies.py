"""A tokenizer of each family that splits text in a way of its own, with the same control tokens."""

import string

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from support.models.decoders import SPECIAL, TEMPLATE, byte_level_tokenizer, sentencepiece_tokenizer

UNFLAGGED = ["<tool_call>", "</tool_call>", "<think>", "</think>"]  # Added, and not special, as in Qwen's.
_CHARACTERS = string.ascii_letters + string.digits + string.punctuation


def unigram_tokenizer(characters=_CHARACTERS):
    """Return one like T5's, which has no byte fallback, normalizes its text and holds special tokens as pieces."""
    words = ["▁", "▁yes", "▁no", "▁the", "▁sky", *characters]
    pieces = [*((piece, 0.0) for piece in [*SPECIAL, "<unk>"]), *((word, -1.0) for word in words)]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=3))
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return _wrapped(tokenizer)


def merging_tokenizer():
    """Return one like Gemma's: SentencePiece as BPE, with merges that lead to a special token."""
    pieces = [*SPECIAL, "<unk>", "▁", "\n", *_CHARACTERS, "<s", "▁▁"]
    merges = [("<", "s"), ("<s", ">"), ("▁", "▁")]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse()])
    return _wrapped(tokenizer)


def wordpiece_tokenizer():
    """Return one like BERT's."""
    pieces = [*SPECIAL, "<unk>", "the", "sky", *_CHARACTERS, *(f"##{character}" for character in _CHARACTERS)]
    tokenizer = Tokenizer(models.WordPiece({piece: at for at, piece in enumerate(pieces)}, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    ends = [("<s>", 0), ("</s>", 1)]
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=ends)
    return _wrapped(tokenizer)


def _wrapped(tokenizer):
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "additional_special_tokens": ["<end>"]}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE, **special)


FAMILIES = {
    "byte-level": byte_level_tokenizer,
    "sentencepiece": sentencepiece_tokenizer,
    "unigram": unigram_tokenizer,
    "merging": merging_tokenizer,
    "wordpiece": wordpiece_tokenizer,
}


def tokenizer_of(family="byte-level", template=TEMPLATE, added=UNFLAGGED):
    tokenizer = FAMILIES[family]()
    tokenizer.add_tokens([AddedToken(text, special=False, normalized=False) for text in added])
    tokenizer.chat_template = template
    return tokenizer
