"""`warmbatch`, except that the engine does nothing more once a row has finished. Tests then interrupt it."""

import time

from warmbatch.cli import app
from warmbatch_worker.engines.planned.engine import PlannedEngine

real_step = PlannedEngine.step


def step(engine):
    finished = real_step(engine)
    if any(len(sample.prompt) > 1 for sample in finished):  # The warm-up's prompt is one token.
        PlannedEngine.step = lambda _: time.sleep(0.01) or []
    return finished


def main():
    PlannedEngine.step = step
    app.main()
