"""The keywords of `Model` and of its `run`."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from warmbatch.jobs.options import Text
from warmbatch.jobs.records import RetryKind
from warmbatch.local.jobs import LocalInputOptions
from warmbatch.models.worker_options import WorkerOptions
from warmbatch.validation.problems import first_problem
from warmbatch.validation.suggestions import did_you_mean
from warmbatch_worker.options import BadOption, option_name


def _paths_as_text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_paths_as_text(each) for each in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


if TYPE_CHECKING:
    _Address = str | Any  # It reads as text, and may be given as a `Path` too.
else:
    _Address = Annotated[Text, BeforeValidator(_paths_as_text)]


class RunOptions(LocalInputOptions):
    """The options of a job, and the flags by which `warmbatch run` names its places."""

    output: _Address | None = None
    store: _Address | None = None
    retry: RetryKind | None = None


def worker_options_of(given: Mapping[str, Any]) -> WorkerOptions:
    """Return the options, or refuse the first whose name or type is wrong. A value of None stands for the default."""
    types = get_type_hints(WorkerOptions)
    values = {}
    for name, value in given.items():
        if name not in types:
            hint = "give it to `run`." if name in RunOptions.model_fields else did_you_mean(name, types)
            raise BadOption(f"Model has no option {option_name(name)}; {hint or 'remove it.'}", name)
        if value is not None:
            try:
                values[name] = TypeAdapter(types[name]).validate_python(_paths_as_text(value))
            except ValidationError as error:
                raise BadOption(first_problem(error.errors()).message(option_name(name)), name) from None
    return WorkerOptions(**values)
