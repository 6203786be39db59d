"""Tiny quantized checkpoints, made by the libraries whose formats they have."""

import json
from contextlib import contextmanager
from statistics import median

import safetensors.torch
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams
from torch import nn
from torch.nn.functional import pad

from support.models.decoders import byte_level_tokenizer, tiny_model
from support.workers import choices, prompt_of, request

SIZES = {"hidden_size": 64, "intermediate_size": 128}
MIXTURE_SIZES = SIZES | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64, "head_dim": 16}
MIXTURE_SIZES |= {"intermediate_size_mlp": 128}
GROUP = 32
IGNORED = ["lm_head", "re:.*(gate|router)$", "re:.*(vision_tower|visual).*", "re:.*multi_modal_projector.*"]
_GROUPS = {"group_size": GROUP}
# A preset of compressed-tensors, and what is changed in the arguments of its weights and of its inputs.
SCHEMES = {
    "fp8-tensor": ("FP8", {}, {}),
    "fp8-channel": ("FP8_DYNAMIC", {}, {}),
    "fp8-block": ("FP8_BLOCK", {"block_structure": [48, GROUP]}, _GROUPS),  # The last block of outputs is not whole.
    "w8a8": ("W8A8", {}, {}),
    "w8a8-asymmetric": ("W8A8", {}, {"symmetric": False}),
    "w8a8-static": ("W8A8", {}, {"symmetric": False, "dynamic": False, "strategy": "tensor", "observer": "minmax"}),
    "w8a16": ("W8A16", {"group_size": 16}, {}),
    "w4a16": ("W4A16", _GROUPS, {}),
    "w4a16-asymmetric": ("W4A16_ASYM", _GROUPS, {}),
    "mxfp4": ("MXFP4", {}, {}),
    "mxfp4-weights": ("MXFP4A16", {}, {}),
}


def scheme_named(name, targets=("Linear",)):
    preset, weights, inputs = SCHEMES[name]
    fields = preset_name_to_scheme(preset, list(targets)).model_dump()
    fields["weights"] |= weights
    if inputs:
        fields["input_activations"] |= inputs
    return QuantizationScheme.model_validate(fields)


def quantized(*schemes, model=None):
    """Return a model that compressed-tensors rounds as it runs, with scales as llm-compressor would find them."""
    model = model or tiny_model(**SIZES)
    ranges = _input_ranges(model)
    _unstack_experts(model)
    groups = {f"group_{n}": scheme_named(each) if isinstance(each, str) else each for n, each in enumerate(schemes)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=IGNORED), show_progress=False)
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            _set_scales(layer, "weight", scheme.weights, *_weight_ranges(layer.weight, scheme.weights))
            if hasattr(layer, "input_scale"):
                _set_scales(layer, "input", scheme.input_activations, *ranges.get(layer, torch.tensor([-9.0, 9.0])))
    return model


def save_compressed(folder, *schemes, model=None, is_rounded=True):
    model = quantized(*schemes, model=model)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=None if is_rounded else "dense")
    if is_rounded:
        compressor.compress_model(model)
    _save(folder, model)
    compressor.update_config(folder)
    return folder


def _save(folder, model):
    model.save_pretrained(folder)
    if not (folder / "tokenizer.json").exists():
        byte_level_tokenizer().save_pretrained(folder)


def _unstack_experts(model):
    """Give each expert its own linear layers, as llm-compressor does. In transformers 5 the result cannot run."""
    names = ("w1", "w3", "w2") if model.config.model_type == "mixtral" else ("gate_proj", "up_proj", "down_proj")
    for mixture in [each for each in model.modules() if hasattr(getattr(each, "experts", None), "gate_up_proj")]:
        experts = nn.ModuleList()
        stacks = mixture.experts.gate_up_proj, mixture.experts.down_proj
        if model.config.model_type == "llama4_text":
            stacks = (each.mT for each in stacks)
        for gate_and_up, down in zip(*stacks, strict=True):
            experts.append(nn.ModuleDict())
            for name, weight in zip(names, (*gate_and_up.chunk(2), down), strict=True):
                experts[-1][name] = nn.Linear(weight.shape[1], len(weight), bias=False)
                experts[-1][name].weight.data = weight.clone(memory_format=torch.contiguous_format)
        mixture.experts = experts


