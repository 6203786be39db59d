"""The engine that `auto` takes on Gaudi where nothing was measured. None of it needs the bridge."""

import json
import subprocess
import sys

import pytest

from warmbatch_worker.checkpoints.outline import read_outline
from warmbatch_worker.checkpoints.source import Models, ModelSource
from warmbatch_worker.config.engine_choice import choose_engine, with_gaudi_default
from warmbatch_worker.config.settings import DecodingOptions, Fp8Settings, GaudiOptions, LoadingOptions, WorkerSettings
from warmbatch_worker.errors import Refused

OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "own.Own"}}


def described(folder, config):
    (folder / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    return Models(ModelSource("the-model", "v1", folder, trust_remote_code=True))


def engine_on_gaudi(models, settings, objection=None):
    outline = read_outline(models.main)
    return choose_engine(settings, models, "hpu", outline, outline.runs_own_code, lambda: objection)


@pytest.mark.parametrize(
    ("config", "options", "engine"),
    [
        ({"model_type": "llama"}, {}, "padded"),
        ({"model_type": "idefics3", "text_config": {"model_type": "llama"}}, {}, "planned"),
        ({"model_type": "qwen2_vl"}, {}, "planned"),
        ({"model_type": "opt"}, {}, "padded"),
        ({"model_type": "mpt"} | OWN_CODE, {}, "padded"),
        ({"model_type": "phi3"}, {}, "planned"),
        ({"model_type": "qwen2", "use_sliding_window": True}, {}, "planned"),
        ({"model_type": "llama"}, {"task": "score"}, "planned"),
        ({"model_type": "llama"}, {"speculate": "ngram"}, "planned"),
        ({"model_type": "llama"}, {"loading": LoadingOptions(disk_offload=True)}, "planned"),
        ({"model_type": "qwen3_moe"}, {}, "padded"),
        ({"model_type": "qwen3_moe"}, {"fp8": Fp8Settings()}, "planned"),
        ({"model_type": "olmo"}, {}, "planned"),
        ({"model_type": "olmo"}, {"engine": "padded"}, "padded"),
        ({"model_type": "olmo"}, {"static_shapes": False}, "padded"),
        ({"model_type": "phi3"}, {"decoding": DecodingOptions(penalty_alpha=0.6, contrastive_top_k=4)}, "padded"),
        ({"model_type": "llama"} | OWN_CODE, {"engine": "planned"}, "planned"),
    ],
)
def test_the_engine_is_known_before_the_device_opens(tmp_path, config, options, engine):
    models, settings = described(tmp_path, config), WorkerSettings(**options)
    assert (with_gaudi_default(settings, models).engine, engine_on_gaudi(models, settings)) == (engine, engine)


@pytest.mark.parametrize(
    ("config", "options", "cause", "offers_planned"),
    [
        ({"model_type": "olmo"}, {}, "no static shapes for olmo.*it failed its trial", False),
        ({"model_type": "baichuan"} | OWN_CODE, {}, "runs its own code", False),
        ({"model_type": "llama"} | OWN_CODE, {}, "runs its own code", True),
        ({"model_type": "phi3"}, {"gaudi": GaudiOptions(attn_softmax_bf16=True)}, "has no --attn-softmax-bf16", False),
    ],
)
def test_no_default_compiles_for_every_token(tmp_path, config, options, cause, offers_planned):
    with pytest.raises(Refused, match=f"{cause}.*compiles for every token.*--engine vllm.*--engine padded") as refusal:
        engine_on_gaudi(described(tmp_path, config), WorkerSettings(**options), "it failed its trial")
    assert ("--engine planned" in str(refusal.value)) == offers_planned


def test_a_failed_trial_does_not_change_the_engine_that_the_card_was_opened_for(tmp_path):
    models, settings = (
        described(tmp_path, {"model_type": "opt"}),
        WorkerSettings(loading=LoadingOptions(disk_offload=True)),
    )
    assert with_gaudi_default(settings, models).engine == "planned"
    with pytest.raises(Refused, match="it failed its trial; use --engine padded"):
        engine_on_gaudi(models, settings, "it failed its trial")


@pytest.mark.parametrize(
    ("options", "remedy"),
    [({"engine": "padded"}, "use --engine planned"), ({"tensor_parallel": 2}, "without --enable-expert-parallel")],
)
def test_fp8_is_refused_for_experts_that_optimum_habana_never_calls(tmp_path, options, remedy):
    with pytest.raises(Refused, match=f"no FP8 for the experts of qwen3_moe models; .*{remedy}"):
        engine_on_gaudi(described(tmp_path, {"model_type": "qwen3_moe"}), WorkerSettings(fp8=Fp8Settings(), **options))


@pytest.mark.parametrize(
    ("config", "engine"),
    [
        ({"model_type": "bert"}, "encoder"),
        ({"model_type": "t5", "architectures": ["T5EncoderModel"]}, "encoder"),
        ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}, "padded"),
        ({"model_type": ["llama"]}, "auto"),
        ("{", "auto"),
        ("[1]", "auto"),
    ],
)
def test_encoders_are_recognized_and_a_damaged_configuration_is_left_to_the_start_up(tmp_path, config, engine):
    assert with_gaudi_default(WorkerSettings(), described(tmp_path, config)).engine == engine


def test_finding_the_default_loads_no_torch(tmp_path):
    described(tmp_path, {"model_type": "phi3"})
    program = (
        "import sys, pathlib\n"
        "from warmbatch_worker.checkpoints.source import Models, ModelSource\n"
        "from warmbatch_worker.config.engine_choice import WorkerSettings, with_gaudi_default\n"
        "models = Models(ModelSource('m', 'v1', pathlib.Path(sys.argv[1])))\n"
        "print(with_gaudi_default(WorkerSettings(), models).engine, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True) == "planned False\n"
