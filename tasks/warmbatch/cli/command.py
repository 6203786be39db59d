"""What every command checks of its options before it does anything."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand

from warmbatch.cli.terminal import say
from warmbatch.overwrites import Named, check_overwrites, model_files
from warmbatch_worker.errors import Refused

_OUTPUTS = ("output", "stats")
_READ = ("FILE", "INPUT")  # An option that is shown with one of these words, and is no output, names what is read.
_MODELS = ("model", "checkpoint", "adapter", "assistant_model", "inc_weights", "speculate")


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, times in Counter(given).items():
            if times > 1 and not option.multiple:
                _check_repeat(option)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        writes, reads = [], []
        for option in self.params:
            role = _name_of(option)
            for value in _values(ctx.params.get(option.name)):
                if option.name in _OUTPUTS:
                    writes.append(Named(role, value))
                elif option.metavar in _READ:
                    reads.append(Named(role, value))
                elif option.name in _MODELS:
                    reads += model_files(role, value) or model_files(role, value.partition("=")[2])
        if self.name != "plan":  # Its -o only leads to the store.
            check_overwrites(writes, reads, ctx.params.get("store"))
        return super().invoke(ctx)


def _check_repeat(option: Any) -> None:
    """A setting or a place to write may be overridden. Two things to use, such as models, mean that both are wanted."""
    name = _name_of(option)
    names_a_thing = option.metavar in (*_READ, "NAME", "JINJA", "COLUMN", "PATTERN", "JOB") or option.name in _MODELS
    if option.name == "vllm_args" or (names_a_thing and option.name not in _OUTPUTS):
        raise Refused(f"{name} is given more than once, and this command takes one; leave the others out.")
    say(f"{name} is given more than once; the last one holds.")


def _name_of(option: Any) -> str:
    return next((str(flag) for flag in option.opts if flag.startswith("--")), "the input")


def _values(value: object) -> list[str]:
    values = value if isinstance(value, list | tuple) else [value]
    return [str(each) for each in values if each]
