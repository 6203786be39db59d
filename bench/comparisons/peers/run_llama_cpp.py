"""Time llama.cpp's server in Q8_0 on Batch files, for a Llama with SmolLM2's tokenizer: `run_llama_cpp.py MODEL`."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import gguf
from batches import serve, sorted_prompts
from transformers import AutoModelForCausalLM, AutoTokenizer

SLOTS = 16
CACHE_TOKENS = SLOTS * 8192  # With one cache for all slots, every token would be scored against all of them.


def write_gguf(name: str, tokenizer: Any, path: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(name)
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(config.vocab_size))))
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        values = parameter.detach().float().numpy()
        if "q_proj" in key or "k_proj" in key:  # It rotates neighbours, where transformers rotates a head's halves.
            values = values.reshape(-1, 2, config.head_dim // 2, config.hidden_size).swapaxes(1, 2)
            values = values.reshape(parameter.shape)
        kind = gguf.GGMLQuantizationType.Q8_0 if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(key, [".weight"]), gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Server:
    def __init__(self, path: Path, tokenizer: Any) -> None:
        self._path = path
        self._tokenizer = tokenizer
        self._process: subprocess.Popen | None = None

    def restart(self) -> None:
        self.stop()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        flags = {"-m": self._path, "--host": "127.0.0.1", "--port": self._port, "-np": SLOTS, "-c": CACHE_TOKENS}
        flags |= {"-t": len(os.sched_getaffinity(0)), "--threads-http": SLOTS + 2}
        command = [
            "llama-server",
            "--offline",
            "--no-kv-unified",
            *(str(word) for pair in flags.items() for word in pair),
        ]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while self._process.poll() is None:
            with suppress(ConnectionError, KeyError):
                self._complete([100] * 8, {"max_tokens": 4, "ignore_eos": True, "temperature": 0})
                return
            time.sleep(0.2)
        sys.exit(f"This command failed: {' '.join(command)}")

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def run(self, bodies: list[dict]) -> int:
        rows = sorted_prompts(self._tokenizer, bodies)
        with ThreadPoolExecutor(SLOTS) as threads:
            return sum(threads.map(lambda row: self._complete(*row), rows))

    def _complete(self, prompt: list[int], body: dict) -> int:
        request = {key: body[key] for key in ("temperature", "top_p", "ignore_eos") if key in body}
        request |= {"prompt": prompt, "n_predict": body["max_tokens"], "n_cmpl": body.get("n", 1)}
        # Its default chain of samplers would sort the vocabulary even for a greedy token.
        if body["temperature"]:
            request["samplers"] = ["temperature", "top_p"]
        else:
            request |= {"samplers": ["top_k"], "top_k": 1}
        if constraint := body.get("structured_outputs"):
            request["json_schema"] = constraint["json"]
        connection = HTTPConnection("127.0.0.1", self._port)
        connection.request("POST", "/completion", json.dumps(request))
        reply = json.load(connection.getresponse())
        connection.close()
        return sum(each["tokens_predicted"] for each in (reply if isinstance(reply, list) else [reply]))


def main(model: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(model)
    version = subprocess.run(["llama-server", "--version"], capture_output=True, text=True, check=True).stderr
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model, tokenizer, path := Path(folder, "model.gguf"))
        server = Server(path, tokenizer)
        try:
            serve(next(line for line in version.splitlines() if "version" in line), server.restart, server.run)
        finally:
            server.stop()


if __name__ == "__main__":
    main(sys.argv[1])
