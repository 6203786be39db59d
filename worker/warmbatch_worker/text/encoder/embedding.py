"""The processor of an embedding model."""

from dataclasses import dataclass

import numpy as np

from warmbatch_worker.checkpoints.embedding_layout import EmbeddingLayout
from warmbatch_worker.engines.base import Sequence
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Chunking, Request
from warmbatch_worker.result import Answer, TextChunk
from warmbatch_worker.text.encoder.base import EncoderProcessor
from warmbatch_worker.text.encoder.chunks import split_text
from warmbatch_worker.text.encoder.inputs import EncoderInputs


@dataclass(eq=False, slots=True)
class _ChunkSequence(Sequence):
    text: str = ""


class EmbeddingProcessor(EncoderProcessor):
    dimensions: int

    def __init__(self, inputs: EncoderInputs, layout: EmbeddingLayout) -> None:
        super().__init__(inputs, layout)
        self.dimensions = min(layout.dimensions, layout.default_dimensions or layout.dimensions)

    def _sequences(self, request: Request) -> list[Sequence]:
        options = request.embedding
        assert options
        if (options.dimensions or 0) > self._layout.dimensions:
            message = f"`dimensions` is {options.dimensions}, and the model's vectors have {self._layout.dimensions}."
            raise BadRequest(message, "dimensions")
        prefix = self._inputs.prefix(options.prompt_name, options.prompt_prefix)
        if options.chunking:
            return self._chunks(request, prefix, options.chunking)
        if (options.prompt_name or options.prompt_prefix) and any(isinstance(each, list) for each in request.prompts):
            raise BadRequest("Token ids take no prompt; leave it out, or give text.", "input")
        return [self._inputs.sequence(prompt, prefix, request) for prompt in request.prompts]

    def _chunks(self, request: Request, prefix: str, chunking: Chunking) -> list[Sequence]:
        (text,) = request.prompts
        assert isinstance(text, str)
        if self._inputs.has_control_tokens(text, request.encoding.control_spans):
            message = "The template has a control token, which only one of the chunks would get; leave it out."
            raise BadRequest(message, "chunk_tokens")
        limit = min(chunking.tokens, self._inputs.context)
        overhead = self._inputs.count("", prefix, limit)
        if limit - overhead <= chunking.overlap:
            raise BadRequest(
                f"A chunk has room for {max(0, limit - overhead):,} tokens beside the model's prompt and special "
                "tokens; raise --chunk-tokens within the model's context, or lower --chunk-overlap.",
                "chunk_tokens",
            )
        chunks = split_text(
            text,
            count_tokens=lambda chunk: max(0, self._inputs.count(chunk, prefix, limit) - overhead),
            capacity=limit - overhead,
            overlap=chunking.overlap,
        )
        sequences: list[Sequence] = []
        for chunk in chunks:
            whole = self._inputs.sequence(chunk, prefix, request)
            if len(whole.prompt) > limit:
                raise BadRequest(f"{chunk!r} alone has more tokens than a chunk; raise --chunk-tokens.", "chunk_tokens")
            sequences.append(_ChunkSequence(prompt=whole.prompt, params=whole.params, seed=0, text=chunk))
        if not sequences:
            raise BadRequest("The text has no tokens; give it some words.", "input")
        return sequences

    def _answer(self, request: Request, sequence: Sequence) -> Answer:
        assert request.embedding
        vector = self._shortened(sequence.embedding, request.embedding.dimensions or self.dimensions)
        chunk = TextChunk(sequence.text, len(sequence.prompt)) if isinstance(sequence, _ChunkSequence) else None
        return Answer([], embedding=vector, chunk=chunk)

    def _shortened(self, packed: bytes, dimensions: int) -> bytes:
        if dimensions == self._layout.dimensions:
            return packed
        vector = np.frombuffer(packed, np.float32)[:dimensions]
        if self._layout.is_normalized:
            vector = vector / max(np.linalg.norm(vector), np.float32(1e-12))
        return vector.tobytes()
