"""Starts real workers in this process, and asks transformers for the answers to compare theirs with."""

import json
import tempfile
from pathlib import Path

import torch

from warmbatch.models.resolve import warm_up
from warmbatch.models.worker_options import WorkerOptions
from warmbatch.storage.store.directory import DirectoryStore
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.loading.quantization.calibration import run_to_end
from warmbatch_worker.request import Reporting, Request, Sampling, Stopping

# Prompts of three shapes, and limits that end them at different steps. The longest answer takes a second batch.
ROWS = [(1, 5), (7, 12), (30, 3), (63, 9), (64, 1), (65, 14), (100, 6), (140, 8), (9, 135)]
SEARCH_ROWS = [(7, 12), (30, 12), (65, 9)]


def prompt_of(length):
    return [3 + (length * 31 + at * at * 7) % 300 for at in range(length)]


def worker_for(
    folder, assistant=None, adapter=None, trust_remote_code=False, store=None, always_check=False, **settings
):
    """Start a worker in this process. `adapter` is a folder, or a dict of folders by name."""
    adapters = [f"{k}={v}" for k, v in adapter.items()] if isinstance(adapter, dict) else adapter and [str(adapter)]
    with tempfile.TemporaryDirectory() as unused:
        named = {"assistant_model": assistant, "inc_weights": settings.pop("inc_weights", None)}
        named |= {"speculate": settings.get("speculate")}
        paths = {name: path and str(path) for name, path in named.items()}
        flags = WorkerOptions(trust_remote_code=trust_remote_code, adapter=adapters, **paths)
        chosen = WorkerSettings(**{"dtype": "float32", "max_num_seqs": 4} | settings)
        return warm_up(
            flags.find_models(str(folder)), chosen, DirectoryStore(Path(store or unused)), always_check=always_check
        )


def request(prompt, max_tokens, n=1, seed=0, logprobs=None, stopping=None, adapter="", **sampling):
    return Request(
        [prompt_of(prompt) if isinstance(prompt, int) else prompt],
        seed,
        n,
        sampling=Sampling(**{"temperature": 0.0} | sampling),
        stopping=Stopping(max_tokens, **stopping or {}),
        reporting=Reporting(logprobs, return_token_ids=True),
        adapter=adapter,
    )


def choices(worker, requests):
    """Run the requests to their end, and return each one's choices."""
    groups = [worker.processor.to_sequences(each, 0.0) for each in requests]
    sequences = [sequence for group in groups for sequence in group]
    for sequence in sequences:
        worker.engine.check(sequence)
    run_to_end(worker.engine, sequences)
    return [
        worker.processor.to_result(each, group).answers[0].choices for each, group in zip(requests, groups, strict=True)
    ]


def tokens(worker, requests):
    return [choice.token_ids for own in choices(worker, requests) for choice in own]


def stock_tokens(model, rows, **options):
    """Return the tokens that transformers' own `generate()` gives each row alone, up to its end token."""
    answers = []
    for length, limit in rows:
        prompt = torch.tensor([prompt_of(length)])
        generated = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=limit, do_sample=False, **options
        )
        for answer in generated[:, 1 if model.config.is_encoder_decoder else length :].tolist():
            answers.append(answer[: answer.index(1) + 1] if 1 in answer and "eos_token_id" not in options else answer)
    return answers


def with_own_code(folder):
    """Give a saved model a class that cannot take a batch or padding, as some repositories' cannot."""
    (folder / "own.py").write_text(
        "from transformers.models.llama.modeling_llama import LlamaForCausalLM\n"
        "class Own(LlamaForCausalLM):\n"
        "    def prepare_inputs_for_generation(self, input_ids, attention_mask=None, **others):\n"
        "        assert len(input_ids) == 1 and (attention_mask is None or attention_mask.all())\n"
        "        return super().prepare_inputs_for_generation(input_ids, attention_mask=attention_mask, **others)\n"
    )
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "own.Own"}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
