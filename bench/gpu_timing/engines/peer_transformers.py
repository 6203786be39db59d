"""The stage that times transformers' continuous batching.

It drives the manager that `generate_batch` wraps, and in the same way, since that function has no deadline and takes
one `max_new_tokens` for all rows.
"""

import gc
import time
from functools import partial
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

from gpu_timing.records import Plan, Started
from gpu_timing.rounds import Result, time_workloads
from gpu_timing.vocabulary import schema_answers

ENGINE = "transformers"
# Its default of 0.9 leaves no room for the copies of the keys and values that it makes without flash attention.
_MEMORY_SHARE = 0.6
_NO_END_TOKEN = -1


def run(plan: Plan) -> None:
    tokenizer = AutoTokenizer.from_pretrained(plan.model_folder)
    model = AutoModelForCausalLM.from_pretrained(plan.model_folder, dtype=getattr(torch, plan.dtype)).to(plan.device)
    if plan.is_tiny:  # It would fill the memory with so small a model's cache.
        config = ContinuousBatchingConfig(num_blocks=128, max_batch_tokens=512)
    else:
        config = ContinuousBatchingConfig(max_memory_percent=_MEMORY_SHARE)
    model.init_continuous_batching(GenerationConfig(eos_token_id=_NO_END_TOKEN), config).destroy()
    attention = model.config._attn_implementation  # A manager chooses flash attention if that is installed.
    plan.report(Started(engine=ENGINE, description=f"{transformers.__version__} in {plan.dtype}, with {attention}"))
    time_workloads(plan, ENGINE, partial(_run_rows, model, tokenizer, config))


def _run_rows(model: Any, tokenizer: Any, config: Any, bodies: list[dict], deadline: float) -> Result:
    gc.collect()  # The last manager's cache must be gone before this one measures the free memory.
    manager = model.init_continuous_batching(_generation_config(bodies[0]), config)
    manager.warmup()  # It allocates the cache.
    manager.start()
    try:
        began = time.perf_counter()
        prompt_tokens = _add_rows(manager, tokenizer, bodies)
        expected = sum(body.get("n", 1) for body in bodies)
        answers = _collect(manager, expected, deadline)
        tokenizer.batch_decode(answers)
        seconds = time.perf_counter() - began
    finally:
        manager.stop(block=True, hard_stop=True)
        manager.destroy()
    return Result(seconds, sum(map(len, answers)), prompt_tokens, is_complete=len(answers) == expected)


def _generation_config(body: dict) -> GenerationConfig:
    if not body["temperature"]:
        return GenerationConfig(do_sample=False, eos_token_id=_NO_END_TOKEN)
    return GenerationConfig(
        do_sample=True,
        temperature=body["temperature"],
        top_p=body["top_p"],
        top_k=0,
        num_return_sequences=body["n"],
        eos_token_id=_NO_END_TOKEN,
    )


def _add_rows(manager: Any, tokenizer: Any, bodies: list[dict]) -> int:
    """Queue the rows, and return the number of prompt tokens."""
    conversations = [body["messages"] for body in bodies]
    prompts = tokenizer.apply_chat_template(conversations, add_generation_prompt=True, return_dict=False)
    # It has no constraints. A row with a schema gets as many free tokens as the shortest answer has.
    shortest = min(len(tokenizer.encode(answer)) for answer in schema_answers())
    limits = [body["max_tokens"] if body["ignore_eos"] else shortest for body in bodies]
    for prompt, limit in sorted(zip(prompts, limits, strict=True), reverse=True):  # The order of `generate_batch`.
        manager.add_request(prompt, max_new_tokens=limit)
    return sum(map(len, prompts))


def _collect(manager: Any, expected: int, deadline: float) -> list[list[int]]:
    answers = []
    while len(answers) < expected and time.monotonic() < deadline:
        output = manager.get_result(timeout=0.1)
        if output is None:
            if not manager.is_running():
                raise RuntimeError("Its thread has ended.")
        elif output.error:
            raise RuntimeError(output.error)
        elif output.is_finished():
            answers.append(output.generated_tokens)
    return answers
