"""Which files belong to a model beside its weights. The same rules serve folders, the Hub and buckets."""

from fnmatch import fnmatchcase

TEMPLATE_FOLDER = "additional_chat_templates"
_MODULE_FOLDER = "[0-9]_*"  # Sentence-transformers has these, such as 1_Pooling.
INNER_FOLDERS = _MODULE_FOLDER, TEMPLATE_FOLDER

# A test holds these to every name that the tokenizers of the installed transformers read.
_TOKENIZER_FILES = (
    *("*token*.json", "vocab.*", "vocab-*.json", "*_vocab.json", "merges.txt", "bpe.codes", "dict.txt"),
    *("*.model", "*.spm", "*.tiktoken", "*.tokenizer", "tokenizer.model.*", "tekken.json"),
    *("byte_maps.json", "emoji.json", "normalizer.json", "word_pronunciation.json", "word_shape.json"),
    *("artists.json", "genres.json", "lyrics.json"),
    *("chat_template.*", f"{TEMPLATE_FOLDER}/*.jinja"),
)
# This is not every JSON or text file, because a folder may also hold a job's input or its statistics.
OTHER_FILES = (
    *("*config.json", "*.index.json", "*.py", "modules.json", "config_sentence_transformers.json"),
    *(f"{_MODULE_FOLDER}/{name}" for name in ("config.json", "model.safetensors", "pytorch_model.bin")),
    *_TOKENIZER_FILES,
)


def matches(name: str, *patterns: str) -> bool:
    """Return whether a path within the model matches any pattern. A pattern's `*` does not reach into a folder."""
    return any(name.count("/") == pattern.count("/") and fnmatchcase(name, pattern) for pattern in patterns)
