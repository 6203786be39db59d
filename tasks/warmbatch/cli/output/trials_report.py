"""Shows how the engines did on a sample: on the terminal, and as the report of `verify`."""

from collections.abc import Iterator

from warmbatch.cli.output.terminal import print_result, print_table, printable
from warmbatch.comparison.verification import Verification
from warmbatch.models.engine_records import Trial
from warmbatch.wording import row_count

_GIB = 2**30
_HEADINGS = (
    "Engine",
    "Self-check",
    "Rows failed",
    "Seconds",
    "Tokens/s",
    "Start-up s",
    "Peak GiB",
    "Late compilations",
    "CPU fallbacks",
)
_WITHOUT_FIGURES = {"skipped": "skipped", "wrong": "FAILED", "failed": "did not finish"}


def show_trials(trials: list[Trial]) -> None:
    print_table([_HEADINGS, *map(_cells, trials)])
    for remark in _remarks(trials):
        print_result(remark)


def verdict(found: Verification) -> str:
    if not found.is_complete:
        return "This report is not complete: the command is still running, or was stopped."
    winner = f"The winner is {found.winner}: {found.winner.flags}." if found.winner else "No engine answered a row."
    return f"{'Something failed' if found.has_fault else 'No check or engine failed'}. {winner}"


def as_markdown(found: Verification) -> str:
    """Return the report. All that quotes a user's text or a library's message is in code blocks."""
    subject = [
        f"Started  {found.started_at}",
        f"Model    {found.model}",
        f"Flags    {found.flags or 'none'}",
        f"Sample   {found.sample}, {row_count(found.rows)}",
    ]
    table = [_HEADINGS, ["---"] * len(_HEADINGS), *map(_cells, found.trials)]
    sections = [
        "# warmbatch verify",
        verdict(found),
        _code_block(subject),
        "## Checks",
        _code_block([str(finding) for finding in found.findings]),
    ]
    if found.trials:
        sections += ["## Engines", "\n".join(f"| {' | '.join(row)} |" for row in table)]
    if remarks := list(_remarks(found.trials)):
        sections.append(_code_block(remarks))
    return "\n\n".join(sections) + "\n"


def _code_block(lines: list[str]) -> str:
    return "\n".join(f"    {printable(line)}" for line in lines)


def _name(trial: Trial) -> str:
    candidate = trial.candidate
    return candidate.engine if candidate.mode == "auto" else f"{candidate.engine}, {candidate.mode}"


def _cells(trial: Trial) -> list[str]:
    if (figures := trial.figures) is None:
        return [_name(trial), _WITHOUT_FIGURES[trial.state], *["-"] * (len(_HEADINGS) - 2)]
    check = figures.self_check
    return [
        _name(trial),
        f"passed ({check.difference:.1g} of {check.tolerance:.1g})" if check else "none",
        f"{figures.failed:,}",
        f"{figures.seconds:,.2f}",
        f"{figures.tokens_per_second:,.0f}",
        f"{figures.startup_seconds:,.0f}",
        f"{figures.peak_bytes / _GIB:,.1f} of {figures.total_bytes / _GIB:,.1f}",
        f"{figures.device_counts.late_compilations:,}",
        f"{sum(figures.device_counts.cpu_fallbacks.values()):,}",
    ]


def _remarks(trials: list[Trial]) -> Iterator[str]:
    """Yield what the table has no room for."""
    longest = max((trial.figures.context or 0 for trial in trials if trial.figures), default=0)
    for trial in trials:
        name = _name(trial)
        if (figures := trial.figures) is None:
            yield f"{name}: {trial.reason}"
            continue
        if figures.first_failure:
            yield f"{name}: The first row that failed is {figures.first_failure}"
        if figures.context and figures.context < longest:
            yield f"{name}: Its context is only {figures.context:,} tokens; give --max-model-len to let it compete."
        if fallbacks := figures.device_counts.cpu_fallbacks:
            yield f"{name}: The CPU ran {', '.join(f'{each} ({calls:,})' for each, calls in fallbacks.items())}."
