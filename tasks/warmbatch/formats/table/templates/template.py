"""A user's template or expression: checked once, and then run on each row's cells."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from jinja2 import TemplateSyntaxError, Undefined, UndefinedError, meta, nodes
from jinja2.environment import TemplateExpression
from jinja2.parser import Parser

from warmbatch.formats.table.templates.own_text import Masking, masked_spans
from warmbatch.formats.table.templates.sandbox import Sandbox
from warmbatch.formats.table.templates.values import Missing, NotANumberError, as_data
from warmbatch_worker.errors import BadRequest, Refused, first_line

_SANDBOX = Sandbox()


class Template:
    def __init__(self, text: str, flag: str) -> None:
        self._text, self._flag = text, flag
        try:
            tree = _SANDBOX.parse(text)
            if tree.find((nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends)):  # type: ignore[arg-type]
                raise Refused(f"{flag} cannot read other templates; put their text in it.")
            if any(name.name == "self" for name in tree.find_all(nodes.Name)):
                raise Refused(f"In {flag}, `self` is Jinja's own word; for a column of that name write `self_`.")
            self.names = sorted(meta.find_undeclared_variables(tree))
            self.fields = [  # Such as ("order", "id") for `order.id`.
                (node.node.name, node.attr)
                for node in tree.find_all(nodes.Getattr)
                if isinstance(node.node, nodes.Name) and node.node.name in self.names
            ]
            self._program = _SANDBOX.program(_SANDBOX.parse(text))
        except TemplateSyntaxError as error:
            raise Refused(
                f"{flag} is not a valid Jinja template, on its line {error.lineno}: {first_line(error)}. Write a "
                "column as {{ name }}, with _ for a space, and literal braces inside {% raw %}…{% endraw %}."
            ) from None
        except (RecursionError, SyntaxError):
            raise Refused(f"{flag} is nested too deeply; simplify it.") from None

    def render(self, cells: Mapping[str, Any]) -> str:
        rendered: str = self._run(self._program.render, cells)
        return rendered

    def own_spans(self, cells: Mapping[str, Any], rendered: str) -> list[tuple[int, int]]:
        """Return the ranges of `rendered` that are the template's own text, and no cell's."""
        masked = self._run(self._masked_program.render, cells)
        if len(masked) != len(rendered):
            message = f"{self._flag} edits its own text, which then cannot be told from a cell's; write it as it is."
            raise BadRequest(message, "prompt")
        return masked_spans(masked)

    @cached_property
    def _masked_program(self) -> Any:
        return _SANDBOX.program(Masking().visit(_SANDBOX.parse(self._text)))

    def _run(self, program: Callable[[dict[str, Any]], Any], cells: Mapping[str, Any]) -> Any:
        try:
            return program({name: as_data(cells[name], name) for name in self.names})
        except UndefinedError as error:
            raise self._without_value(error) from None
        except Exception as error:  # A template is a program, and can fail in any way on a row's data.
            raise BadRequest(f"{self._flag} failed on it: {first_line(error)}.", "prompt") from None

    def _without_value(self, error: UndefinedError) -> BadRequest:
        field = str(error).split("`")[1] if str(error).startswith("`") else None
        if isinstance(error, NotANumberError):
            return BadRequest(f"{error}; correct it, or give a default as in `| int(0)` in {self._flag}.", field)
        message = f"{error}; fill it in, or give it a `| default('')` in {self._flag}."
        return BadRequest(message, field, "missing_required_parameter")


class Expression(Template):
    def __init__(self, text: str, flag: str, is_condition: bool = False) -> None:
        try:
            _SANDBOX.compile_expression(text)
        except TemplateSyntaxError as error:
            remedy = "leave out the braces" if "{{" in text else "write it as in `answer | length > 20 and score >= 4`"
            raise Refused(f"{flag} is not a valid Jinja expression: {first_line(error)}; {remedy}.") from None
        except (RecursionError, SyntaxError):
            raise Refused(f"{flag} is nested too deeply; simplify it.") from None
        super().__init__("{{ " + text + " }}", flag)
        expression = Parser(_SANDBOX, text, state="variable").parse_expression()
        if is_condition:
            expression = nodes.CondExpr(expression, nodes.Const(True), nodes.Const(False), lineno=1)
        assignment = nodes.Assign(nodes.Name("result", "store"), expression, lineno=1)
        self._expression = TemplateExpression(_SANDBOX.program(nodes.Template([assignment], lineno=1)), False)

    def value(self, cells: Mapping[str, Any]) -> Any:
        """Return None for what is missing."""
        return self._run(self._evaluate, cells)

    def _evaluate(self, cells: dict[str, Any]) -> Any:
        value = self._expression(cells)
        if isinstance(value, Missing) or type(value) is Undefined:
            return None
        if isinstance(value, Undefined):
            value._fail_with_undefined_error()
        return value
