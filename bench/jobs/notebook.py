"""What a further call of `Model.run` on ten short rows costs beyond the model's own work."""

import time
from statistics import median

import pandas as pd

import warmbatch
from common.in_process import run, start
from common.workloads import MODEL
from comparisons.speed import spread

ROUNDS = 9
MAX_TOKENS = 8


def main() -> None:
    worker = start(MODEL, dtype="float32")
    whole, own = [], []
    with warmbatch.Model(MODEL, dtype="float32") as model:
        for number in range(1 + ROUNDS):
            texts = [f"Name a thing that costs {10 * number + row} euros." for row in range(10)]
            began = time.perf_counter()
            model.run(pd.DataFrame({"text": texts}), prompt="{{ text }}", max_tokens=MAX_TOKENS)
            whole.append(time.perf_counter() - began)
            usual = {"max_tokens": MAX_TOKENS, "temperature": 0}
            own.append(run(worker, [{"messages": [{"role": "user", "content": text}], **usual} for text in texts])[0])
    beyond = median(one - other for one, other in zip(whole[1:], own[1:], strict=True))
    print(f"Model.run: {spread(whole[1:])} s; the engine alone: {spread(own[1:])} s; beyond it: {beyond:.2f} s")


if __name__ == "__main__":
    main()
