"""The counts that the engines are meant to reach. Each function returns the targets that are missed."""

from counting.records import ROWS, SetupCounts, StepCounts

_BYTES_FOR_A_ROW = 8  # Its token, and whether its logits were finite.


def missed_by(counts: SetupCounts) -> list[str]:
    is_met = {"at most 90% of the memory": counts.peak_bytes <= 0.9 * counts.setup.card.memory}
    by_steps = (target for step in counts.steps.values() for target in missed_by_step(step))
    return _missed(is_met) + list(dict.fromkeys(by_steps))


def missed_by_step(step: StepCounts) -> list[str]:
    is_met = {
        "one sync": step.host_syncs == 1,
        "only ids to the host": step.bytes_to_host <= _BYTES_FOR_A_ROW * ROWS,
        "no compilation in a step": step.compilations == 0,
    }
    if step.setup.engine == "padded":
        return _missed(is_met | {"at least 200 rows": step.rows >= 200})
    is_met |= {
        "all rows in one pass": (step.rows, step.traffic.passes) == (ROWS, 1),
        "the weights read once": step.weight_reads == 1,
        "the cache read at most twice": 1 <= step.cache_reads <= 2,
        "no index_add": not {"index_add", "index_add_"} & step.bytes_by_operation.keys(),
    }
    if step.setup.dtype == "fp8":
        is_met["the cache in FP8"] = step.traffic.cache_value_bytes == 1
    if step.case.shared_tokens:
        is_met["the shared prefix read once"] = step.prefix_reads < 2  # It is padded to a bucket.
        is_half = 2 * step.traffic.moved <= step.necessary_bytes_without_sharing
        is_met[f"half the bytes with sharing, at temperature {step.case.temperature:g}"] = is_half
    return _missed(is_met)


def missed_by_padding(padding: dict[str, float]) -> list[str]:
    return _missed({f"at most 25% padding on {name}": share <= 0.25 for name, share in padding.items()})


def _missed(is_met: dict[str, bool]) -> list[str]:
    return [target for target, met in is_met.items() if not met]
