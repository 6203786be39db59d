"""The stage that writes the model and the rows, and counts the rows' necessary work."""

import json
from pathlib import Path

from counting.models import MODELS, ModelSizes
from gpu_timing.checkpoint import write_checkpoint
from gpu_timing.records import Plan, Size
from gpu_timing.roofline import Row, count_work
from gpu_timing.rows import RowMaker
from gpu_timing.vocabulary import Vocabulary, schema_answers

_TINY = ModelSizes(
    name="A tiny Llama",
    model_type="llama",
    layers=2,
    width=64,
    mlp_width=128,
    heads=2,
    kv_heads=1,
    vocabulary=2048,
    positions=512,
)
_WARM_UP_ROWS = 8
_WARM_UP_TOKENS = 4


def model_sizes(plan: Plan) -> ModelSizes:
    return _TINY if plan.is_tiny else MODELS["llama-8b"]


def run(plan: Plan) -> None:
    sizes = model_sizes(plan)
    vocabulary = Vocabulary(sizes.vocabulary)
    write_checkpoint(Path(plan.model_folder), sizes, vocabulary)
    copies, shrink = (2, 8) if plan.is_tiny else (10, 1)
    for workload in plan.workloads:
        # Each has a maker of its own, so that its rows do not depend on which other workloads run.
        once = getattr(RowMaker(vocabulary.words, plan.seed, 1, shrink), workload)()
        full = getattr(RowMaker(vocabulary.words, plan.seed, copies, shrink), workload)()
        by_size: dict[Size, list[dict]] = {"warm-up": _warm_up_rows(once), "once": once, "full": full}
        for size, bodies in by_size.items():
            plan.rows_file(workload, size).write_text(json.dumps(bodies))
        prompts = vocabulary.prompts(full)
        rows = counted_rows(full, prompts, vocabulary)
        plan.report(count_work(workload, rows, sizes, plan.max_num_seqs, sum(map(len, prompts))))


def _warm_up_rows(bodies: list[dict]) -> list[dict]:
    return [body | {"max_tokens": _WARM_UP_TOKENS} if body["ignore_eos"] else body for body in bodies[:_WARM_UP_ROWS]]


def counted_rows(bodies: list[dict], prompts: list[list[int]], vocabulary: Vocabulary) -> list[Row]:
    """Return the rows as the roofline sees them.

    Under the schema, most tokens are forced and the others are chosen among a few. So such a row is charged no draw,
    and only the shortest text that comes before an answer's last choice, as if it were part of the prompt.
    """
    forced = min((vocabulary.encode(answer.rpartition(" ")[0]) for answer in schema_answers()), key=len)
    return [
        Row(prompt, body.get("n", 1), body["max_tokens"]) if body["ignore_eos"] else Row(prompt + forced, 1, 0)
        for body, prompt in zip(bodies, prompts, strict=True)
    ]
