"""A dataset's README.md, whose header tells `datasets` and the hub where the splits are."""

import json
import re
from typing import Any

import yaml

from warmbatch.recipes.state.batches import Cells
from warmbatch.recipes.state.records import Run
from warmbatch.recipes.state.status import RunStatus

_SAMPLE_CHARACTERS = 600


def card(run: Run, status: RunStatus, splits: dict[str, int], rejected: int, samples: list[Cells]) -> str:
    sizes = ", ".join(f"{rows:,} in `{name}`" for name, rows in splits.items())
    scores = ", ".join(_code(step.judge.column) for step in run.recipe.steps if step.judge)
    models = [[_code(each.name), _code(each.version), f"{each.dtype} {each.variant}".strip()] for each in status.models]
    parts = [
        f"---\n{yaml.safe_dump(_header(run, splits, rejected), sort_keys=False)}---",
        f"# {run.name}",
        f"{status.accepted:,} rows: {sizes}. Made by warmbatch on {status.date} with the seed {status.seed}, as run "
        f"`{run.id}`, from {status.attempts:,} attempts and {status.tokens:,} tokens.",
        status.error and f"**This run is short of its rows.**\n\n{_block(status.error, 'text')}",
        models and "The generated columns are a model's output, which no person has checked.",
        scores and f"The scores in {scores} are model-labelled.",
        models and f"## Models\n\n{_table(['Model', 'Revision', 'Precision'], models)}",
        "## Steps",
        _table(
            ["Step", "Rows after it", "Rejected"], [[s.name, f"{s.rows:,}", f"{s.rejected:,}"] for s in status.steps]
        ),
        rejected and f"`rejected/` has the {rejected:,} rows that were left out, each with its step and reason.",
        samples and "## Sample rows",
        *(_block(json.dumps(_shortened(row), ensure_ascii=False, indent=2), "json") for row in samples),
        "## Recipe",
        _block(run.text.strip("\n"), "yaml"),
    ]
    return "\n\n".join(str(part) for part in parts if part) + "\n"


def _header(run: Run, splits: dict[str, int], rejected: int) -> dict[str, Any]:
    files = [{"split": name, "path": f"data/{name}-*.parquet"} for name, rows in splits.items() if rows]
    configs: list[dict[str, Any]] = [{"config_name": "default", "data_files": files or "data/*.parquet"}]
    configs += [{"config_name": "rejected", "data_files": "rejected/*.parquet"}] * bool(rejected)
    return {"pretty_name": run.name, "tags": ["synthetic", "warmbatch"], "configs": configs}


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _shortened(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_shortened(each) for each in value[:8]] + ["…"] * (len(value) > 8)
    return value[:_SAMPLE_CHARACTERS] + "…" if isinstance(value, str) and len(value) > _SAMPLE_CHARACTERS else value


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def _fence(text: str, least: int) -> str:
    """Longer than any in the text, so that the text cannot end it and become markup."""
    return "`" * max([least, *(len(ticks) + 1 for ticks in re.findall("`+", text))])


def _block(text: str, language: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"


def _code(text: str) -> str:
    fence, line = _fence(text, 1), " ".join(text.split())
    return f"{fence} {line} {fence}" if "`" in text else f"`{line}`"
