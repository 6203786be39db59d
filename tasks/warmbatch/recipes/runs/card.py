"""A dataset's README.md, whose header tells `datasets` and the Hub where the splits are."""

import json
import re
from typing import Any

import yaml

from warmbatch.recipes.definition.pipeline import recipe_of
from warmbatch.recipes.state.batches import Cells
from warmbatch.recipes.state.records import Run
from warmbatch.recipes.state.status import RunStatus
from warmbatch.recipes.steps.model.classify import Classify
from warmbatch.recipes.steps.model.judge import Judge
from warmbatch.recipes.steps.model.rerank import Rerank
from warmbatch.wording import row_count

_SAMPLE_CHARACTERS = 600
_SAMPLE_ITEMS = 8


def dataset_card(
    run: Run, status: RunStatus, *, split_rows: dict[str, int], rejected_rows: int, samples: list[Cells], file_type: str
) -> str:
    sizes = ", ".join(f"{rows:,} in `{name}`" for name, rows in split_rows.items())
    parts = [
        f"---\n{yaml.safe_dump(_header(run, split_rows, rejected_rows, file_type), sort_keys=False)}---",
        f"# {run.name}",
        f"{row_count(status.accepted)}: {sizes}. Made by warmbatch on {status.date} with the seed {status.seed}, "
        f"as run `{run.id}`, from {status.attempts:,} attempts and {status.tokens:,} tokens.",
    ]
    if status.error:
        parts += ["**This run is short of its rows.**", _block(status.error, "text")]
    if status.models:
        parts.append("The generated columns are a model's output, which no person has checked.")
    specs = recipe_of(run).steps
    if scores := [_code(step.options.column) for step in specs if isinstance(step.options, Judge)]:
        parts.append(f"The scores in {', '.join(scores)} are model-labelled.")
    if labels := [_code(step.options.into) for step in specs if isinstance(step.options, Rerank | Classify)]:
        parts.append(f"The values in {', '.join(labels)} are model-labelled.")
    if status.models:
        models = [
            [_code(model.name), _code(model.version), f"{model.dtype} {model.variant}".strip()]
            for model in status.models
        ]
        parts += ["## Models", _table(["Model", "Revision", "Precision"], models)]
    steps = [[step.name, f"{step.rows:,}", f"{step.rejected:,}"] for step in status.steps]
    parts += ["## Steps", _table(["Step", "Rows after it", "Rejected"], steps)]
    if rejected_rows:
        parts.append(f"`rejected/` has the {rejected_rows:,} rows that were left out, each with its step and reason.")
    if samples:
        parts.append("## Sample rows")
        parts += [_block(json.dumps(_shorten(row), ensure_ascii=False, indent=2), "json") for row in samples]
    parts += ["## Recipe", _block(run.text.strip("\n"), "yaml")]
    return "\n\n".join(parts) + "\n"


def _header(run: Run, split_rows: dict[str, int], rejected_rows: int, file_type: str) -> dict[str, Any]:
    files = [{"split": name, "path": f"data/{name}-*.{file_type}"} for name, rows in split_rows.items() if rows]
    configs: list[dict[str, Any]] = [{"config_name": "default", "data_files": files or f"data/*.{file_type}"}]
    if rejected_rows:
        configs.append({"config_name": "rejected", "data_files": f"rejected/*.{file_type}"})
    return {"pretty_name": run.name, "tags": ["synthetic", "warmbatch"], "configs": configs}


def _shorten(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _shorten(each) for name, each in value.items()}
    if isinstance(value, list):
        shown = [_shorten(each) for each in value[:_SAMPLE_ITEMS]]
        return [*shown, "…"] if len(value) > _SAMPLE_ITEMS else shown
    if isinstance(value, str) and len(value) > _SAMPLE_CHARACTERS:
        return value[:_SAMPLE_CHARACTERS] + "…"
    return value


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def _fence(text: str, min_length: int) -> str:
    """Return more backticks than the text has in a row, so that the text cannot end it and become markup."""
    return "`" * max([min_length, *(len(ticks) + 1 for ticks in re.findall("`+", text))])


def _block(text: str, language: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"


def _code(text: str) -> str:
    fence = _fence(text, 1)
    line = " ".join(text.split())
    return f"{fence} {line} {fence}" if "`" in text else f"`{line}`"
