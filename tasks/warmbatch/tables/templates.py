"""A user's Jinja template, in a sandbox. Cells are only ever its data, and a missing one never leaves a hole."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, UndefinedError, meta, nodes
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from warmbatch_worker.errors import BadRequest, Refused, first_line

_LARGEST_PRODUCT = 1_000_000


class _Missing(StrictUndefined):
    """A template may ask whether it is there, and give it a default."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False

    def __eq__(self, other: object) -> bool:  # type: ignore[override]
        return other is None or isinstance(other, Undefined)

    def __ne__(self, other: object) -> bool:  # type: ignore[override]
        return not self == other

    __hash__ = Undefined.__hash__  # type: ignore[assignment]

    @property
    def _undefined_message(self) -> str:
        return f"`{self._undefined_name}` has no value"


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def __init__(self) -> None:
        super().__init__(undefined=_Missing, finalize=_printed, keep_trailing_newline=True)
        self.globals.clear()  # So `range` and `dict` can be columns.
        del self.filters["random"]  # The same row must always give the same prompt.
        self.filters["tojson"] = _as_json  # Jinja's own is for HTML, and sorts keys.
        self.tests["none"] = lambda value: value is None or isinstance(value, Undefined)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """A field comes before a method, so `order.items` is the order's."""
        if isinstance(obj, dict) and attribute in obj:
            return _present(obj[attribute], attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        return _present(super().getitem(obj, argument), str(argument))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [abs(each) if isinstance(each, int | float) else len(each) for each in (left, right)]
        is_repeat = isinstance(left, str | list | tuple) or isinstance(right, str | list | tuple)
        if (is_repeat and sizes[0] * sizes[1] > _LARGEST_PRODUCT) or (operator == "**" and sizes[1] > 100):
            raise SecurityError(f"the result of {operator} would be too large")
        return super().call_binop(context, operator, left, right)


def _present(value: Any, name: str) -> Any:
    """Data frames write NaN for a gap."""
    if isinstance(value, list):
        return [_present(item, f"{name}[{at}]") for at, item in enumerate(value)]
    return _Missing(name=name) if value is None or (isinstance(value, float) and value != value) else value


def _printed(value: Any) -> Any:
    if callable(value) and not isinstance(value, Undefined):  # Such as `item.title`, where the item is a string.
        raise UndefinedError(f"`{getattr(value, '__name__', 'a field')}` has no value")
    return _as_json(value) if isinstance(value, dict | list) else value


def _as_json(value: Any, indent: int | None = None) -> str:
    def plain(other: Any) -> str | None:
        return None if isinstance(other, Undefined) and other is not value else str(other)

    return json.dumps(value, ensure_ascii=False, indent=indent, default=plain)


_SANDBOX = _Sandbox()


class Template:
    def __init__(self, text: str, flag: str) -> None:
        self._flag = flag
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
            self._compiled = _SANDBOX.from_string(tree)
        except TemplateSyntaxError as error:
            raise Refused(
                f"{flag} is not a valid Jinja template, on its line {error.lineno}: {first_line(error)}. Write a "
                "column as {{ name }}, with _ for a space, and literal braces inside {% raw %}…{% endraw %}."
            ) from None
        except (RecursionError, SyntaxError):
            raise Refused(f"{flag} is nested too deeply; simplify it.") from None

    def render(self, cells: Mapping[str, Any]) -> str:
        rendered: str = self._run(self._compiled.render, cells)
        return rendered

    def _run(self, program: Callable[[dict[str, Any]], Any], cells: Mapping[str, Any]) -> Any:
        try:
            return program({name: _present(cells[name], name) for name in self.names})
        except UndefinedError as error:
            message = f"{error}; fill it in, or give it a `| default('')` in {self._flag}."
            raise BadRequest(
                message, str(error).partition("`")[2].partition("`")[0] or None, "missing_required_parameter"
            ) from None
        except Exception as error:  # A template is a program, and can fail in any way on a row's data.
            raise BadRequest(f"{self._flag} failed on it: {first_line(error)}.", "prompt") from None


class Expression(Template):
    def __init__(self, text: str, flag: str) -> None:
        try:
            self._expression = _SANDBOX.compile_expression(text, undefined_to_none=False)
        except TemplateSyntaxError as error:
            remedy = "leave out the braces" if "{{" in text else "write it as in `answer | length > 20 and score >= 4`"
            raise Refused(f"{flag} is not a valid Jinja expression: {first_line(error)}; {remedy}.") from None
        except (RecursionError, SyntaxError):
            raise Refused(f"{flag} is nested too deeply; simplify it.") from None
        super().__init__("{{ " + text + " }}", flag)

    def value(self, cells: Mapping[str, Any]) -> Any:
        """None for what is missing."""
        value = self._run(self._expression, cells)
        return None if isinstance(value, Undefined) or callable(value) else value
