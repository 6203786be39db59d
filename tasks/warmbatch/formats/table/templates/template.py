"""A user's template or expression, which is checked once and then run on each row's cells."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from jinja2 import TemplateSyntaxError, Undefined, UndefinedError, meta, nodes
from jinja2.environment import TemplateExpression
from jinja2.parser import Parser

from warmbatch.formats.table.templates.budget import budget_for_a_row
from warmbatch.formats.table.templates.own_text import Masking, Placeholders, can_edit_own_text, masked_spans
from warmbatch.formats.table.templates.patterns import check_patterns
from warmbatch.formats.table.templates.sandbox import Sandbox
from warmbatch.formats.table.templates.values import FieldError, Missing, NotANumberError, as_data
from warmbatch_worker.errors import BadRequest, Refused, first_line

_SANDBOX = Sandbox()


class Template:
    def __init__(self, text: str, label: str) -> None:
        """`label` is how messages name the template, such as `--prompt`."""
        self._text = text
        self._label = label
        try:
            tree = _SANDBOX.parse(text)
            if tree.find((nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends)):  # type: ignore[arg-type]
                raise Refused(f"{label} cannot read other templates; put their text in it.")
            if any(name.name == "self" for name in tree.find_all(nodes.Name)):
                raise Refused(f"In {label}, `self` is Jinja's own word; for a column of that name write `self_`.")
            check_patterns(tree, label)
            self.names = sorted(meta.find_undeclared_variables(tree))
            self.fields = [  # An example is ("order", "id") for `order.id`.
                (node.node.name, node.attr)
                for node in tree.find_all(nodes.Getattr)
                if isinstance(node.node, nodes.Name) and node.node.name in self.names
            ]
            self._program = _SANDBOX.program(_SANDBOX.parse(text))
        except TemplateSyntaxError as error:
            raise Refused(
                f"{label} is not a valid Jinja template, on its line {error.lineno}: {first_line(error)}. Write a "
                "column as {{ name }}, with _ for a space, and literal braces inside {% raw %}…{% endraw %}."
            ) from None
        except (RecursionError, SyntaxError):
            raise Refused(f"{label} is nested too deeply; simplify it.") from None

    def render(self, cells: Mapping[str, Any]) -> str:
        rendered: str = self._run(self._program.render, cells)
        return rendered

    def render_with_own_spans(self, cells: Mapping[str, Any]) -> tuple[str, list[tuple[int, int]]]:
        """Return the rendered text, and the ranges of it that are the template's own text and no cell's."""
        if self._with_placeholders:
            program, placeholders = self._with_placeholders
            rendered, masked = self._run(lambda values: placeholders.fill_in(program.render(values)), cells)
            return rendered, masked_spans(masked)
        rendered = self.render(cells)
        masked = self._run(self._masked_program.render, cells)
        if len(masked) != len(rendered):
            message = f"{self._label} edits its own text, which then cannot be told from a cell's; write it as it is."
            raise BadRequest(message, "prompt")
        return rendered, masked_spans(masked)

    @cached_property
    def _with_placeholders(self) -> tuple[Any, Placeholders] | None:
        tree = _SANDBOX.parse(self._text)
        if can_edit_own_text(tree):
            return None
        placeholders = Placeholders()
        return _SANDBOX.program(placeholders.visit(tree)), placeholders

    @cached_property
    def _masked_program(self) -> Any:
        return _SANDBOX.program(Masking().visit(_SANDBOX.parse(self._text)))

    def _run(self, program: Callable[[dict[str, Any]], Any], cells: Mapping[str, Any]) -> Any:
        try:
            with budget_for_a_row():
                return program({name: as_data(cells[name], name) for name in self.names})
        except UndefinedError as error:
            raise self._without_value(error) from None
        except Exception as error:  # A template is a program, and can fail in any way on a row's data.
            raise BadRequest(f"{self._label} failed on it: {first_line(error)}.", "prompt") from None

    def _without_value(self, error: UndefinedError) -> BadRequest:
        field = error.field if isinstance(error, FieldError) else None
        if isinstance(error, NotANumberError):
            return BadRequest(f"{error}; correct it, or give a default as in `| int(0)` in {self._label}.", field)
        message = f"{error}; fill it in, or give it a `| default('')` in {self._label}."
        return BadRequest(message, field, "missing_required_parameter")


class Expression(Template):
    def __init__(self, text: str, label: str, is_condition: bool = False) -> None:
        try:
            _SANDBOX.compile_expression(text)
        except TemplateSyntaxError as error:
            remedy = "leave out the braces" if "{{" in text else "write it as in `answer | length > 20 and score >= 4`"
            raise Refused(f"{label} is not a valid Jinja expression: {first_line(error)}; {remedy}.") from None
        except (RecursionError, SyntaxError):
            raise Refused(f"{label} is nested too deeply; simplify it.") from None
        super().__init__("{{ " + text + " }}", label)
        expression = Parser(_SANDBOX, text, state="variable").parse_expression()
        if is_condition:
            expression = nodes.CondExpr(expression, nodes.Const(True), nodes.Const(False), lineno=1)
        assignment = nodes.Assign(nodes.Name("result", "store"), expression, lineno=1)
        self._expression = TemplateExpression(_SANDBOX.program(nodes.Template([assignment], lineno=1)), False)

    def value(self, cells: Mapping[str, Any]) -> Any:
        """Return the expression's value for these cells, or None if it is missing."""
        return self._run(self._evaluate, cells)

    def _evaluate(self, cells: dict[str, Any]) -> Any:
        value = self._expression(cells)
        if isinstance(value, Missing) or type(value) is Undefined:
            return None
        if isinstance(value, Undefined):
            value._fail_with_undefined_error()
        return value
