"""Runs each sequence as one request to vLLM's engine. Our own stop conditions apply too, and may end it sooner."""

import copy
import json
import time
from itertools import count
from typing import Any

import msgspec
import vllm
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.engines.base import Score, Sequence
from warmbatch_worker.engines.row_checks import check_row
from warmbatch_worker.engines.vllm.admission import Admission
from warmbatch_worker.errors import BadRequest, WarmbatchError, first_line
from warmbatch_worker.result import Failure


class VllmEngine:
    def __init__(self, engine: Any, device: str, settings: WorkerSettings, adapters: list[Any]) -> None:
        self._engine = engine
        self._device = device
        self._settings = settings
        self._adapters = [None, *adapters]
        self._admission = Admission(mixes_up_rows=device == "hpu")
        self._numbers = count()
        self._open: dict[str, Sequence] = {}
        self._added_at: dict[str, float] = {}  # For the requests that have no token yet.
        self._refused: list[Sequence] = []

    @property
    def has_room(self) -> bool:
        return len(self._open) + len(self._admission.waiting) < 2 * self._settings.max_num_seqs

    def check(self, sequence: Sequence) -> None:
        check_row("vllm", self._device, self._settings, sequence)
        if len(sequence.prompt) >= self._engine.model_config.max_model_len:  # Even to score a prompt, it adds a token.
            raise BadRequest("The prompt fills vLLM's whole context; shorten it.", "prompt", "context_length_exceeded")

    def add(self, sequences: list[Sequence]) -> None:
        """Queue the sequences by prompt. vLLM takes them in turn, so its prefix cache holds what the next one needs."""
        self._admission.waiting += sorted(sequences, key=lambda sequence: sequence.prefix_order)

    def _start_waiting(self) -> None:
        for sequence in self._admission.admit():
            name = str(next(self._numbers))
            params = sequence.params
            try:
                self._engine.add_request(
                    name, _vllm_prompt(sequence), _vllm_params(sequence), lora_request=self._adapters[params.adapter]
                )
            except Exception as error:
                if not isinstance(error, ValueError) and "Validation" not in type(error).__name__:
                    raise
                sequence.failure = Failure("unsupported_value", f"vLLM refused the row: {first_line(error)}.")
                self._refused.append(sequence)
            else:
                sequence.grammar_state = None  # vLLM follows the grammar, and may spell forced text in other tokens.
                self._open[name] = sequence
                self._added_at[name] = time.perf_counter()

    def step(self) -> list[Sequence]:
        self._start_waiting()
        finished = self._refused
        self._refused = []
        outputs = self._engine.step() if self._open else []
        for output in outputs:
            if sequence := self._open.get(output.request_id):
                self._record_output(sequence, output)
                if sequence.finished:
                    finished.append(sequence)
        self.abort(finished)
        return finished

    def abort(self, sequences: list[Sequence]) -> None:
        if not (aborted := set(sequences)):
            return
        self._admission.remove(aborted)
        self._refused = [sequence for sequence in self._refused if sequence not in aborted]
        names = [name for name, sequence in self._open.items() if sequence in aborted]
        self._engine.abort_request(names)
        for name in names:
            del self._open[name]
            self._added_at.pop(name, None)

    def reset(self) -> None:
        self.abort([*self._open.values(), *self._refused, *self._admission.waiting])
        self._engine.reset_prefix_cache()

    def _record_output(self, sequence: Sequence, output: Any) -> None:
        (answer,) = output.outputs
        if added_at := self._added_at.pop(output.request_id, None):
            sequence.first_token_seconds = time.perf_counter() - added_at
            sequence.prompt_computed = len(sequence.prompt) - (output.num_cached_tokens or 0)
        if sequence.prompt_logprobs is not None and output.prompt_logprobs:
            scored = list(zip(sequence.prompt, output.prompt_logprobs, strict=True))[sequence.given_tokens :]
            sequence.prompt_scores = [_score(*pair, sequence.prompt_logprobs) for pair in scored]
        for at, token in enumerate(answer.token_ids):
            if not sequence.finished:
                wanted = sequence.params.logprobs
                sequence.append(token, None if wanted is None else _score(token, answer.logprobs[at], wanted))
        if output.finished and not sequence.finished:
            if answer.finish_reason not in ("stop", "length"):
                raise WarmbatchError(f"vLLM ended a row with {answer.finish_reason!r}; see its log.")
            sequence.finish_reason = answer.finish_reason


def _vllm_prompt(sequence: Sequence) -> dict[str, Any]:
    prompt = {"prompt_token_ids": sequence.prompt, "cache_salt": sequence.params.cache_salt.encode().hex() or None}
    if not sequence.images:
        return prompt
    return prompt | {  # vLLM expands each placeholder itself.
        "prompt_token_ids": sequence.images.short_prompt,
        "multi_modal_data": {"image": [image.picture() for image in sequence.images.images]},
    }


def _vllm_params(sequence: Sequence) -> Any:
    params = sequence.params
    # Every field of `Sampling` has vLLM's name. vLLM may change a list or a map, so it gets copies.
    sampling = {name: copy.copy(value) for name, value in msgspec.structs.asdict(params.sampling).items()}
    sampling["logit_bias"] = sampling["logit_bias"] or None
    structured_outputs = None
    if sequence.grammar_state:
        structured_outputs = StructuredOutputsParams(grammar=_as_lark(sequence.grammar_state.plain_grammar or ""))
    return vllm.SamplingParams(
        **sampling,
        seed=sequence.seed % 2**63,
        max_tokens=max(1, params.max_tokens),
        min_tokens=params.min_tokens,
        ignore_eos=True,
        stop_token_ids=sorted(params.end_tokens),
        logprobs=params.logprobs,
        prompt_logprobs=sequence.prompt_logprobs,
        structured_outputs=structured_outputs,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )


def _as_lark(grammar: str) -> str:
    """Return the grammar in Lark, the only one of llguidance's notations that vLLM takes."""
    if not grammar.startswith("{"):
        return grammar
    (only,) = json.loads(grammar)["grammars"]
    return only.get("lark_grammar") or f"start: %json {json.dumps(only['json_schema'])}"


def _score(token: int, logprobs: dict[int, Any], alternatives: int) -> Score:
    likeliest = sorted(logprobs.items(), key=lambda pair: pair[1].rank)[:alternatives]
    return Score(logprobs[token].logprob, logprobs[token].rank, [(other, each.logprob) for other, each in likeliest])
