"""Compiled graphs, which the bridge calls recipes. It keeps them in memory, and on disk if it is given a folder."""

import hashlib
from pathlib import Path

from habana_frameworks import environment, note
from habana_frameworks.card import meter

loaded = set()
compilations = 0


def need(graph, operators):
    """Compile the graph, which any value with a stable `repr` describes, unless there is a recipe for it.

    The names of its operators are noted, so that a test which finds a late compilation shows where it came from.
    """
    global compilations
    if graph in loaded:
        return
    loaded.add(graph)
    folder = environment.get("PT_HPU_RECIPE_CACHE_CONFIG", "").split(",")[0]
    metadata = Path(folder, hashlib.sha1(repr(graph).encode()).hexdigest() + ".metadata")
    is_new = not (folder and metadata.exists() and metadata.stat().st_size)
    note("graph", compiled=is_new, operators=" ".join(dict.fromkeys(operators)))
    if not is_new:
        return
    compilations += 1
    meter.add(compilations=1)
    if folder:
        metadata.parent.mkdir(parents=True, exist_ok=True)
        metadata.with_suffix(".recipe").write_text("A recipe.")
        metadata.write_text("Its metadata.")
