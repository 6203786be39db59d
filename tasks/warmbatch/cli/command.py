"""The class of every command. It refuses repeated flags and outputs that overwrite inputs, and lays out --help."""

from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from warmbatch.cli.flags.vllm_flags import remedy_for
from warmbatch.cli.output.terminal import print_message
from warmbatch.storage.overwrites import NamedPath, check_overwrites, model_files
from warmbatch_worker.errors import Refused

_OUTPUTS = ("output", "stats", "report")
_READ = ("FILE", "INPUT")  # An option that is shown with one of these words, and is no output, names what is read.
_MODELS = ("model", "checkpoint", "adapter", "assistant_model", "inc_weights", "speculate")


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for option, values in self._given_values(ctx, args).items():
            if len(set(values)) > 1 and not option.multiple:
                _check_repeat(option)
        try:
            return super().parse_args(ctx, args)
        except typer.BadParameter as error:
            error.message = _without_pydantics_words(error.message)
            raise

    def _given_values(self, ctx: Any, args: list[str]) -> dict[Any, list[str]]:
        """Return every value that the command line gives each option, where the usual parser keeps only the last."""
        parser = self.make_parser(ctx)
        options = [option for option in self.params if isinstance(option, TyperOption)]
        for option in options:
            if not option.is_flag:
                parser.add_option(option, option.opts, dest=option.name, action="append", nargs=option.nargs)
        try:
            values, _, _ = parser.parse_args(list(args))
        except Exception as error:  # Typer does not export the class of its error for an unknown flag.
            flag = getattr(error, "option_name", "")
            if remedy := remedy_for(flag, {own for option in options for own in option.opts}):
                raise Refused(f"{flag} is a flag of vLLM; {remedy}.") from None
            raise
        return {option: values[option.name] for option in options if isinstance(values.get(option.name or ""), list)}

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """List the options under the headings of their panels, which Typer does only when it draws boxes."""
        panels: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                is_option = isinstance(parameter, TyperOption)
                heading = getattr(parameter, "rich_help_panel", None) or ("Options" if is_option else "Arguments")
                panels.setdefault(heading, []).append(record)
        for heading, records in panels.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)

    def invoke(self, ctx: Any) -> Any:
        """Run the command, unless one of its outputs would overwrite a file that it names."""
        writes = []
        reads = []
        for option in self.params:
            role = _name_of(option)
            for value in _values(ctx.params.get(option.name)):
                if option.name in _OUTPUTS:
                    writes.append(NamedPath(role, value))
                elif option.metavar in _READ:
                    reads.append(NamedPath(role, value))
                elif option.name in _MODELS:
                    reads += model_files(role, value) or model_files(role, value.partition("=")[2])
        if self.name != "plan":  # Its -o only leads to the store.
            check_overwrites(writes, reads, ctx.params.get("store"))
        return super().invoke(ctx)


def _without_pydantics_words(message: str) -> str:
    if message.startswith("Input should be a valid integer"):
        return "give a whole number in digits, such as 4096"
    if message.startswith("Input should be a valid number"):
        return "give a number in digits, such as 0.5"
    return message.removeprefix("Value error, ")


def _check_repeat(option: Any) -> None:
    """Note or refuse a repeated flag. A wrapper script may override a setting, but two models mean both are wanted."""
    name = _name_of(option)
    if option.name in (*_MODELS, "vllm_args"):
        raise Refused(f"{name} is given more than once, and this command takes one; leave the others out.")
    if option.name != "output":  # The report of a job names its output anyway.
        print_message(f"{name} is given more than once; the last one holds.")


def _name_of(option: Any) -> str:
    return next((str(flag) for flag in option.opts if flag.startswith("--")), "the input")


def _values(value: object) -> list[str]:
    values = value if isinstance(value, list | tuple) else [value]
    return [str(each) for each in values if each]
