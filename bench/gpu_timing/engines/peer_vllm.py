"""The stage that times vLLM. It may run in another environment, so it imports nothing of warmbatch."""

import time
from functools import partial

import vllm
from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from gpu_timing.records import Plan, Started
from gpu_timing.rounds import Result, time_workloads

ENGINE = "vLLM"
_SAMPLING_FIELDS = ("n", "temperature", "top_p", "max_tokens", "ignore_eos")  # Seeds would slow its sampler down.


def run(plan: Plan) -> None:
    # Left free, a model with random weights would pad its JSON with white space until the token limit.
    structured = {"backend": "guidance", "disable_any_whitespace": True}
    llm = LLM(
        plan.model_folder,
        dtype=plan.dtype,
        enable_prefix_caching=True,
        enforce_eager=plan.is_tiny,
        structured_outputs_config=structured,
    )
    plan.report(Started(engine=ENGINE, description=f"{vllm.__version__} in {plan.dtype}"))
    time_workloads(plan, ENGINE, partial(_run_rows, llm))


def _run_rows(llm: LLM, bodies: list[dict], _deadline: float) -> Result:
    """`chat` cannot be interrupted, so only the end of the process cuts it off."""
    sampling = list(map(_parameters, bodies))
    llm.reset_prefix_cache()
    began = time.perf_counter()
    results = llm.chat([body["messages"] for body in bodies], sampling, use_tqdm=False)
    return Result(
        seconds=time.perf_counter() - began,
        tokens=sum(len(output.token_ids) for result in results for output in result.outputs),
        prompt_tokens=sum(len(result.prompt_token_ids) for result in results),
        is_complete=True,
    )


def _parameters(body: dict) -> SamplingParams:
    constraint = body.get("structured_outputs")
    schema = constraint and StructuredOutputsParams(**constraint, disable_any_whitespace=True)
    return SamplingParams(**{key: body[key] for key in _SAMPLING_FIELDS if key in body}, structured_outputs=schema)