def _input_ranges(model):
    ranges = {}

    def observe(layer, inputs):
        if inputs[0].numel():
            ranges[layer] = inputs[0].aminmax()

    hooks = [each.register_forward_pre_hook(observe) for each in model.modules() if isinstance(each, nn.Linear)]
    with torch.no_grad():
        model(torch.tensor([prompt_of(40)]))
    for hook in hooks:
        hook.remove()
    return ranges


def _weight_ranges(weight, arguments):
    if arguments.strategy == "tensor":
        return weight.aminmax()
    height, width = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
    blocks = pad(weight, (0, 0, 0, -len(weight) % height)).unflatten(1, (-1, width)).unflatten(0, (-1, height))
    return blocks.amin((1, 3)), blocks.amax((1, 3))


def _set_scales(layer, kind, arguments, lowest, highest):
    scale, zero_point = calculate_qparams(lowest.detach(), highest.detach(), arguments)
    getattr(layer, f"{kind}_scale").data = scale
    getattr(layer, f"{kind}_zero_point").data = zero_point


def save_fp8(folder, block=None, is_static=False, model=None):
    """Save a model with transformers' own FP8 quantizer. Its loader would only apply that on a GPU."""
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    model = model or tiny_model(**SIZES)
    config = transformers.FineGrainedFP8Config("static" if is_static else "dynamic", weight_block_size=block)
    quantize = FineGrainedFP8HfQuantizer(config).get_quantize_ops()
    ranges = _input_ranges(model)
    _save(folder, model)
    with stored_weights(folder) as weights:
        for key in [key for key in weights if key.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
            if "vision_tower" in key:
                continue
            weights |= quantize.convert({key: weights[key]})
            if is_static:
                largest = torch.stack(ranges[model.get_submodule(key.removesuffix(".weight"))]).abs().max()
                weights[key.replace("weight", "activation_scale")] = largest / 448
    describe(folder, config.to_dict())
    return folder


def save_mxfp4(folder):
    """Save a gpt-oss in OpenAI's layout. Transformers packs it only with kernels from the Hub, so this library does."""
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "hidden_size": 64, "intermediate_size": 96}
    tokens = {"vocab_size": 330, "eos_token_id": 1, "pad_token_id": 1}
    config = transformers.GptOssConfig(sliding_window=9, initializer_range=0.25, **sizes, **experts, **tokens)
    _save(folder, transformers.GptOssForCausalLM(config))
    scheme = scheme_named("mxfp4-weights")
    compressor = BaseCompressor.get_value_from_registry("mxfp4-pack-quantized")
    with stored_weights(folder) as weights:
        for key in [key for key in weights if key.endswith(("gate_up_proj", "down_proj"))]:
            stacked = weights.pop(key).mT
            rows = stacked.flatten(0, 1)
            scale, _ = calculate_qparams(*_weight_ranges(rows, scheme.weights), scheme.weights)
            packed = compressor.compress({"weight": rows, "weight_scale": scale}, scheme)
            weights[f"{key}_blocks"] = packed["weight_packed"].view(*stacked.shape[:2], -1, 16)
            weights[f"{key}_scales"] = packed["weight_scale"].view(*stacked.shape[:2], -1)
    describe(folder, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return folder


@contextmanager
def stored_weights(folder):
    """Yield a checkpoint's tensors, and save what the block has made of them."""
    path = folder / "model.safetensors"
    weights = safetensors.torch.load(path.read_bytes())
    yield weights
    safetensors.torch.save_file(weights, path, {"format": "pt"})


def describe(folder, fields):
    """Add the fields to a checkpoint's `quantization_config`."""
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | fields
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def library_model(folder, loader=transformers.AutoModelForCausalLM, **options):
    """Return the model as transformers and the format's library load it on a CPU, in float32."""
    model = loader.from_pretrained(folder, torch_dtype=torch.float32, attn_implementation="eager", **options)
    return model.eval()


def difference(worker, model):
    """Return by how much the worker's log-probabilities differ from the model's, in the median of some short rows.

    A last bit can tip the rounding of one activation, and move all that follows it in that row.
    """
    lengths = range(2, 9)
    answers = choices(worker, [request(length, 3, logprobs=0) for length in lengths])
    return median(row_difference(model, length, choice) for length, (choice,) in zip(lengths, answers, strict=True))


@torch.no_grad()
def row_difference(model, length, choice):
    logits = model(torch.tensor([prompt_of(length) + choice.token_ids])).logits[0, length - 1 : -1]
    theirs = logits.log_softmax(-1)[range(len(logits)), choice.token_ids]
    return (torch.tensor([each.token.logprob for each in choice.logprobs]) - theirs).abs().max().item()
