"""Time questions about pictures: `warmbatch run` against transformers' `generate()` and vLLM, in float32."""

import argparse
import base64
import io
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import PIL.Image
import PIL.ImageDraw
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from common.workloads import rows
from comparisons.peers.processes import Vllm
from comparisons.speed import spread

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MAX_TOKENS = 24
WORDS = ("OPEN", "SALE", "EXIT", "HOTEL", "STOP", "BREAD", "TAXI", "MUSEUM")  # One for each picture.
COLOURS = ("red", "blue", "green", "orange", "purple", "yellow")
QUESTIONS = (
    "Describe this picture.",
    "Which word is written in it?",
    "How many shapes are there?",
    "What colour is the circle?",
    "Is the background light or dark?",
    "Write a short caption for it.",
)


def draw_picture(word: str) -> str:
    """Return the `data:` address of a sign with that word and two shapes."""
    choices = random.Random(word)
    picture = PIL.Image.new("RGB", (1000, 250), "white")
    canvas = PIL.ImageDraw.Draw(picture)
    canvas.text((30, 60), word, fill="black", font_size=110)
    canvas.ellipse((560, 30, 750, 220), fill=choices.choice(COLOURS))
    canvas.rectangle((choices.randrange(780, 880), 40, 970, 210), fill=choices.choice(COLOURS))
    file = io.BytesIO()
    picture.save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def write_workload(path: Path, pictures: int) -> None:
    lines = []
    for word in WORDS[:pictures]:
        image = {"type": "image_url", "image_url": {"url": draw_picture(word)}}
        for number, question in enumerate(QUESTIONS):
            messages = [{"role": "user", "content": [image, {"type": "text", "text": question}]}]
            body = {"model": MODEL, "messages": messages, "max_tokens": MAX_TOKENS, "temperature": 0}
            lines.append({"custom_id": f"{word}-{number}", "url": "/v1/chat/completions", "body": body})
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def time_generate(workload: Path) -> tuple[float, list[str]]:
    """Each picture's questions are one batch, so the padding is only a few tokens."""
    processor = AutoProcessor.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    conversations = [row["body"]["messages"] for row in rows(workload)]
    answers = []
    began = time.perf_counter()
    for start in range(0, len(conversations), len(QUESTIONS)):
        inputs = processor.apply_chat_template(
            conversations[start : start + len(QUESTIONS)],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True},
        )
        tokens = model.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=False)
        answers += processor.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return time.perf_counter() - began, answers


def time_ours(workload: Path) -> tuple[float, list[str]]:
    """The time includes reading and storing the pictures."""
    with tempfile.TemporaryDirectory() as folder:
        output, stats = Path(folder, "out.jsonl"), Path(folder, "stats.json")
        flags = ["-o", output, "--stats", stats, "--dtype", "float32", "--device", "cpu"]
        subprocess.run([sys.executable, "-m", "warmbatch", "run", workload, *flags], check=True)
        seconds = json.loads(stats.read_text())["seconds"]
        answers = [row["response"]["body"]["choices"][0]["message"]["content"] for row in rows(output)]
    return seconds["prepare"] + seconds["run"], answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", type=Path, help="vLLM's environment")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--pictures", type=int, default=len(WORDS))
    options = parser.parse_args()
    vllm = options.vllm and Vllm(options.vllm, MODEL, "float32")
    seconds: dict[str, list[float]] = {"warmbatch": [], "generate()": [], **({"vLLM": []} if vllm else {})}
    with tempfile.TemporaryDirectory() as folder:
        write_workload(workload := Path(folder, "pictures.jsonl"), options.pictures)
        for _ in range(options.rounds):
            took, ours = time_ours(workload)
            seconds["warmbatch"].append(took)
            took, theirs = time_generate(workload)
            seconds["generate()"].append(took)
            if vllm:
                seconds["vLLM"].append(vllm.time(workload)["seconds"])
    for name, times in seconds.items():
        print(f"{name}: {spread(times)} s, {median(times) / median(seconds['warmbatch']):.2f} times warmbatch's")
    same = sum(one.strip() == other.strip() for one, other in zip(ours, theirs, strict=True))
    print(f"{same} of {len(ours)} answers are those of generate(). The first ones: {ours[: len(QUESTIONS)]}")


if __name__ == "__main__":
    main()
