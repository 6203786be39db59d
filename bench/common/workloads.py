"""Write the reference workloads as OpenAI Batch JSONL: `workloads DATA_DIR OUT_DIR`.

DATA_DIR holds the two public data sets that docs/benchmarks.md names.
Every request without a schema sets `ignore_eos`, so each engine generates the same number of tokens.
"""

import json
import random
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REFERENCE = ("mixed", "fewshot", "samples")
LONG_DOCUMENTS = ((0, 122), (150, 117))  # Each one's first problem, and how many it has.
TOPICS = ["writing", "mathematics", "advice", "facts", "programming", "other"]
SCHEMA = {
    "type": "object",
    "properties": {"topic": {"enum": TOPICS}, "needs_input": {"type": "boolean"}, "difficulty": {"enum": [1, 2, 3]}},
    "required": ["topic", "needs_input", "difficulty"],
    "additionalProperties": False,
}


def rows(path: Path) -> list[dict]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def chat(text: str, max_tokens: int, **sampling: float) -> dict:
    messages = [{"role": "user", "content": text}]
    body = {"model": MODEL, "messages": messages, "max_tokens": max_tokens, "temperature": 0}
    return {**body, "ignore_eos": True, **sampling}


def ragged_answer(stream: random.Random) -> int:
    return min(256, max(8, int(stream.lognormvariate(4.3, 0.7))))


def mixed(data: Path) -> Iterator[dict]:
    """Unrelated instructions with ragged prompt and answer lengths."""
    lengths = random.Random(0)
    for task in rows(data / "self_instruct_seed_tasks.jsonl"):
        text = f"{task['instruction']}\n\n{task['instances'][0]['input']}".strip()
        yield chat(text, ragged_answer(lengths))


def fewshot(data: Path) -> Iterator[dict]:
    """Four six-shot templates, interleaved, each followed by its own questions."""
    problems = rows(data / "gsm8k_test_300.jsonl")
    shots = [f"Question: {p['question']}\nAnswer: {p['answer']}\n\n" for p in problems[:24]]
    templates = ["".join(shots[start : start + 6]) for start in range(0, 24, 6)]
    for index, problem in enumerate(problems[24:152]):
        yield chat(f"{templates[index % 4]}Question: {problem['question']}\nAnswer:", 64)


def samples(data: Path) -> Iterator[dict]:
    """Eight nucleus samples per question, as rejection sampling draws them."""
    for seed, problem in enumerate(rows(data / "gsm8k_test_300.jsonl")[200:224]):
        yield chat(problem["question"], 96, temperature=0.8, top_p=0.95, n=8, seed=seed)


def documents(data: Path) -> Iterator[dict]:
    """A long instruction, one of eight long documents, and one of six questions: a tree of prefixes, shuffled."""
    problems = rows(data / "gsm8k_test_300.jsonl")
    tasks = rows(data / "self_instruct_seed_tasks.jsonl")
    lead = "Answer from the document. Earlier requests were:\n" + "\n".join(task["instruction"] for task in tasks[:12])
    pairs = [(start, number) for start in range(0, 128, 16) for number in range(1, 17, 3)]
    for start, number in random.Random(0).sample(pairs, len(pairs)):
        text = "\n".join(f"{at}. {each['question']}" for at, each in enumerate(problems[start : start + 16], 1))
        yield chat(f"{lead}\n\nDocument:\n{text}\n\nWhat does problem {number} ask for?", 48)


def classify(data: Path) -> Iterator[dict]:
    """Short answers under a JSON schema. They end by themselves."""
    texts = [task["instruction"] for task in rows(data / "self_instruct_seed_tasks.jsonl")]
    texts += [problem["question"] for problem in rows(data / "gsm8k_test_300.jsonl")[:125]]
    for text in texts:
        prompt = f"Classify this request as JSON, with a topic among {', '.join(TOPICS)}.\n\n{text}"
        yield chat(prompt, 64, ignore_eos=False, structured_outputs={"json": SCHEMA})


def long(data: Path) -> Iterator[dict]:
    """Two documents of about 8,000 tokens, and four questions on each."""
    problems = rows(data / "gsm8k_test_300.jsonl")
    for start, count in LONG_DOCUMENTS:
        text = "\n".join(f"{at}. {each['question']}" for at, each in enumerate(problems[start : start + count], 1))
        for number in (3, 40, 77, 114):
            yield chat(f"Document:\n{text}\n\nWhat does problem {number} ask for?", 48)


ALL = {workload.__name__: workload for workload in (mixed, fewshot, samples, documents, classify)}
WITH_LONG = ALL | {"long": long}


def write(path: Path, bodies: Iterable[dict]) -> Path:
    route = {"method": "POST", "url": "/v1/chat/completions"}
    lines = ({"custom_id": f"{path.stem}-{at}", **route, "body": body} for at, body in enumerate(bodies))
    path.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")
    return path


def main(data: Path, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for name, workload in ALL.items():
        write(out / f"{name}.jsonl", workload(data))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2]))
