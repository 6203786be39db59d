"""Tells a template's own text from its cells' in what it printed.

Both ways give the output with the template's own text masked, character for character, and the cells as they are.
Most templates only print their own text, so they run once with a `Placeholders` token in place of each piece of it.
One that can edit its own text runs a second time, after `Masking`.
"""

import re
import secrets

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from warmbatch.formats.table.templates.budget import spend

_MASK = "\ufffc"
_MASKED_TEXT = re.compile(rf"{_MASK}+(?:\s+{_MASK}+)*")
_BRACKETED = re.compile(r"[<\[].+[>\]]")
_PRINT_THEIR_ARGUMENTS = ("d", "default", "join")
# These make a value of what their body prints.
_CAPTURING = (nodes.AssignBlock, nodes.CallBlock, nodes.FilterBlock, nodes.Macro)


class Masking(NodeTransformer):
    """Masks the text between tags, and those strings within tags that are printed and look like control tokens."""

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Node:
        node.data = _masked(node.data)
        return node

    def visit_Const(self, node: nodes.Const) -> nodes.Node:
        if _looks_like_control_token(node):
            node.value = _masked(node.value)
        return node

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        if node.name in _PRINT_THEIR_ARGUMENTS:
            return self.generic_visit(node)
        if node.node is not None:
            node.node = self.visit(node.node)
        return node

    def _unchanged(self, node: nodes.Node) -> nodes.Node:
        return node

    visit_Call = visit_Compare = visit_Getitem = visit_Test = _unchanged


class Placeholders(NodeTransformer):
    """Replaces each text between tags with its number, between two tokens that no cell can hold."""

    def __init__(self) -> None:
        self._token = f"\0{secrets.token_hex(16)}"
        self._texts: list[tuple[str, str]] = []

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Node:
        self._texts.append((node.data, _masked(node.data)))
        node.data = f"{self._token}{len(self._texts) - 1}{self._token}"
        return node

    def fill_in(self, printed: str) -> tuple[str, str]:
        """Return what the template would have printed, as it is and with its own text masked."""
        plain = printed.split(self._token)
        masked = list(plain)
        for index in range(1, len(plain), 2):
            plain[index], masked[index] = self._texts[int(plain[index])]
        spend(sum(map(len, plain[1::2])))
        return "".join(plain), "".join(masked)


def can_edit_own_text(tree: nodes.Template) -> bool:
    """Return whether any of the template's own text is ever a value, which a filter or a method could change."""
    return (
        tree.find(_CAPTURING) is not None  # type: ignore[arg-type]
        or any(loop.recursive for loop in tree.find_all(nodes.For))
        or any(map(_looks_like_control_token, tree.find_all(nodes.Const)))
    )


def masked_spans(text: str) -> list[tuple[int, int]]:
    return [match.span() for match in _MASKED_TEXT.finditer(text)]


def _looks_like_control_token(node: nodes.Const) -> bool:
    return isinstance(node.value, str) and _BRACKETED.search(node.value) is not None


def _masked(text: str) -> str:
    return re.sub(r"\S", _MASK, text)
