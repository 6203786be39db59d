"""Chooses the processor of a model that the encoder engine runs."""

from typing import Any

from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.text.base import Processor
from warmbatch_worker.text.encoder.classifier import ClassifierProcessor
from warmbatch_worker.text.encoder.embedding import EmbeddingProcessor
from warmbatch_worker.text.encoder.inputs import EncoderInputs


def encoder_processor(tokenizer: Any, resolved: ResolvedConfig, vocabulary_size: int) -> Processor:
    layout = resolved.embedding
    assert layout
    inputs = EncoderInputs(tokenizer, layout, resolved.context, vocabulary_size)
    return ClassifierProcessor(inputs, layout) if layout.classifier else EmbeddingProcessor(inputs, layout)
