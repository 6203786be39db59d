"""Prints a job's plan for people."""

from collections.abc import Iterator
from datetime import timedelta

from warmbatch.cli.output.report import failure_lines, labelled
from warmbatch.cli.output.terminal import print_result
from warmbatch.formats.row import RowTerms
from warmbatch.jobs.dry_run.time_estimate import TimeEstimate
from warmbatch.local.plan import JobPlan
from warmbatch.wording import row_count

_SHOWN_CHARACTERS = 600


def show_plan(plan: JobPlan, terms: RowTerms, store: str) -> None:
    for label, text in _lines(plan, terms, store):
        print_result(labelled(label, text))


def _lines(plan: JobPlan, terms: RowTerms, store: str) -> Iterator[tuple[str, str]]:
    rows = plan.rows
    tokens = plan.tokens
    yield "Model", f"{plan.model}, {plan.engine} engine, a context of {plan.context:,} tokens"
    truncated = f", and {rows.truncated:,} will be shortened to fit" if rows.truncated else ""
    yield "Rows", f"{rows.total:,}, of which {rows.failed:,} will fail{truncated}"
    if rows.reused:
        yield "Reused", f"{row_count(rows.reused)} of earlier runs, which the figures below leave out"
    yield from failure_lines("Will fail", plan.failures, rows.failed, terms)
    sharing = f"sharing saves {plan.prefix_saving:.1%}, so {tokens.prompt_computed:,} are computed"
    yield "Prompts", f"{tokens.prompt:,} tokens; {sharing}"
    yield "Answers", f"at most {tokens.completion_at_most:,} tokens"
    if plan.batch:
        yield "Batch", f"about {plan.batch}, the mean prompt and limit, fit on {plan.batch.device}"
    if tokens.budget:
        is_enough = tokens.prompt + tokens.completion_at_most <= tokens.budget
        yield "Budget", f"{tokens.budget:,} tokens, which {'is enough' if is_enough else 'may stop the job early'}"
    if plan.time:
        yield "Time", _time_text(plan.time)
    else:
        yield "Time", f"unknown: {store} has no history of this model; `run --limit 200` makes some"
    for example in plan.prompts:
        yield f"{terms.unit.capitalize()} {example.line}", _without_middle(example.text)


def _time_text(estimate: TimeEstimate) -> str:
    jobs = "1 earlier job" if estimate.jobs == 1 else f"{estimate.jobs} earlier jobs"
    return (
        f"about {_clock(estimate.seconds)} on one worker, at most {_clock(estimate.seconds_at_most)}, "
        f"after a start-up of {_clock(estimate.startup_seconds)}; going by {jobs} on {estimate.device}"
    )


def _without_middle(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} […] {text[-half:]}"


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
