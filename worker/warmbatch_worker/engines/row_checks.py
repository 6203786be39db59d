"""The rows that a worker's settings rule out. This needs no model, so `plan` fails the same rows as `run`."""

from warmbatch_worker.config.capabilities import FEATURES, Feature
from warmbatch_worker.config.settings import DecodingOptions, WorkerSettings
from warmbatch_worker.engines.base import Sequence
from warmbatch_worker.engines.sampler import is_greedy
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Sampling

# Every engine honours these. A field that is added to `Sampling` counts as a logit rule until it is named here.
_PLAIN_SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "allowed_token_ids",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
)


def check_row(engine: str, device: str, settings: WorkerSettings, sequence: Sequence) -> None:
    """Raise `BadRequest` for a field that such a worker would not honour."""
    if engine == "encoder":
        return
    _check_features(engine, device, sequence)
    if engine == "padded":
        _check_for_search(settings.decoding, sequence)
    if engine == "vllm" and sequence.images and sequence.prompt_logprobs is not None:
        raise _unsupported("prompt_logprobs", "The vllm engine scores no prompt with images; use the planned one")
    if (engine, device) == ("vllm", "hpu"):
        _check_for_vllm_gaudi(settings, sequence)


def _check_features(engine: str, device: str, sequence: Sequence) -> None:
    wanted = [(Feature.LOGIT_RULES, field) for field in _logit_rules(sequence)]
    if sequence.prompt_logprobs is not None:
        wanted.append((Feature.PROMPT_SCORES, "prompt_logprobs"))
    if sequence.grammar_state and sequence.grammar_state.plain_grammar is None:
        wanted.append((Feature.GUIDED_THINKING, "thinking_token_budget"))
    for feature, field in wanted:
        if device not in FEATURES[feature].devices(engine):
            lacking = f"`{field}`" if feature == Feature.LOGIT_RULES else feature
            remedy = "use the planned one"
            if device in FEATURES[feature].vllm:
                remedy += ", or --engine vllm"
            raise _unsupported(field, f"On {device}, the {engine} engine does not support {lacking}; {remedy}")


def _logit_rules(sequence: Sequence) -> list[str]:
    """Return the names of the row's fields that ask for `Feature.LOGIT_RULES`."""
    sampling = sequence.params.sampling
    default = Sampling()
    others = (name for name in Sampling.__struct_fields__ if name not in _PLAIN_SAMPLING)
    names = [name for name in others if getattr(sampling, name) != getattr(default, name)]
    if sampling.temperature == 0 and "min_p" in names:  # It never rules out the likeliest token.
        names.remove("min_p")
    if sequence.params.min_tokens:
        names.append("min_tokens")
    return names


def _check_for_vllm_gaudi(settings: WorkerSettings, sequence: Sequence) -> None:
    sampling = sequence.params.sampling
    # Beside a constraint it would count another row's tokens, as `vllm/admission.py` explains.
    for name, neutral in (("frequency_penalty", 0), ("presence_penalty", 0), ("repetition_penalty", 1)):
        if sequence.grammar_state and getattr(sampling, name) != neutral:
            raise _unsupported(name, f"vllm-gaudi cannot combine `{name}` with a constraint or tools; remove it")
    if sequence.grammar_state and not is_greedy(sampling):  # It would draw from another row's random stream.
        raise _unsupported(
            "temperature",
            "vllm-gaudi ignores the seed of a row with a constraint or tools; set `temperature` to 0, or use another "
            "engine",
        )
    # It returns no scores for a step with drafts, and does not check drafts while any row is constrained.
    if _speculates(settings) and sequence.params.logprobs is not None:
        raise _unsupported("logprobs", "With speculation, vllm-gaudi gives no scores; remove `logprobs`")
    if _speculates(settings) and sequence.grammar_state:
        raise _unsupported("structured_outputs", "With speculation, vllm-gaudi takes no constraint or tools")


def _speculates(settings: WorkerSettings) -> bool:
    return bool(settings.speculate) or any(word.startswith(("--spec", "-sc")) for word in settings.vllm_args)


def _check_for_search(decoding: DecodingOptions, sequence: Sequence) -> None:
    params = sequence.params
    search = "--num-beams" if decoding.num_beams > 1 else "--penalty-alpha"
    if sequence.grammar_state and (decoding.is_search or decoding.assistant_model):
        user = search if decoding.is_search else "--assistant-model"
        raise _unsupported("structured_outputs", f"The worker's {user} takes no constraint, tools or thinking budget")
    if decoding.is_search and not is_greedy(params.sampling):
        raise _unsupported("temperature", f"The worker's {search} draws nothing at random; set `temperature` to 0")
    if decoding.is_search and params.logprobs is not None:
        raise _unsupported("logprobs", f"The worker's {search} gives no scores; remove `logprobs` and `best_of`")
    if sequence.sample_index >= decoding.num_beams > 1:
        raise _unsupported("n", f"`n` is above the worker's --num-beams, {decoding.num_beams}; lower it")
    if decoding.num_beams > 1 and params.has_own_end_tokens:
        raise _unsupported("stop_token_ids", "The worker's --num-beams takes no `stop_token_ids`; use `stop`")


def _unsupported(field: str, message: str) -> BadRequest:
    return BadRequest(f"{message}.", field, "unsupported_value")
