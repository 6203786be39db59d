"""What to tell someone who gives one of vLLM's flags that has no namesake here."""

_REPLACEMENTS = {
    "--quantization": "--quantize",
    "-q": "--quantize",
    "--guided-json": "--json-schema",
    "--guided-regex": "--regex",
    "--guided-choice": "--choice",
    "--guided-grammar": "--grammar",
    "--lora-modules": "--adapter",
    "--enable-lora": "--adapter",
    "--speculative-config": "--speculate",
}
_ALWAYS_ON = {"--enable-prefix-caching": "prefix caching", "--enable-chunked-prefill": "chunked prefill"}


def remedy_for(flag: str, own_flags: set[str]) -> str | None:
    """Return None unless the command, which has `own_flags`, offers the same in another way."""
    if _REPLACEMENTS.get(flag) in own_flags:
        return f"use {_REPLACEMENTS[flag]}"
    if flag in _ALWAYS_ON and "--engine" in own_flags:
        return f"leave it out, since the planned engine always has {_ALWAYS_ON[flag]}"
    return None
