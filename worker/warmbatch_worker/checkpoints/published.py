"""Makes a model of weights that were published in a store, with what they lack from the worker's own model."""

import shutil
from dataclasses import replace
from pathlib import Path

from warmbatch_worker.checkpoints.file_names import TEMPLATE_FOLDER, matches
from warmbatch_worker.checkpoints.source import ADAPTER, MODEL, SKELETON, ModelSource, model_files


def published_source(base: ModelSource, version: str, folder: Path) -> ModelSource:
    """Complete `folder`, which has the published files without their inner folders, and return it as a model.

    The result is never trusted to run code, whatever `base` is: anyone who can write to the store can publish.
    """
    (folder / ADAPTER.marker).unlink(missing_ok=True)  # Transformers would load the model that it names instead.
    (folder / TEMPLATE_FOLDER).mkdir(exist_ok=True)
    for path in list(folder.glob("*.jinja")):
        if path.name != "chat_template.jinja":
            path.rename(folder / TEMPLATE_FOLDER / path.name)
    # Tensors come alone, and a trainer may save no tokenizer.
    has_tokenizer = any(folder.glob("tokenizer*"))
    wanted = (MODEL.marker, "generation_config.json") if has_tokenizer else ("*", f"{TEMPLATE_FOLDER}/*")
    for name, path in model_files(replace(base, kind=SKELETON)).items():
        if matches(name, *wanted) and not name.endswith(".index.json") and not (folder / name).exists():
            shutil.copyfile(path, folder / name)
    return ModelSource(base.name, version, folder, trust_remote_code=False)
