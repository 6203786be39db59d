"""The Jinja environment, in which every value that a template gets hold of has passed through `as_data`."""

from typing import Any

from jinja2 import Undefined, nodes
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from warmbatch.formats.table.templates import filters, operators
from warmbatch.formats.table.templates.budget import counted, spend, spend_in_advance, spend_on_loop
from warmbatch.formats.table.templates.values import Group, Method, Missing, as_data

# No template can spell these filters' names.
_AS_DATA, _PRINTED, _ITEMS_OF, _CONDITION = "as data", "printed", "items of", "as condition"
_TEST_NAMES = {"lteq": "le", "gteq": "ge", "notin": "in"}


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(operators.ARITHMETIC)

    def __init__(self) -> None:
        super().__init__(undefined=Missing, finalize=_printed, keep_trailing_newline=True, optimized=False)
        self.globals.clear()  # Then `range` and `dict` can be columns.
        self.filters = filters.FILTERS | {
            _AS_DATA: as_data,
            _PRINTED: _printed,
            _ITEMS_OF: _items_of_loop,
            _CONDITION: operators.condition,
        }
        self.tests |= operators.TESTS
        self.tests["none"] = lambda value: value is None or isinstance(value, Undefined)

    def program(self, tree: nodes.Template) -> Any:
        """Compile a parsed template."""
        return self.from_string(_Guards().visit(tree).set_environment(self))

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Return a field or a method. A field comes first, so `order.items` is the order's."""
        if isinstance(obj, Undefined):
            obj._fail_with_undefined_error()
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        found = super().getattr(obj, attribute)
        if isinstance(found, Undefined):
            return found
        if callable(found):
            return Method(found, attribute)
        return found if isinstance(obj, LoopContext | Group) else Missing(name=attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        filters.check_is_no_saved_list(obj)
        try:
            return obj[argument]
        except (TypeError, LookupError):
            return self.getattr(obj, argument) if isinstance(argument, str) else Missing(name=str(argument))

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(function, Method):
            method = function.function
            spend_in_advance(getattr(method, "__name__", ""), getattr(method, "__self__", None), arguments)
            return as_data(counted(super().call(context, method, *arguments, **keywords)))
        result = counted(super().call(context, function, *arguments, **keywords))
        return as_data(result) if isinstance(function, Macro | LoopContext) else result

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return counted(operators.calculate(operator, left, right))


class _Guards(NodeTransformer):
    """Rewrites the expressions that Jinja would compile to plain Python, past the environment."""

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        left = node.expr
        tests = []
        for operand in node.ops:
            test = nodes.Test(left, _TEST_NAMES.get(operand.op, operand.op), [operand.expr], [], None, None)
            tests.append(nodes.Not(test) if operand.op == "notin" else test)
            left = operand.expr
        whole: nodes.Node = tests[0]
        for further in tests[1:]:
            whole = nodes.And(whole, further)
        return whole.set_lineno(node.lineno)

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        node.nodes = [_filtered(self.visit(part), _PRINTED) for part in node.nodes]
        return node

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        """Tell a conversion which field it is converting, for its error."""
        if node.name in ("int", "float") and (field := _field_in(node.node)):
            node.kwargs.append(nodes.Keyword("field", nodes.Const(field)))  # type: ignore[arg-type]
        return self.generic_visit(node)

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        own_characters = sum(len(text.data) for text in node.find_all(nodes.TemplateData))
        node.iter = _filtered(node.iter, _ITEMS_OF)
        node.iter.args.append(nodes.Const(own_characters))
        node.test = node.test and _as_condition(node.test)
        return node

    def visit_If(self, node: nodes.If | nodes.CondExpr) -> nodes.Node:
        self.generic_visit(node)
        node.test = _as_condition(node.test)
        return node

    visit_CondExpr = visit_If

    def visit_Not(self, node: nodes.Not) -> nodes.Node:
        node.node = _as_condition(self.visit(node.node))
        return node

    def _as_data(self, node: nodes.Node) -> nodes.Node:
        self.generic_visit(node)
        return node if getattr(node, "ctx", "load") != "load" else _filtered(node, _AS_DATA)

    visit_Dict = visit_Getitem = visit_List = visit_Tuple = _as_data


def _printed(value: Any) -> Any:
    value = as_data(value)
    if isinstance(value, str | list | tuple | dict):
        value = str(value)
        spend(len(value))
    return value


def _items_of_loop(value: Any, own_characters: int) -> Any:
    spend_on_loop(value, own_characters)
    return filters.items_of(value)


def _as_condition(node: nodes.Node) -> nodes.Expr:
    if isinstance(node, nodes.And | nodes.Or):
        node.left, node.right = _as_condition(node.left), _as_condition(node.right)
        return node
    return _filtered(node, _CONDITION)


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _field_in(node: nodes.Node | None) -> str | None:
    """Return `price` for `price | trim`, and for `order.price.strip()`."""
    if isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr):
        return _field_in(node.node.node)
    if isinstance(node, nodes.Filter | nodes.Getitem):
        return _field_in(node.node)
    if isinstance(node, nodes.Getattr):
        return node.attr
    return node.name if isinstance(node, nodes.Name) else None
