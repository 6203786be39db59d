"""`warmbatch plan`: check and estimate a job, and generate nothing."""

import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Annotated, Any

import typer

from warmbatch.cli.exits import leave_at_once, on_signal
from warmbatch.cli.files import one_input
from warmbatch.cli.flags import fleet_options as fleet
from warmbatch.cli.flags import options
from warmbatch.cli.flags.input_flags import InputFlags, with_input_flags
from warmbatch.cli.flags.worker_flags import with_worker_flags
from warmbatch.cli.output.report import failure_lines, labelled
from warmbatch.cli.output.terminal import print_json, print_result
from warmbatch.formats.row import RowTerms
from warmbatch.jobs.create.inputs import open_input
from warmbatch.jobs.dry_run.time_estimate import estimate
from warmbatch.jobs.dry_run.token_count import forecast
from warmbatch.jobs.formats.registry import format_for_options
from warmbatch.jobs.records import TokenLimits
from warmbatch.models.resolve import check_worker_extra
from warmbatch.models.worker_options import WorkerOptions
from warmbatch.notes import collecting_notes
from warmbatch.storage.addresses import unchecked_store_at
from warmbatch_worker.errors import Refused, store_errors_refused
from warmbatch_worker.startup.dry_run import Rehearsal

_SHOWN_CHARACTERS = 600


@with_input_flags
@with_worker_flags
def plan(
    input: options.Input = None,
    *,
    input_file: options.InputFile = None,
    model: options.Model = None,
    asked: InputFlags,
    json: fleet.Json = False,
    output: Annotated[
        str | None, typer.Option("-o", "--output", metavar="FILE", help="Only to find `run`'s store.")
    ] = None,
    store: Annotated[
        str | None, typer.Option(metavar="PLACE", help="With earlier jobs; .warmbatch/ by default.")
    ] = None,
    flags: WorkerOptions,
    config: options.Config = None,
) -> None:
    """Check an input, count its tokens and estimate its time. It loads no weights and writes nothing."""
    check_worker_extra()
    wishes = asked.options(flags.adapter_names)
    if wishes.reuse:
        raise Refused("`plan` counts every row; leave out --reuse.")
    beside = format_for_options(wishes).output_at(output).place.beside(".warmbatch") if output else ".warmbatch"
    storage = unchecked_store_at(store or beside)
    address = one_input(input, input_file)
    with on_signal(leave_at_once), collecting_notes() as notes, open_input(address, wishes, model) as source:
        rehearsal = Rehearsal(flags.find_models(source.model), flags.settings(source.task))
        rows, limits = source.rows(0), TokenLimits(wishes.max_tokens)
        found = forecast(
            rows, source.prompt_spec, limits, rehearsal.codec, rehearsal.check, rehearsal.engine, time.time()
        )
    with store_errors_refused():
        timing = estimate(storage, source.model, rehearsal.engine, flags.dtype, found)
    report = {
        "model": source.model,
        "engine": rehearsal.engine,
        "context": rehearsal.context,
        "rows": {"total": found.rows, "failed": found.failures.totals.failed, "truncated": found.truncated},
        "failures": sorted(found.failures.causes, key=lambda cause: -cause.rows),
        "tokens": {
            "prompt": found.prompt_tokens,
            "prompt_computed": found.computed_tokens,
            "completion_at_most": found.most_output_tokens,
            "budget": wishes.token_budget,
        },
        "prefix_saving": round(1 - found.computed_tokens / found.unshared_tokens, 4) if found.unshared_tokens else 0.0,
        "prompts": [{"line": line, "text": rehearsal.text_of(tokens)} for line, tokens in found.examples],
        "notes": notes,
        "time": timing and timing._asdict(),
    }
    if json:
        print_json(report)
        return
    for label, text in _lines(report, source.format.row_terms, str(storage)):
        print_result(labelled(label, text))


def _lines(report: dict[str, Any], terms: RowTerms, store: str) -> Iterator[tuple[str, str]]:
    rows, tokens = report["rows"], report["tokens"]
    yield "Model", f"{report['model']}, {report['engine']} engine, a context of {report['context']:,} tokens"
    shortened = f", and {rows['truncated']:,} will be shortened to fit" if rows["truncated"] else ""
    yield "Rows", f"{rows['total']:,}, of which {rows['failed']:,} will fail{shortened}"
    yield from failure_lines("Will fail", report["failures"], rows["failed"], terms)
    sharing = f"sharing saves {report['prefix_saving']:.1%}, so {tokens['prompt_computed']:,} are computed"
    yield "Prompts", f"{tokens['prompt']:,} tokens; {sharing}"
    yield "Answers", f"at most {tokens['completion_at_most']:,} tokens"
    if budget := tokens["budget"]:
        is_enough = tokens["prompt"] + tokens["completion_at_most"] <= budget
        yield "Budget", f"{budget:,} tokens, which {'is enough' if is_enough else 'may stop the job early'}"
    if timing := report["time"]:
        likely, most, start = (_clock(timing[name]) for name in ("seconds", "seconds_at_most", "startup_seconds"))
        basis = f"going by {timing['jobs']} earlier job{'s' * (timing['jobs'] > 1)} on {timing['device']}"
        yield "Time", f"about {likely} on one worker, at most {most}, after a start-up of {start}; {basis}"
    else:
        yield "Time", f"unknown: {store} has no history of this model; `run --limit 200` makes some"
    for example in report["prompts"]:
        text, half = example["text"], _SHOWN_CHARACTERS // 2
        shown = text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} […] {text[-half:]}"
        yield f"{terms.unit.capitalize()} {example['line']}", shown


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
