"""Writes a Llama with random weights, about as fast as the disk takes it."""

import json
import math
import random
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy

from counting.models import ModelSizes
from gpu_timing.vocabulary import BEGIN, END, SPECIAL, Vocabulary

# A matrix goes round a pool of random values from a random start. The size is prime, so no two rows are equal.
_POOL_VALUES = 4_194_301
_LOGIT_DEVIATION = 4  # Then a few tokens have most of the probability, as they do in a trained model.
_WRITERS = 8


class _Weight(NamedTuple):
    shape: tuple[int, ...]
    deviation: float | None  # None for a norm's weight, which is all ones.

    @property
    def bytes(self) -> int:
        return 2 * math.prod(self.shape)


def write_checkpoint(folder: Path, sizes: ModelSizes, vocabulary: Vocabulary) -> None:
    """Write the checkpoint, unless the folder already has it. The configuration is written last."""
    config = sizes.hf_config() | {
        "architectures": ["LlamaForCausalLM"],
        "bos_token_id": SPECIAL.index(BEGIN),
        "eos_token_id": SPECIAL.index(END),
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000.0,
        "transformers_version": "5.0.0",  # Without it, transformers takes the tokenizer for a faulty one of Mistral's.
        "random_weights": True,  # With it, no real model's folder passes for this one.
    }
    marker = folder / "config.json"
    if marker.exists():
        if json.loads(marker.read_text()) != config:
            raise FileExistsError(f"{folder} holds another model; give an empty folder.")
        return
    folder.mkdir(parents=True, exist_ok=True)
    files = _files(sizes)
    normal = numpy.random.default_rng(0).standard_normal(_POOL_VALUES, numpy.float32)
    deviations = {weight.deviation for weights in files.values() for weight in weights.values()}
    pools = {each: _in_bfloat16(normal * each if each else numpy.ones_like(normal)) for each in deviations}
    with ThreadPoolExecutor(_WRITERS) as writers:
        list(writers.map(lambda name: _write_file(folder / name, files[name], pools), files))
    index = {
        "metadata": {"total_size": sum(weight.bytes for weights in files.values() for weight in weights.values())},
        "weight_map": {name: file for file, weights in files.items() for name in weights},
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    vocabulary.save(folder)
    marker.write_text(json.dumps(config))


def _files(sizes: ModelSizes) -> dict[str, dict[str, _Weight]]:
    """Return each file's weights. A layer adds little to its input, so that rounding errors do not grow with depth."""
    width = sizes.width
    kv_width = sizes.kv_heads * sizes.head_size
    branch = (2 * sizes.layers) ** -0.5
    norm = _Weight((width,), None)

    def linear(outputs: int, inputs: int, gain: float = 1.0) -> _Weight:
        return _Weight((outputs, inputs), gain * inputs**-0.5)

    layer = {
        "input_layernorm": norm,
        "self_attn.q_proj": linear(width, width),
        "self_attn.k_proj": linear(kv_width, width),
        "self_attn.v_proj": linear(kv_width, width),
        "self_attn.o_proj": linear(width, width, branch),
        "post_attention_layernorm": norm,
        "mlp.gate_proj": linear(sizes.mlp_width, width),
        "mlp.up_proj": linear(sizes.mlp_width, width),
        "mlp.down_proj": linear(width, sizes.mlp_width, branch),
    }
    parts = [
        {"model.embed_tokens.weight": _Weight((sizes.vocabulary, width), 0.5)},
        {"model.norm.weight": norm, "lm_head.weight": linear(sizes.vocabulary, width, _LOGIT_DEVIATION)},
    ]
    for number in range(sizes.layers):
        parts.append({f"model.layers.{number}.{name}.weight": weight for name, weight in layer.items()})
    return {f"model-{at:05}-of-{len(parts):05}.safetensors": part for at, part in enumerate(parts, 1)}


def _in_bfloat16(values: numpy.ndarray) -> numpy.ndarray:
    return (values.view(numpy.uint32) >> 16).astype("<u2")


def _write_file(path: Path, weights: dict[str, _Weight], pools: dict[float | None, numpy.ndarray]) -> None:
    """Write safetensors' format directly, since its library would need each whole tensor in memory first."""
    header: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, weight in weights.items():
        header[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [offset, offset + weight.bytes]}
        offset += weight.bytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, weight in weights.items():
            start = random.Random(name).randrange(_POOL_VALUES)
            _write_values(file, pools[weight.deviation], start, math.prod(weight.shape))


def _write_values(file: BinaryIO, pool: numpy.ndarray, start: int, count: int) -> None:
    while count:
        values = pool[start : start + count]
        file.write(values.data)
        count -= len(values)
        start = 0
