"""Tells a template's own text from its cells' in what it printed.

The template runs a second time with its own text masked, character for character. Cells print as before.
"""

import re

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

_MASK = "\ufffc"
_MASKED_TEXT = re.compile(rf"{_MASK}+(?:\s+{_MASK}+)*")
_BRACKETED = re.compile(r"[<\[].+[>\]]")
_PRINT_THEIR_ARGUMENTS = ("d", "default", "join")


class Masking(NodeTransformer):
    """Masks the text between tags, and those strings within tags that are printed and look like control tokens."""

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Node:
        node.data = _masked(node.data)
        return node

    def visit_Const(self, node: nodes.Const) -> nodes.Node:
        if isinstance(node.value, str) and _BRACKETED.search(node.value):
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


def masked_spans(text: str) -> list[tuple[int, int]]:
    return [match.span() for match in _MASKED_TEXT.finditer(text)]


def _masked(text: str) -> str:
    return re.sub(r"\S", _MASK, text)
