"""How many of an encoder's layers each pipeline stage gets."""

import re
from itertools import pairwise

from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name


def parse_partition(text: str) -> tuple[int, ...]:
    """Return the counts in a text such as 4,8, or raise a `ValueError` that says what to give."""
    if not isinstance(text, str) or not re.fullmatch(r" *[1-9][0-9]* *(, *[1-9][0-9]* *)*", text):
        raise ValueError("give each stage's layers, from 1 up, in one string such as 4,8")
    return tuple(int(count) for count in text.split(","))


def stage_layers(layers: int, stages: int, partition: str | None) -> tuple[int, ...]:
    """Return each stage's number of layers. By default the first stage, which also has the embeddings, has fewest."""
    if stages > layers:
        raise Refused(f"{option_name('pipeline_parallel')} is {stages}, but the model has {layers} layers; lower it.")
    if partition is None:
        return tuple(end - start for start, end in pairwise(layers * stage // stages for stage in range(stages + 1)))
    counts = parse_partition(partition)
    if sum(counts) != layers:
        raise Refused(
            f"{option_name('layer_partition')} adds up to {sum(counts)}, but the model has {layers} layers; correct it."
        )
    return counts
