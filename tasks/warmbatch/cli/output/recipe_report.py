"""Prints a recipe's run for people."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec

from warmbatch.cli.output.report import labelled
from warmbatch.cli.output.terminal import print_message, print_result
from warmbatch.recipes.state.status import RunStatus
from warmbatch.wording import row_count

if TYPE_CHECKING:
    from warmbatch.recipes.state.batches import Cells, RowBatch

_PREVIEW_ROWS = 3
_PREVIEW_CHARACTERS = 300


def rows_of(status: RunStatus) -> str:
    return f"{status.accepted:,}" + (f"/{status.wanted:,}" if status.wanted else "")


def run_lines(status: RunStatus) -> Iterator[str]:
    yield labelled("Run", f"{status.run} of {status.recipe}, with the seed {status.seed}")
    yield labelled("State", status.state + (f", at job {status.job}" if status.job and not status.is_final else ""))
    if status.waiting_for:
        yield labelled("Waiting for", status.waiting_for)
    yield labelled("Rows", f"{rows_of(status)}, from {status.attempts:,} attempts by round {status.rounds:,}")
    yield labelled("Tokens", f"{status.tokens:,}")
    for step in status.steps:
        why = f", {step.rejected:,} rejected; the first: {step.reason}" if step.rejected else ""
        yield labelled(step.name, f"{row_count(step.rows)}{why}")
    for text in status.notes:
        yield labelled("Note", text)
    if status.dataset:
        yield labelled("Dataset", status.dataset)


def show_run(status: RunStatus) -> None:
    for line in ("", *run_lines(status)):
        print_message(line)


class Preview:
    """Shows what each step adds to the first rows, and the first that it rejects."""

    def __init__(self) -> None:
        self._batches: dict[str, list[RowBatch]] = defaultdict(list)

    def watch(self, step: str, batch: "RowBatch") -> None:
        self._batches[step].append(batch)

    def show(self, status: RunStatus) -> None:
        from warmbatch.recipes.state.batches import RejectedRow

        before: Cells = {}
        for step in status.steps:
            print_result("")
            print_result(f"{step.name}: {row_count(step.rows)}, {step.rejected:,} rejected")
            batches = self._batches[step.name]
            rows = [row for batch in batches for row in batch.rows][:_PREVIEW_ROWS]
            for row in rows:
                new = {name: value for name, value in row.cells.items() if _is_new(name, value, before)}
                self._show(f"row {'.'.join(map(str, row.path))}", new)
            all_rejected = (msgspec.json.decode(raw, type=RejectedRow) for batch in batches for raw in batch.rejected)
            rejected_here = [rejected for rejected in all_rejected if rejected.step == step.name]
            for rejected in rejected_here[: _PREVIEW_ROWS - 1]:
                last_cell = dict(list(rejected.cells.items())[-1:])
                self._show(f"rejected, from row {rejected.attempt}", {"reason": rejected.reason} | last_cell)
            before = rows[0].cells if rows else before

    def _show(self, title: str, cells: "Cells") -> None:
        if cells:
            print_result(f"  {title}")
        for name, value in cells.items():
            text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
            if len(text) > _PREVIEW_CHARACTERS:
                text = text[:_PREVIEW_CHARACTERS] + "…"
            print_result(f"    {name}: {text}")


def _is_new(name: str, value: object, before: "Cells") -> bool:
    return name not in before or (isinstance(before[name], list) and not isinstance(value, list))
