"""Reads what the outputs of a classifier or a cross-encoder mean."""

from dataclasses import dataclass
from typing import Any, Literal

from warmbatch_worker.errors import Refused

Activation = Literal["Identity", "Sigmoid", "Softmax", "Tanh"]  # As in `torch.nn`.
_SCORE_ACTIVATIONS: dict[str, Activation] = {"Identity": "Identity", "Sigmoid": "Sigmoid", "Tanh": "Tanh"}


@dataclass(frozen=True, kw_only=True)
class Classifier:
    """A model whose output is a logit for each label. A cross-encoder has one label."""

    labels: tuple[str, ...]
    label_activation: Activation  # It makes the probabilities, as in transformers' pipeline.
    score_activation: Activation  # It makes a pair's score, as in sentence-transformers' `CrossEncoder`.


def has_classifier_head(config: Any) -> bool:
    """Return whether the checkpoint was saved by one of transformers' classes for sequence classification."""
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or [])


def read_classifier(name: str, config: Any, outputs: int, model_config: dict[str, Any]) -> Classifier:
    """`model_config` is the content of the model's `config_sentence_transformers.json`."""
    own_names = config.id2label if has_classifier_head(config) else {}
    labels: dict[str, None] = {}
    for index in range(outputs):
        label = str(own_names.get(index, f"LABEL_{index}"))
        labels[f"{label} ({index})" if label in labels else label] = None
    return Classifier(
        labels=tuple(labels),
        label_activation=_label_activation(config.problem_type, outputs),
        score_activation=_score_activation(name, config, model_config) if outputs == 1 else "Identity",
    )


def _label_activation(problem_type: str | None, outputs: int) -> Activation:
    if problem_type == "regression":
        return "Identity"
    return "Sigmoid" if problem_type == "multi_label_classification" or outputs == 1 else "Softmax"


def _score_activation(name: str, config: Any, model_config: dict[str, Any]) -> Activation:
    """Sentence-transformers has kept the activation in three places over time. The newest comes first."""
    path = (
        model_config.get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
        or "torch.nn.Sigmoid"
    )
    activation = _SCORE_ACTIVATIONS.get(path.rpartition(".")[2])
    if activation is None or not path.startswith("torch."):
        raise Refused(f"{name} scores with the activation {path}, which is not supported; use another model.")
    return activation
