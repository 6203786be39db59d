"""`--quantize int8`, from the options to the answers."""

import pytest
import torch

from support.models.adapters import save_loras
from support.models.decoders import save_model
from support.workers import choices, request, worker_for
from warmbatch.models.worker_options import WorkerOptions
from warmbatch_worker.config.fingerprint import is_variant_for, run_digest
from warmbatch_worker.config.settings import LoadingOptions, QuantizeSettings, WorkerSettings
from warmbatch_worker.errors import Refused
from warmbatch_worker.request import Request

PROMPTS = tuple(Request([[3 + (7 * row + at) % 200 for at in range(9)]], seed=0) for row in range(8))
INT8 = QuantizeSettings(prompts=PROMPTS, min_agreement=0.5)


def first_logprobs(worker, adapter=""):
    rows = choices(worker, [request(length, 1, logprobs=1, adapter=adapter) for length in range(5, 60, 6)])
    return torch.tensor([own[0].logprobs[0].token.logprob for own in rows])


@pytest.mark.parametrize("variant", ["llama-wide", "gpt2", "qwen2-moe"])
def test_answers_are_close_to_the_originals_and_pass_the_self_check(tmp_path, variant):
    model = save_model(tmp_path, variant=variant)
    worker = worker_for(model, int8=INT8, always_check=True)
    assert (worker.profile.variant, worker.profile.agreement > 0.5) == ("int8", True)
    assert 1e-5 < (first_logprobs(worker) - first_logprobs(worker_for(model))).abs().median() < 0.1


def test_a_row_keeps_its_adapter(tmp_path):
    model, adapters = save_model(tmp_path / "model"), save_loras(tmp_path)
    worker = worker_for(model, adapter=adapters, int8=INT8)
    exact = first_logprobs(worker_for(model, adapter=adapters), "all")
    with_it, without = ((first_logprobs(worker, name) - exact).abs().median() for name in ("all", ""))
    assert with_it < without / 3


def test_the_original_runs_once_for_a_store_and_a_low_agreement_is_refused(tmp_path, caplog):
    model = save_model(tmp_path / "model", variant="llama-wide")
    caplog.set_level("INFO")
    agreement = worker_for(model, int8=INT8, store=tmp_path / "store").profile.agreement
    with pytest.raises(Refused, match=f"In int8 the model picks {agreement:.1%} .* leave int8 out, or accept less"):
        worker_for(model, int8=QuantizeSettings(prompts=PROMPTS, min_agreement=1.01), store=tmp_path / "store")
    assert caplog.text.count("Running the original model") == 1


def test_it_is_part_of_the_fingerprint(tmp_path):
    models = WorkerOptions().find_models(str(save_model(tmp_path)))
    plain, int8 = WorkerSettings(), WorkerOptions(quantize="int8").settings()
    assert run_digest(plain, models) != run_digest(int8, models)
    matches = [is_variant_for(variant, each, models) for each in (plain, int8) for variant in ("", "int8")]
    assert matches == [True, False, False, True]


@pytest.mark.parametrize(
    "settings",
    [
        {"engine": "padded"},
        {"static_shapes": True},
        {"tensor_parallel": 2},
        {"takes_new_weights": True},
        {"loading": LoadingOptions(disk_offload=True)},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_what_cannot_have_it_is_refused(tmp_path, settings):
    with pytest.raises(Refused, match="int8"):
        worker_for(save_model(tmp_path), int8=INT8, **settings)


def test_a_configuration_for_fp8_is_not_ignored():
    with pytest.raises(Refused, match="QUANT_CONFIG turns FP8 on"):
        WorkerOptions(quantize="int8", quant_config="fp8.json").settings()
