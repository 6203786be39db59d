"""Time OpenVINO GenAI's continuous batching on Batch files: `run_openvino.py PRECISION MODEL`."""

import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import openvino
import openvino_genai as genai
from batches import long_prefixes, serve, sorted_prompts
from transformers import AutoTokenizer

# By default it would also round its inputs and its cache to 8 bits.
PROPERTIES = {
    "float32": {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0},
    "bfloat16": {"INFERENCE_PRECISION_HINT": "bf16", "KV_CACHE_PRECISION": "bf16"},
    "int8": {},
}


def generation_config(body: dict) -> genai.GenerationConfig:
    config = genai.GenerationConfig(max_new_tokens=body["max_tokens"], ignore_eos=body["ignore_eos"])
    if body["temperature"]:
        config.do_sample = True
        config.temperature, config.top_p, config.num_return_sequences = body["temperature"], body["top_p"], body["n"]
    if constraint := body.get("structured_outputs"):
        config.structured_output_config = genai.StructuredOutputConfig(json_schema=json.dumps(constraint["json"]))
    return config


class Peer:
    def __init__(self, folder: str, precision: str) -> None:
        self._folder = folder
        self._precision = precision
        self._tokenizer = AutoTokenizer.from_pretrained(folder)

    def reset(self) -> None:
        """Only a new pipeline has an empty prefix cache."""
        scheduling = genai.SchedulerConfig()
        scheduling.enable_prefix_caching = True
        scheduling.cache_size, scheduling.max_num_seqs, scheduling.max_num_batched_tokens = 4, 256, 1024
        self._pipeline = None
        self._pipeline = genai.ContinuousBatchingPipeline(self._folder, scheduling, "CPU", PROPERTIES[self._precision])
        self._generate([([100 + row] * 8, _greedy(4)) for row in range(32)])

    def run(self, bodies: list[dict]) -> int:
        rows = sorted_prompts(self._tokenizer, bodies)
        if prefixes := long_prefixes([prompt for prompt, _ in rows]):
            self._generate([(prefix, _greedy(1)) for prefix in prefixes])
        return self._generate(rows)

    def _generate(self, rows: list[tuple[list[int], dict]]) -> int:
        prompts = [openvino.Tensor(np.array([prompt], np.int64)) for prompt, _ in rows]
        results = self._pipeline.generate(prompts, [generation_config(body) for _, body in rows])
        answers = [answer for result in results for answer in result.m_generation_ids]
        self._tokenizer.batch_decode(answers)
        return sum(map(len, answers))


def _greedy(tokens: int) -> dict:
    return {"max_tokens": tokens, "ignore_eos": True, "temperature": 0}


def main(precision: str, model: str) -> None:
    if find_spec("openvino_telemetry"):
        sys.exit("OpenVINO would send telemetry; uninstall openvino-telemetry from its environment.")
    with tempfile.TemporaryDirectory() as folder:
        export = [Path(sys.executable).with_name("optimum-cli"), "export", "openvino", "-m", model, folder]
        form = ["--task", "text-generation-with-past", "--weight-format", "int8" if precision == "int8" else "fp16"]
        subprocess.run([*export, *form], check=True, stdout=sys.stderr)
        peer = Peer(folder, precision)
        serve(genai.__version__, peer.reset, peer.run)


if __name__ == "__main__":
    main(*sys.argv[1:])
