"""Makes one report of those of all the copies."""

from collections import Counter
from dataclasses import replace
from statistics import fmean

from warmbatch.local.workers.worker import WorkerReport
from warmbatch_worker.profile import DeviceCounts


def combined(reports: list[WorkerReport]) -> WorkerReport:
    """Keep the slowest start-up, the worst self-check and the fullest memory, and add up what slowed the cards."""
    profiles = [report.profile for report in reports]
    slowest = max(profiles, key=lambda profile: sum(profile.startup.values()))
    checks = [profile.self_check for profile in profiles if profile.self_check]
    padded_shares = [report.padded_share for report in reports if report.padded_share is not None]
    cpu_fallbacks: Counter[str] = Counter()
    for profile in profiles:
        cpu_fallbacks.update(profile.device_counts.cpu_fallbacks)
    late_compilations = sum(profile.device_counts.late_compilations for profile in profiles)
    return WorkerReport(
        profile=replace(
            slowest,
            device=f"{slowest.device}, {len(reports)} copies",
            self_check=max(checks, key=lambda check: check.difference, default=None),
            device_counts=DeviceCounts(late_compilations, dict(cpu_fallbacks)),
        ),
        memory=max((report.memory for report in reports), key=lambda memory: memory.peak),
        padded_share=fmean(padded_shares) if padded_shares else None,
        is_out_of_tokens=any(report.is_out_of_tokens for report in reports),
    )
