"""A worker's options: their one declaration, the tables that name them, and the fingerprints that they make."""

import subprocess
import sys
from string import Formatter

import pytest

from warmbatch.models.worker_options import WorkerOptions
from warmbatch_worker.checkpoints.source import Models, ModelSource
from warmbatch_worker.config import rules
from warmbatch_worker.config.capabilities import OPTIONS
from warmbatch_worker.config.fingerprint import variant_of, vllm_variant_of
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.config.settings import DecodingOptions, Fp8Settings, GaudiOptions, WorkerSettings
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import as_keyword, declared_options, spelling

DECLARED = declared_options(WorkerOptions).keys()
HONOURED_EVERYWHERE = {
    *("revision", "token", "trust_remote_code", "device", "dtype", "engine", "scratch_dir"),
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens"),
}
ASK_FOR_A_FEATURE = {
    *("adapter", "kv_cache_dtype", "speculate", "tensor_parallel", "enable_expert_parallel"),
    *("quantize", "quant_config"),
}
NEED_ANOTHER_OPTION = {"num_speculative_tokens", "vllm_args", "calibration_data", "min_agreement"}


def without_no(names):
    return {name.removeprefix("no_") for name in names}


def test_every_option_says_where_it_is_honoured():
    assert without_no(OPTIONS) == DECLARED - HONOURED_EVERYWHERE - ASK_FOR_A_FEATURE - NEED_ANOTHER_OPTION


def test_the_rules_name_only_options_that_exist():
    names = {*rules.NEEDS_TRANSFORMERS_4, *(rule.option for rule in rules.NEEDS)}
    for name, others in (*rules.EXCLUDES.items(), *rules.EXCLUDES_IN_FP8.items()):
        names |= {name, *others}
    texts = [rule.needed for rule in rules.NEEDS]
    for conflict in (*rules.CONFLICTS, *rules.DEVICE_CONFLICTS):
        texts += [conflict.message, conflict.when.name, *(other.name for other in conflict.others)]
    names |= {name.partition("=")[0] for text in texts for _, name, _, _ in Formatter().parse(text) if name}
    assert without_no(names) - DECLARED == {"when", "other"}


def test_keywords_become_settings():
    options = WorkerOptions(engine="padded", threads=2, bad_words=["a b"], verbose_workers=True, max_new_tokens=5)
    assert options.settings("generate") == WorkerSettings(
        engine="padded",
        threads=2,
        task="generate",
        decoding=DecodingOptions(max_new_tokens=5, bad_words=("a b",)),
        gaudi=GaudiOptions(verbose_workers=True),
    )


@pytest.mark.parametrize(
    ("keywords", "said"),
    [
        ({"max_num_seqs": 0}, "`max_num_seqs=0` is not valid; give a whole number from 1 up"),
        ({"dtype": "half"}, "`dtype='half'` is not valid; give one of auto, float32"),
        ({"parallel_strategy": "ring"}, "give one of deepspeed, native"),
        ({"bad_words": "word"}, "give a list"),
        ({"adapter": "folder"}, "give a list"),
        ({"bucket_internal": True}, "`bucket_internal` needs `bucket_size`"),
        ({"use_kv_cache": False, "reuse_cache": True}, "`use_kv_cache=False` and `reuse_cache` cannot be combined"),
    ],
)
def test_wrong_keywords_are_refused_as_they_were_written(keywords, said):
    with spelling(as_keyword), pytest.raises(Refused, match=said):
        WorkerOptions(**keywords).settings()


def test_the_options_need_no_command_line_and_no_torch():
    check = "import sys, warmbatch.models.worker_options; print(sorted({'typer', 'torch'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "[]"


def test_variants_are_those_that_stored_pins_hold():
    settings = WorkerSettings(kv_cache_dtype="fp8", decoding=DecodingOptions(num_beams=2, assistant_model="small"))
    models = Models(ModelSource("m", "1"), assistant=ModelSource("small", "2"), adapter=ModelSource("a", "0123456789"))
    resolved = ResolvedConfig(
        models=models, settings=settings, device="cpu", engine="padded", dtype="float32", context=64, loader="inc"
    )
    assert (
        variant_of(resolved, "fp8/0123456789")
        == "fp8 23456789, decoding bd5ccb3b, adapter 01234567, 4-bit inc, cache fp8"
    )
    assert vllm_variant_of(WorkerSettings(), "1.0") == "vLLM 1.0"
    with_options = WorkerSettings(vllm_args=("--seed=1",), fp8=Fp8Settings({"observer": "maxabs"}))
    assert vllm_variant_of(with_options, "1.0") == "vLLM 1.0, options 08f74f0f"
