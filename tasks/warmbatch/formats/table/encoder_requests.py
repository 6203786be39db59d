"""Builds the request of a row that is embedded, reranked or classified."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Literal

from msgspec.structs import replace

from warmbatch.formats.bodies.embeddings import EmbeddingBody
from warmbatch.formats.bodies.validation import check_body
from warmbatch.formats.table.columns import plain_name
from warmbatch.formats.table.prompt_spec import PromptSpec
from warmbatch.formats.table.templates import Template
from warmbatch.formats.table.values.python_values import json_value
from warmbatch_worker.errors import BadRequest, Refused
from warmbatch_worker.options import option_name
from warmbatch_worker.request import Encoding, Request, Reranking


def is_template(text: str) -> bool:
    """Return whether an option that takes a column or a template was given a template."""
    return "{{" in text or "{%" in text


class _TextSource:
    """One text of a row: a cell, or what a template makes of the cells."""

    def __init__(self, given: str, task: str) -> None:
        self._given = given
        self._task = task
        self._option = option_name(task)
        self._template = Template(given, self._option) if is_template(given) else None
        self.names = self._template.names if self._template else [given]

    def text(self, cells: Mapping[str, Any]) -> tuple[str, list[tuple[int, int]] | None]:
        """Return the text, and the ranges of it that are a template's own. Only those may make control tokens."""
        if self._template is None:
            return text_in(self._given, cells, self._task), None
        text, own_spans = self._template.render_with_own_spans(cells)
        if not text.strip():
            message = f"{self._option} makes no text of it; fill in its cells."
            raise BadRequest(message, self._task, "missing_required_parameter")
        return text, own_spans or None


class EncoderRequests:
    def __init__(self, spec: PromptSpec) -> None:
        self._spec = spec
        self._sources = [_TextSource(given, spec.task) for given in spec.encoder_texts]
        self.names = [name for source in self._sources for name in source.names]
        if not self.names:
            raise Refused(f"The template of {option_name(spec.task)} names no column; write one as {{{{ name }}}}.")
        self.has_template = any(map(is_template, spec.encoder_texts))
        self.base_request = self._request_without_text()

    @property
    def truncates_by_tokens(self) -> bool:
        """Whether the worker cuts a text's tokens. In a template it is the cell that is cut, so the rest stays."""
        return self._spec.truncate is not None and not self.has_template

    def request(self, cells: Mapping[str, Any], seed: int) -> Request:
        text, spans = self._sources[-1].text(cells)
        encoding = replace(self.base_request.encoding, control_spans=spans)
        request = replace(self.base_request, prompts=[text], seed=seed, encoding=encoding)
        if request.reranking is None:
            return request
        query, query_spans = self._sources[0].text(cells)
        return replace(request, reranking=replace(request.reranking, queries=[query], query_spans=query_spans))

    def _request_without_text(self) -> Request:
        spec = self._spec
        encoding = Encoding(
            add_special_tokens=True,
            truncate_prompt_tokens=-1 if self.truncates_by_tokens else None,
            truncation_side="right",
        )
        if spec.rerank:
            reranking = Reranking(queries=[], truncated_text=_truncated_text(spec))
            return Request([], seed=0, encoding=encoding, reranking=reranking)
        if spec.classify:
            return Request([], seed=0, encoding=encoding, classifies=True)
        embedding = check_body(EmbeddingBody, spec.body | {"input": "-"}).request(0).embedding
        assert embedding
        return Request([], seed=0, encoding=encoding, embedding=replace(embedding, chunking=spec.chunking))


def _truncated_text(spec: PromptSpec) -> Literal["longer", "query", "document"]:
    """Return which text of a pair the column to truncate is. The two options may spell a column in different ways."""
    assert spec.rerank
    spell = str if spec.truncate in spec.rerank else plain_name
    is_query, is_document = (spell(name) == spell(spec.truncate or "") for name in spec.rerank)
    if is_query == is_document:
        return "longer"
    return "query" if is_query else "document"


def text_in(column: str, cells: Mapping[str, Any], purpose: str) -> str:
    """Return the text of a cell, or fail the row if it has none."""
    text = cells[column]
    is_number = type(text) in (int, float) and text == text  # Data frames write NaN for a gap.
    if isinstance(text, Decimal) or (is_number and purpose != "embed"):
        return str(json_value(text))
    if not isinstance(text, str) or not text.strip():
        raise BadRequest(f"`{column}` holds no text to {purpose}; fill it in.", column, "missing_required_parameter")
    return text
