"""Refuses options that contradict each other, or the installed libraries, before anything is loaded."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from importlib.metadata import version

from warmbatch_worker.config import rules
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.config.settings import WorkerSettings, given_options, spelled
from warmbatch_worker.errors import Refused, require
from warmbatch_worker.options import option_set_to


def check_settings(settings: WorkerSettings) -> None:
    """Apply the rules that need no model and no device."""
    given = given_options(*settings.groups)
    for rule in rules.NEEDS:
        if rule.option in given and not rule.is_met(settings):
            raise Refused(f"{spelled(rule.option)} needs {_filled(rule.needed)}; add that, or leave it out.")
    if pair := _excluded_pair(rules.EXCLUDES, given):
        raise Refused(f"{pair} cannot be combined; leave one out.")
    if settings.fp8 and (pair := _excluded_pair(rules.EXCLUDES_IN_FP8, given)):
        raise Refused(f"In FP8, {pair} cannot be combined; leave one out.")
    for name in rules.NEEDS_TRANSFORMERS_4:
        if name in given and not (installed := version("transformers")).startswith("4.55."):
            raise Refused(f"{spelled(name)} needs transformers 4.55, and this is {installed}; install that version.")
    if settings.fp8 and settings.engine == "vllm":
        require_neural_compressor()


def check_conflicts(resolved: ResolvedConfig, conflicts: Iterable[rules.ConflictRule]) -> None:
    for conflict in conflicts:
        if not conflict.when.holds(resolved):
            continue
        for other in conflict.others:
            if other.holds(resolved):
                raise Refused(_filled(conflict.message, when=_filled(conflict.when.name), other=_filled(other.name)))


def check_takes_new_weights(resolved: ResolvedConfig) -> None:
    """Refuse a worker that cannot take new weights, whether or not it was started in order to."""
    settings = replace(resolved.settings, takes_new_weights=True)
    check_conflicts(replace(resolved, settings=settings), [rules.NEW_WEIGHTS_CONFLICT])


def require_neural_compressor() -> None:
    require("neural_compressor", option_set_to("quantize", "fp8"), "fp8")


def _excluded_pair(excludes: Mapping[str, Iterable[str]], given: Collection[str]) -> str | None:
    for name, others in excludes.items():
        for other in others:
            if name in given and other in given:
                return f"{spelled(name)} and {spelled(other)}"
    return None


class _OptionNames(dict[str, str]):
    def __missing__(self, name: str) -> str:
        option, _, value = name.partition("=")
        return option_set_to(option, value) if value else spelled(option)


def _filled(text: str, **values: str) -> str:
    """Fill in a rule's text. A name in braces that is not among the values is an option's."""
    return text.format_map(_OptionNames(values))
