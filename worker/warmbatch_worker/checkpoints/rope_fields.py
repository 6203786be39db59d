"""Lets transformers 4 read the rotary embeddings of a model that transformers 5 has saved.

Transformers 5 keeps them in `rope_parameters`. Transformers 4 would ignore that field and take its defaults, so the
model would answer wrongly, and no check against its own forward pass could tell.
"""

from typing import Any

import transformers

_IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")


def fill_in_rope_fields(config: Any) -> None:
    """Give the configuration, and its text model's, the fields that the installed transformers reads."""
    if not _IS_TRANSFORMERS_4:
        return
    for each in (config, config.get_text_config()):
        if parameters := getattr(each, "rope_parameters", None):
            each.update(_older_fields(parameters))


def _older_fields(parameters: dict[str, Any]) -> dict[str, Any]:
    """Gemma 3 and ModernBERT have parameters for each type of layer, and had names of their own for those."""
    by_layer_type = "full_attention" in parameters or "sliding_attention" in parameters
    scaling = dict((parameters.get("full_attention") or {}) if by_layer_type else parameters)
    fields = {name: scaling.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in scaling}
    fields["rope_scaling"] = scaling if scaling and scaling != {"rope_type": "default"} else None
    if by_layer_type and "rope_theta" in fields:
        fields["global_rope_theta"] = fields["rope_theta"]
    if sliding := parameters.get("sliding_attention"):
        fields |= dict.fromkeys(("rope_local_base_freq", "local_rope_theta"), sliding["rope_theta"])
    return fields
