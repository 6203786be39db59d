"""The processor of a classifier or a cross-encoder."""

import numpy as np

from warmbatch_worker.checkpoints.classifier import Activation
from warmbatch_worker.engines.base import Sequence
from warmbatch_worker.request import Request
from warmbatch_worker.result import Answer
from warmbatch_worker.text.encoder.base import EncoderProcessor


class ClassifierProcessor(EncoderProcessor):
    def _sequences(self, request: Request) -> list[Sequence]:
        if request.reranking:
            return self._inputs.pairs(request, request.reranking)
        prefix = self._inputs.prefix()
        return [self._inputs.sequence(prompt, prefix, request) for prompt in request.prompts]

    def _answer(self, request: Request, sequence: Sequence) -> Answer:
        classifier = self._layout.classifier
        assert classifier
        if request.reranking:
            activation = classifier.score_activation if request.reranking.use_activation else "Identity"
            (score,) = _activated(sequence.embedding, activation)
            return Answer([], score=score)
        probabilities = _activated(sequence.embedding, classifier.label_activation)
        return Answer([], probabilities=dict(zip(classifier.labels, probabilities, strict=True)))


def _activated(packed: bytes, activation: Activation) -> list[float]:
    """Work in float64, in which large logits still give different scores."""
    logits = np.frombuffer(packed, np.float32).astype(np.float64)
    match activation:
        case "Identity":
            values = logits
        case "Sigmoid":
            values = np.exp(-np.logaddexp(0, -logits))
        case "Softmax":
            values = np.exp(logits - np.logaddexp.reduce(logits))
        case "Tanh":
            values = np.tanh(logits)
    return list(values.tolist())
