"""Turns the stages' reports into one Markdown table with its notes, and into JSON."""

from collections import Counter
from dataclasses import asdict
from typing import Any, TypeVar

from gpu_timing.inputs import model_sizes
from gpu_timing.records import (
    Card,
    DeviceTest,
    Kernel,
    Note,
    Plan,
    Rates,
    Record,
    Size,
    StageTime,
    Started,
    Timing,
    Work,
)
from gpu_timing.roofline import Roofline, roofline

OURS = "warmbatch"
_TIMES = "\N{MULTIPLICATION SIGN}"
_LISTED_NOTES = 8  # Of each stage and level. The JSON has all, uncut.
_NOTE_CHARACTERS = 400
_Kind = TypeVar("_Kind")


class Report:
    def __init__(self, plan: Plan, records: list[Record], engines: list[str]) -> None:
        self._plan = plan
        self._records = records
        self._engines = engines
        self._sizes = model_sizes(plan)
        # A later report of the same thing replaces an earlier one.
        self._timings = {(each.engine, each.workload, each.size): each for each in self._all(Timing)}
        self._tests = {each.name: each.outcome for each in self._all(DeviceTest)}
        self._work = {each.workload: each for each in self._all(Work)}
        self._card = next(iter(self._all(Card)), None)
        self._rates = next(iter(self._all(Rates)), None)
        self._notes = list(dict.fromkeys(self._all(Note) + self._inconsistencies()))

    @property
    def is_success(self) -> bool:
        """Whether nothing failed, and warmbatch finished every workload. A baseline or the tests may be cut off."""
        is_unfinished = OURS in self._engines and not all(self._finished(OURS, name) for name in self._plan.workloads)
        return not is_unfinished and not any(note.level == "failure" for note in self._notes)

    def markdown(self) -> str:
        parts = [self._profile(), self._heading(), self._table(), self._footnotes(), self._listed_notes()]
        return "\n\n".join(part for part in parts if part)

    def as_json(self) -> dict[str, Any]:
        rooflines = {name: bound._asdict() for name in self._work if (bound := self._roofline(name))}
        return {
            "model": self._sizes.name,
            "seed": self._plan.seed,
            "settings": self._plan.settings,
            "card": self._card and asdict(self._card),
            "rates": self._rates and asdict(self._rates),
            "work": [asdict(each) for each in self._work.values()],
            "rooflines": rooflines,
            "engines": [asdict(each) for each in self._all(Started)],
            "timings": [asdict(each) for each in self._timings.values()],
            "device_tests": self._tests,
            "kernels": [asdict(each) for each in self._all(Kernel)],
            "notes": [asdict(each) for each in self._notes],
            "stages": [asdict(each) for each in self._all(StageTime)],
        }

    def _all(self, kind: type[_Kind]) -> list[_Kind]:
        return [record for record in self._records if isinstance(record, kind)]

    def _finished(self, engine: str, workload: str, size: Size = "full") -> Timing | None:
        timing = self._timings.get((engine, workload, size))
        return timing if timing and timing.outcome == "finished" else None

    def _roofline(self, workload: str) -> Roofline | None:
        plan = self._plan
        if not self._rates or workload not in self._work or plan.settings.get("speculate"):
            return None
        work = self._work[workload]
        return roofline(work, self._sizes, self._rates, fp8_weights=plan.has_fp8_weights, fp8_cache=plan.has_fp8_cache)

    def _inconsistencies(self) -> list[Note]:
        notes = []
        for workload, work in self._work.items():
            for engine in self._engines:
                if (timing := self._finished(engine, workload)) and timing.prompt_tokens != work.prompt_tokens:
                    text = f"{workload}: it read {timing.prompt_tokens:,} prompt tokens of {work.prompt_tokens:,}."
                    notes.append(Note(stage=engine, level="failure", text=text))
            ours = self._finished(OURS, workload)
            bound = self._roofline(workload)
            if ours and bound and ours.seconds < bound.seconds:
                text = f"{workload}: it beat the roofline, so one of the two is wrong."
                notes.append(Note(stage=OURS, level="failure", text=text))
        return notes

    def _heading(self) -> str:
        text = f"{self._sizes.name} with random weights"
        if self._card:
            versions = ", ".join(f"{library} {version}" for library, version in self._card.versions.items())
            text += f", on {self._card.name} ({versions})"
        if rates := self._rates:
            text += f". Measured: {rates.bandwidth / 1e9:,.0f} GB/s and {rates.flops / 1e12:,.2f} TFLOP/s"
            if rates.fp8_flops:
                text += f", or {rates.fp8_flops / 1e12:,.2f} in FP8"
        if self._plan.is_tiny:
            text += ". **So small a run only tries the benchmark out, and its figures mean nothing**"
        if any((note.stage, note.level) == (OURS, "warning") for note in self._notes):
            text += ". **The worker logged warnings, which are listed below**"
        return text + "."

    def _table(self) -> str:
        columns = [self._column(workload) for workload in self._plan.workloads]
        lines = [f"| | {' | '.join(self._plan.workloads)} |", "|---" * (len(columns) + 1) + "|"]
        lines += [f"| {label} | {' | '.join(cells[label] for cells in columns)} |" for label in columns[0]]
        return "\n".join(lines)

    def _column(self, workload: str) -> dict[str, str]:
        work = self._work.get(workload)
        ours = self._finished(OURS, workload)
        bound = self._roofline(workload)
        cells = {
            "Rows": f"{work.rows:,}" if work else "",
            "Prompt tokens": f"{work.prompt_tokens:,}" if work else "",
            "Tokens generated": f"{ours.tokens:,}" if ours else "",
            f"{OURS}, seconds": self._seconds(OURS, workload),
            f"{OURS}, generated tokens/s": f"{ours.tokens / ours.seconds:,.0f}" if ours else "",
            "Roofline, seconds (counted)": "",
            "**Share of the roofline**": f"**{bound.seconds / ours.seconds:.0%}**" if ours and bound else "",
        }
        if bound:
            limit = "memory" if bound.memory_seconds > bound.arithmetic_seconds else "arithmetic"
            cells["Roofline, seconds (counted)"] = f"{bound.seconds:.3g}, by {limit}"
        for engine in self._engines:
            if engine != OURS:
                cells[f"{engine}, seconds"] = self._seconds(engine, workload)
                cells[f"**Against {engine}**"] = self._ratio(engine, workload)
        return cells

    def _seconds(self, engine: str, workload: str) -> str:
        full = self._timings.get((engine, workload, "full"))
        once = self._timings.get((engine, workload, "once"))
        if full and full.outcome == "finished":
            return _outcome(full)
        cells = [f"{timing.rows:,} rows: {_outcome(timing)}" for timing in (once, full) if timing]
        return "; ".join(cells) or "not run"

    def _ratio(self, engine: str, workload: str) -> str:
        """Compare times on the same rows: the most that both finished, or else those on which they were cut off."""
        sizes: tuple[Size, ...] = ("full", "once")
        for outcome, prefix in (("finished", ""), ("cut off", "over ")):
            for size in sizes:
                ours = self._finished(OURS, workload, size)
                theirs = self._timings.get((engine, workload, size))
                if ours and theirs and theirs.outcome == outcome and theirs.seconds:
                    ratio = f"**{prefix}{theirs.seconds / ours.seconds:.2f}{_TIMES}**"
                    return ratio if size == "full" else f"{ratio} on {ours.rows:,} rows"
        return ""

    def _footnotes(self) -> str:
        lines = [f"- {each.engine}: {each.description}." for each in self._all(Started)]
        if "transformers" in self._engines and "classify" in self._plan.workloads:
            lines.append("- transformers has no constraints, so in `classify` it writes free tokens of that length.")
        if self._tests:
            counts = Counter(self._tests.values())
            lines.append(f"- Device tests: {', '.join(f'{count} {name}' for name, count in sorted(counts.items()))}.")
        stages = [
            f"{each.stage} {'cut off at ' if each.is_cut_off else ''}{each.seconds:.0f} s"
            for each in self._all(StageTime)
        ]
        lines.append(f"- Stages: {', '.join(stages)}.")
        return "\n".join(lines)

    def _listed_notes(self) -> str:
        groups: dict[str, list[str]] = {}
        # The worker's own come first, so that no library's warnings crowd out word of a fallback.
        for note in sorted(self._notes, key=lambda note: note.is_from_library):
            text = " ".join(note.text.split())[:_NOTE_CHARACTERS]
            groups.setdefault(f"**{note.level.capitalize()}, {note.stage}:**", []).append(text)
        lines = []
        for label, texts in groups.items():
            lines += [f"- {label} {text}" for text in texts[:_LISTED_NOTES]]
            if len(texts) > _LISTED_NOTES:
                lines.append(f"- {label} and {len(texts) - _LISTED_NOTES} more.")
        return "\n".join(lines)

    def _profile(self) -> str:
        kernels = self._all(Kernel)
        if not kernels:
            return ""
        total = sum(kernel.seconds for kernel in kernels)
        lines = [f"{each.seconds / total:6.1%} {each.calls:>9,} calls  {each.name[:90]}" for each in kernels]
        return "\n".join([f"Kernels of `{self._plan.profile}`, {total:.2f} s in all:", "", "```", *lines, "```"])


def _outcome(timing: Timing) -> str:
    if timing.outcome == "finished":
        return f"{timing.seconds:.2f}"
    return f"cut off at {timing.seconds:.0f}" if timing.seconds else timing.outcome
