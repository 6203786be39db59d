"""A type that nobody has listed runs on the planned engine only where that gives transformers' own tokens."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from transformers.masking_utils import create_causal_mask, sliding_window_overlay
from transformers.models.olmo import modeling_olmo

from support.engines import backend_of, generate, make_sequence
from support.models.decoders import CONTEXT, byte_level_tokenizer
from support.models.walk import generating_configs, model_of, place_of, tiny_config
from support.workers import SEARCH_ROWS, prompt_of, request, stock_tokens, tokens, worker_for
from warmbatch_worker.errors import Refused
from warmbatch_worker.selfcheck.trial import why_trial_fails

PAGE = (Path(__file__).parents[2] / "docs/reference/models/model-types.md").read_text()
PROMPTS = [prompt_of(140), prompt_of(140)[:70] + prompt_of(9), prompt_of(3)]


def gives_transformers_tokens(config, kind):
    sequences = [make_sequence(prompt, 4) for prompt in PROMPTS]
    generate(backend_of(kind, model_of(config)), sequences, blocks=8, budget=100)
    model = model_of(tiny_config(config.model_type))
    for one in sequences:
        best = model(torch.tensor([one.prompt + one.tokens[:-1]])).logits[0, -4:].log_softmax(-1).max(-1)
        is_close = [score.logprob for score in one.scores] == pytest.approx(best.values.tolist(), abs=3e-3)
        if one.tokens != best.indices.tolist() or not is_close:
            return False
    return True


@pytest.mark.slow
@pytest.mark.main_environment_only
@pytest.mark.filterwarnings("ignore")
def test_each_causal_type_runs_where_the_docs_say_and_none_gives_other_tokens():
    places = {}
    wrong = []
    for config in generating_configs():
        places[config.model_type] = place = place_of(config)
        kind = "torch" if place == "Mixtures after a trial" else "cpu"
        if place != "Padded" and not gives_transformers_tokens(config, kind):
            wrong.append(config.model_type)
    assert wrong == []
    assert sum(place != "Padded" for place in places.values()) >= 40
    rows = re.findall(r"^\| (Listed|After a trial|Mixtures after a trial|Padded) \| (`.*) \|$", PAGE, re.MULTILINE)
    documented = {name: place for place, names in rows for name in re.findall(r"`(.*?)`", names)}
    if f"transformers {transformers.__version__.rpartition('.')[0]} " not in PAGE:  # Another release has other types.
        places = {name: place for name, place in places.items() if name in documented}
        documented = {name: documented[name] for name in places}
    assert documented == places


def saved(folder, model_type, **overrides):
    model = model_of(tiny_config(model_type, **overrides))
    model.save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("model_type", "options", "engine"),
    [
        ("cohere2", {}, "planned"),
        pytest.param("olmoe", {}, "planned", marks=pytest.mark.main_environment_only),
        pytest.param("olmo", {"static_shapes": True, "max_model_len": 128}, "planned", marks=pytest.mark.slow),
        ("diffllama", {}, "padded"),
        ("lfm2", {}, "padded"),
        # Padding would change the answers of these.
        pytest.param("cpmant", {}, "padded", marks=pytest.mark.main_environment_only),
        ("rwkv", {}, "padded"),
        ("trocr", {}, "padded"),
    ],
)
def test_a_worker_takes_the_engine_that_the_trial_allows(tmp_path, model_type, options, engine):
    model = saved(tmp_path, model_type)
    worker = worker_for(tmp_path, **options)
    assert worker.profile.engine == engine
    assert tokens(worker, [request(*row) for row in SEARCH_ROWS]) == stock_tokens(model, SEARCH_ROWS)


@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [
        ("lfm2", {}, "has layers of the kind `conv`"),
        ("olmo", {"tensor_parallel": 2}, "only on one rank"),
        ("olmoe", {"static_shapes": True}, "no static shapes for the experts of olmoe"),
    ],
)
def test_asking_for_the_planned_engine_does_not_skip_the_trial(tmp_path, model_type, options, cause):
    saved(tmp_path, model_type)
    with pytest.raises(Refused, match=f"{cause}.*use --engine padded"):
        worker_for(tmp_path, engine="planned", **options)


def objection_to_olmo():
    return why_trial_fails(tiny_config("olmo"), 4096, "cpu", has_static_shapes=False)


def test_a_window_far_beyond_the_trials_texts_is_noticed(monkeypatch):
    def windowed(**arguments):
        return create_causal_mask(**arguments, and_mask_function=sliding_window_overlay(4000))

    assert objection_to_olmo() is None
    monkeypatch.setattr(modeling_olmo, "create_causal_mask", windowed)
    assert objection_to_olmo() == "this olmo model has an attention mask of its own"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda states: (states * (1 + torch.arange(states.shape[1]) // 8192)[:, None], {}), "place in the batch"),
        (lambda states: (states, {"topk": 2048}), "attention that takes `topk`"),
        (lambda states: (states + 0.01 * states.roll(1, 1), {}), "other log-probabilities"),
    ],
    ids=["late scaling", "sparse attention", "a weak convolution"],
)
def test_code_that_a_flat_batch_would_break_is_noticed(monkeypatch, change, cause):
    own = modeling_olmo.OlmoAttention.forward

    def changed(module, hidden_states, **arguments):
        states, more = change(hidden_states)
        return own(module, states, **arguments, **more)

    monkeypatch.setattr(modeling_olmo.OlmoAttention, "forward", changed)
    assert cause in objection_to_olmo()


def test_the_trial_leaves_the_configuration_and_the_random_numbers_alone():
    config = tiny_config("cohere2")
    before = config.to_dict(), torch.get_rng_state().tolist()
    assert why_trial_fails(config, CONTEXT, "cuda", has_static_shapes=False) is None
    assert (config.to_dict(), torch.get_rng_state().tolist()) == before
