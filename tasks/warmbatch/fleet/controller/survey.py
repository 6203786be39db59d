"""One walk over all active jobs, which picks out the few that the next passes have to deal with."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import zip_longest

from warmbatch.fleet.controller.active_jobs import ActiveJob
from warmbatch.fleet.controller.dispatch import QUEUE_LENGTH
from warmbatch.fleet.redis.registry import WorkerGroup
from warmbatch.fleet.user_work.validation import ValidateInput
from warmbatch.jobs import flags
from warmbatch.jobs.records import JobRecord

_JOBS_IN_LINE = 2 * QUEUE_LENGTH  # So many of a team's jobs take turns, beside those that are running.
_INPUTS_IN_LINE = 16


@dataclass
class Survey:
    lines: dict[WorkerGroup, list[ActiveJob]] = field(default_factory=dict)  # The jobs whose shards may be queued.
    validations: list[ValidateInput] = field(default_factory=list)
    overdue: list[str] = field(default_factory=list)
    jobs_by_model: Counter[str] = field(default_factory=Counter)
    shards_by_model: Counter[str] = field(default_factory=Counter)


def survey(jobs: Iterable[ActiveJob], groups: Collection[WorkerGroup], now: float) -> Survey:
    found = Survey(lines={group: [] for group in groups})
    runnable: dict[tuple[str, str], list[tuple[JobRecord, ActiveJob]]] = defaultdict(list)
    pending: dict[str, list[str]] = defaultdict(list)
    for active in jobs:
        if (job := active.job) is None or active.is_set_aside:
            continue
        found.jobs_by_model[job.model] += 1
        if (expires_at := job.expires_at) and expires_at <= now:
            found.overdue.append(job.id)
        if active.may_run and active.cached.progress:
            found.shards_by_model[job.model] += active.cached.progress.unfinished_count
            runnable[job.model, job.options.team].append((job, active))
        elif active.pending_input and flags.takes_results(active.flags):
            pending[job.options.team].append(job.id)
    for (model, _), team_jobs in runnable.items():
        team_jobs.sort(key=lambda pair: (-pair[0].options.priority, pair[0].created_at))
        for group in groups:
            if group.model == model:
                found.lines[group] += _line_of(team_jobs, group)
    found.validations = _in_turn_by_team(pending)
    return found


def _line_of(team_jobs: list[tuple[JobRecord, ActiveJob]], group: WorkerGroup) -> list[ActiveJob]:
    line = []
    waiting = 0
    for job, active in team_jobs:
        is_running = bool(active.cached.holders)
        if (is_running or waiting < _JOBS_IN_LINE) and not group.mismatch(job, active.pin):
            line.append(active)
            waiting += not is_running
    return line


def _in_turn_by_team(pending: dict[str, list[str]]) -> list[ValidateInput]:
    """Return each team's oldest input, then each one's second, and so on. The older id is the larger."""
    lines = (
        [ValidateInput(job_id, team) for job_id in heapq.nlargest(_INPUTS_IN_LINE, job_ids)]
        for team, job_ids in pending.items()
    )
    rounds = (sorted(filter(None, tasks), key=lambda task: task.id, reverse=True) for tasks in zip_longest(*lines))
    return [task for tasks in rounds for task in tasks]
