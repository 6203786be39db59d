"""The padded engine against plain `generate()` in file order on `mixed`, and the shapes that two jobs meet."""

import argparse
import tempfile
import time
from pathlib import Path

from common import workloads
from comparisons.speed import script
from warmbatch.formats.openai.reader import read_rows
from warmbatch.formats.text_files import open_lines
from warmbatch.models.resolve import warm_up
from warmbatch.storage.files.local import LocalFile
from warmbatch.storage.store.directory import DirectoryStore
from warmbatch_worker.checkpoints.source import Models, find_model
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.loading.quantization.calibration import run_to_end
from warmbatch_worker.worker import Worker


def time_job(worker: Worker, workload: Path, backwards: bool) -> tuple[float, set]:
    """Seconds from text to text, and the shapes of its batches."""
    generator, shapes = worker.engine.generator, set()
    generator.generate = lambda prompts, shape, hooks: (
        shapes.add(shape) or type(generator).generate(generator, prompts, shape, hooks)
    )
    with open_lines(LocalFile(workload)) as file:
        requests = [row.request for row in read_rows(file, 0, None)][:: -1 if backwards else 1]
    began = time.perf_counter()
    groups = [worker.processor.to_sequences(request, 0.0) for request in requests]
    run_to_end(worker.engine, [sequence for group in groups for sequence in group])
    tokens = sum(worker.processor.to_result(*pair).completion_tokens for pair in zip(requests, groups, strict=True))
    assert tokens == sum(request.stopping.max_tokens for request in requests)
    return time.perf_counter() - began, shapes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the public data")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workloads.main(options.data, Path(folder))
        mixed, settings = Path(folder, "mixed.jsonl"), WorkerSettings(dtype=options.dtype, engine="padded")
        worker = warm_up(Models(find_model(workloads.MODEL)), settings, DirectoryStore(Path(folder)))
        first, met = time_job(worker, mixed, backwards=False)
        print(f"The padded engine: {first:.1f} s in {len(met)} shapes, {sorted(map(tuple, met))}", flush=True)
        plain = script("peer_generate", options.dtype, mixed)["seconds"]
        second, met_again = time_job(worker, mixed, backwards=True)
    print(f"Again with the rows reversed: {second:.1f} s, {len(met_again - met)} new shapes")
    print(f"generate() in file order: {plain:.1f} s, which is {2 * plain / (first + second):.2f}x their mean")
    assert met | met_again <= set(worker.engine.shapes)


if __name__ == "__main__":
    main()
