"""Tiny adapters and 4-bit checkpoints, made by the libraries themselves."""

import json
import shutil

import peft
import safetensors.torch
import torch

from support.models.decoders import byte_level_tokenizer, save_model, tiny_model
from support.workers import prompt_of, stock_tokens

ROWS = [(1, 5), (7, 12), (30, 3), (63, 9), (65, 14), (140, 8)]
KINDS = {
    "lora": lambda task: peft.LoraConfig(r=4, target_modules="all-linear", task_type=task),
    "ia3": lambda task: peft.IA3Config(task_type=task),
    "prompt": lambda task: peft.PromptTuningConfig(num_virtual_tokens=5, task_type=task),
    "p-tuning": lambda task: peft.PromptEncoderConfig(num_virtual_tokens=6, encoder_hidden_size=16, task_type=task),
    "prefix": lambda task: peft.PrefixTuningConfig(num_virtual_tokens=7, task_type=task),
    "adaption": lambda task: peft.AdaptionPromptConfig(adapter_len=4, adapter_layers=2, task_type=task),
}
WIDE = {"hidden_size": 64, "intermediate_size": 128}  # Whole groups of 32.


def save_adapter(folder, kind, variant="llama", base=None, **options):
    """Save an adapter, have PEFT read it back, and return PEFT's own greedy tokens for each of `ROWS` alone."""
    model = tiny_model(variant, **options)
    is_seq2seq = model.config.is_encoder_decoder
    trained = peft.get_peft_model(model, KINDS[kind]("SEQ_2_SEQ_LM" if is_seq2seq else "CAUSAL_LM"))
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, trained.parameters()):
            parameter += 0.3 * torch.randn_like(parameter)
    trained.active_peft_config.base_model_name_or_path = base and str(base)
    trained.save_pretrained(folder, save_embedding_layers=False)
    loaded = peft.PeftModel.from_pretrained(tiny_model(variant, **options), folder).eval()
    answers = []
    for length, limit in ROWS:
        prompt = torch.tensor([prompt_of(length)])
        sequence = loaded.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=limit)
        answers.append(sequence[0, 1 if is_seq2seq else length :].tolist())
    return answers


def save_four_bit(folder):
    """Save the original, Neural Compressor's two layouts and a GPTQ checkpoint, and return the quantized model."""
    from neural_compressor.torch.quantization import RTNConfig, convert, prepare

    save_model(folder / "original", **WIDE)
    model = convert(prepare(tiny_model(**WIDE), RTNConfig(bits=4, group_size=32, use_sym=False)))
    model.save(str(folder / "inc"))
    model.save(str(folder / "hub"), format="huggingface")
    byte_level_tokenizer().save_pretrained(folder / "hub")

    # As the GPTQ libraries write it: with each input's group, and without Neural Compressor's extras.
    gptq = shutil.copytree(folder / "hub", folder / "gptq", ignore=shutil.ignore_patterns("quantize_config.json"))
    weights = safetensors.torch.load_file(folder / "hub/model.safetensors")
    for name in [name for name in weights if name.endswith(".qweight")]:
        weights[name.replace("qweight", "g_idx")] = torch.arange(8 * len(weights[name]), dtype=torch.int32) // 32
    kept = {name: weight for name, weight in weights.items() if not name.endswith(("bias", "scale_bf16_to_fp8"))}
    safetensors.torch.save_file(kept, gptq / "model.safetensors", {"format": "pt"})
    config = json.loads((gptq / "config.json").read_text())
    config["quantization_config"]["damp_percent"] = 0.1
    (gptq / "config.json").write_text(json.dumps(config))
    return model


def save_loras(folder, variant="llama"):
    """Save three LoRA adapters of different ranks, scales and layers, and return their folders by name."""
    shapes = {
        "all": {"r": 4, "target_modules": "all-linear"},
        "some": {"r": 19, "lora_alpha": 5, "use_rslora": True, "target_modules": r".*\.1\..*(v_proj|o_proj|c_attn)"},
        "tall": {"r": 2, "target_modules": r".*(q_proj|qkv_proj|o_proj|c_proj)", "rank_pattern": {"o_proj": 70}},
    }
    for seed, (name, shape) in enumerate(shapes.items()):
        trained = peft.get_peft_model(tiny_model(variant), peft.LoraConfig(task_type="CAUSAL_LM", **shape))
        torch.manual_seed(seed)
        with torch.no_grad():
            for parameter in filter(lambda each: each.requires_grad, trained.parameters()):
                parameter += 0.3 * torch.randn_like(parameter)
        trained.save_pretrained(folder / name, save_embedding_layers=False)
    return {name: folder / name for name in shapes}


def peft_tokens(adapter, rows, variant="llama"):
    model = tiny_model(variant)
    return stock_tokens(
        peft.PeftModel.from_pretrained(model, adapter).eval().get_base_model() if adapter else model, rows
    )
