"""The planned engine shows images to a model as transformers does, and computes each only once."""

import json

import PIL.Image
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from support.images import CAT, DOG, ROWS, TALL, image_request, scored_answers, stock_answers
from support.models.vision import VISION_MODELS, picture, save_vision_model
from support.workers import choices, worker_for
from warmbatch_worker.architectures.table import model_types
from warmbatch_worker.checkpoints.source import Models, find_model
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.devices.choose import open_device
from warmbatch_worker.engines.planned.images.encoder import ImageEncoder
from warmbatch_worker.engines.planned.torch_backend.backend import TorchBackend
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.loading.quantization.calibration import run_to_end
from warmbatch_worker.request import Constraint, Encoding
from warmbatch_worker.startup.resolve import resolve_config

SMALL_STEPS = {"max_num_batched_tokens": 50}  # So that steps end within images.


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Return a function that gives a kind's folder, its model and transformers' answers to `ROWS`."""
    known = {}

    def get(kind):
        if kind not in known:
            folder = tmp_path_factory.mktemp(kind)
            model = save_vision_model(folder, kind)
            known[kind] = folder, model, stock_answers(model, folder, ROWS)
        return known[kind]

    return get


@pytest.fixture(scope="module")
def worker(saved):
    return worker_for(saved("idefics3")[0], **SMALL_STEPS)


def test_every_type_that_claims_images_is_tested():
    assert sorted(VISION_MODELS) == model_types(lambda each: each.vision)


@pytest.mark.parametrize("kind", VISION_MODELS)
def test_the_answers_are_those_of_transformers(saved, kind):
    folder, _, expected = saved(kind)
    assert expected[0] != expected[2], "the model must tell two images apart"
    assert scored_answers(worker_for(folder, **SMALL_STEPS), ROWS) == expected


@pytest.mark.main_environment_only
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl"])
def test_torchs_operations_give_them_too(saved, kind, monkeypatch):
    folder, _, expected = saved(kind)
    monkeypatch.setattr(ResolvedConfig, "runs_cpu_kernels", lambda *_: False)
    worker = worker_for(folder, **SMALL_STEPS)
    assert isinstance(worker.engine.backend, TorchBackend)
    assert scored_answers(worker, ROWS) == expected


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen3_vl"])
def test_static_shapes_give_them_too(saved, kind):
    folder, _, expected = saved(kind)
    worker = worker_for(folder, static_shapes=True, max_num_batched_tokens=128, max_model_len=256)
    assert scored_answers(worker, ROWS) == expected


def test_drafted_tokens_are_rotated_like_the_others(saved, monkeypatch):
    folder, model, _ = saved("qwen2_vl")
    worker = worker_for(folder, speculate="ngram")
    monkeypatch.setattr(worker.engine.speculator.costs.__class__, "of", lambda *_: 1.0)
    rows = [[CAT, "a b a b a b"]]
    request = image_request(rows[0], 40)
    (sequence,) = worker.processor.to_sequences(request, 0.0)
    run_to_end(worker.engine, [sequence])
    assert sequence.drafted
    assert sequence.tokens == stock_answers(model, folder, rows, 40)[0][0]


def test_an_image_is_encoded_and_prefilled_once_and_no_other_shares_it(worker, monkeypatch):
    encoded = []
    encode = ImageEncoder._encode
    monkeypatch.setattr(ImageEncoder, "_encode", lambda *given: encoded.append(1) or encode(*given))
    worker.engine.reset()
    rows = [[image, question] for question in ("a?", "b?", "c?") for image in (CAT, DOG)] + [["Text first", CAT]]
    sequences = [each for parts in rows for each in worker.processor.to_sequences(image_request(parts), 0.0)]
    run_to_end(worker.engine, sequences)
    assert len(encoded) == 2
    image_tokens = len(sequences[0].images.images[0].positions)
    assert sum(each.prompt_computed > image_tokens for each in sequences) == 3
    assert sum(each.prompt_computed < 20 for each in sequences) == 4


PARTS = [CAT, DOG, TALL, "the sky", "is\n"]


@pytest.fixture(scope="module")
def crowded(saved):
    """Return a worker whose cache is so small that it must preempt."""
    return worker_for(saved("gemma3")[0], kv_cache_memory_bytes=5 * 64 * 3 * 2 * 16 * 4 * 3, **SMALL_STEPS)


@settings(max_examples=8, phases=[Phase.generate])
@given(st.lists(st.lists(st.integers(0, len(PARTS) - 1), min_size=1, max_size=3), min_size=2, max_size=6))
def test_a_rows_answer_has_the_same_bits_in_any_batch(crowded, drawn):
    rows = [[PARTS[index] for index in indices] for indices in drawn]
    together = scored_answers(crowded, rows)
    for parts, answer in zip(rows, together, strict=True):
        crowded.engine.reset()
        assert scored_answers(crowded, [parts]) == [answer]


def test_rotation_transparency_and_cmyk_go_through_the_models_own_processor(saved, worker):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    images = [picture(4, format="JPEG", exif=exif), picture(5, mode="RGBA"), picture(6, mode="CMYK", format="JPEG")]
    rows = [[image, "What?"] for image in [*images, picture(7, mode="L"), picture(8, mode="P", format="GIF")]]
    folder, model, _ = saved("idefics3")
    assert scored_answers(worker, rows) == stock_answers(model, folder, rows)


def test_a_constraint_holds_beside_an_image(worker):
    request = image_request([CAT, "What?"], 9, constraint=Constraint("choice", '["cat", "dog"]'))
    assert choices(worker, [request])[0][0].text in ("cat", "dog")


def test_a_placeholder_in_a_users_text_stays_text(worker):
    (plain,), (spelled,) = (
        worker.processor.to_sequences(image_request([CAT, text]), 0.0) for text in ("", "<image> <image>")
    )
    token = plain.prompt[plain.images.images[0].positions[0]]
    assert spelled.prompt.count(token) == plain.prompt.count(token)


def refusal(worker, request):
    with pytest.raises(BadRequest) as refused:
        for sequence in worker.processor.to_sequences(request, 0.0):
            worker.engine.check(sequence)
    return str(refused.value)


def test_a_row_that_the_worker_cannot_take_fails_with_the_remedy(saved, worker, model_folder):
    request = image_request([CAT, "What?"])
    assert "takes no images; use a vision-language model" in refusal(worker_for(model_folder), request)
    padded = worker_for(saved("llava")[0], engine="padded")
    assert "use --engine planned" in refusal(padded, request)
    assert scored_answers(padded, ROWS[-1:]) == saved("llava")[2][-1:]
    gemma = saved("gemma3")[0]
    assert "--max-num-batched-tokens" in refusal(worker_for(gemma, max_num_batched_tokens=20), request)
    assert "--engine vllm" in refusal(worker_for(gemma, static_shapes=True, max_model_len=128), request)
    assert "cannot be truncated" in refusal(worker, replace(request, encoding=Encoding(truncate_prompt_tokens=9)))
    assert "the context holds" in refusal(worker, image_request([CAT] * 9))
    thin = request.with_images([replace(request.images[0], width=900, height=2)])
    assert "900 by 2 pixels" in refusal(worker_for(saved("qwen2_vl")[0]), thin)


def test_a_template_that_drops_an_image_fails_the_row(tmp_path):
    save_vision_model(tmp_path, "llava")
    path = tmp_path / "chat_template.jinja"
    path.write_text(path.read_text().replace("<image>", ""))
    assert "a place for 0 of the row's 1 images" in refusal(worker_for(tmp_path), image_request([CAT, "What?"]))


def test_the_processors_template_wins_over_the_tokenizers(tmp_path, saved):
    save_vision_model(tmp_path, "llava")
    template = (tmp_path / "chat_template.jinja").read_text()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    (tmp_path / "chat_template.jinja").write_text("{{ 'text alone: ' + messages[0].content }}")
    assert scored_answers(worker_for(tmp_path), ROWS[:1]) == saved("llava")[2][:1]


def test_a_checkpoint_without_its_vision_encoder_answers_only_text(tmp_path, saved):
    save_vision_model(tmp_path, "llava")
    weights = load_file(path := tmp_path / "model.safetensors")
    save_file({name: each for name, each in weights.items() if "projector" not in name}, path, {"format": "pt"})
    worker = worker_for(tmp_path)
    assert "has no weights for" in refusal(worker, image_request([CAT]))
    assert scored_answers(worker, ROWS[-1:]) == saved("llava")[2][-1:]


def test_qwens_first_form_of_the_configuration(tmp_path, saved):
    save_vision_model(tmp_path, "qwen2_vl")
    config = json.loads((tmp_path / "config.json").read_text())
    text = {name: value for name, value in config.pop("text_config").items() if not name.startswith("rope")}
    rope = {"rope_scaling": {"type": "mrope", "mrope_section": [4, 2, 2]}, "rope_theta": 100.0}
    (tmp_path / "config.json").write_text(json.dumps(text | rope | config))
    assert scored_answers(worker_for(tmp_path), ROWS) == saved("qwen2_vl")[2]


def test_the_check_of_memory_counts_the_vision_encoder(saved):
    folder, model, _ = saved("qwen2_vl")
    planned, padded = (
        resolve_config(Models(find_model(str(folder))), settings, open_device(settings)).weight_bytes
        for settings in (WorkerSettings(dtype="float32", engine=engine) for engine in ("planned", "padded"))
    )
    assert planned / padded == pytest.approx(
        1 / (1 - model.model.visual.num_parameters() / model.num_parameters()), 1e-3
    )


def test_new_weights_bring_their_vision_encoder(tmp_path, saved):
    worker = worker_for(saved("llava")[0], takes_new_weights=True)
    scored_answers(worker, ROWS[:1])
    model = save_vision_model(tmp_path, "llava", seed=1)
    worker.swap_weights(Models(find_model(str(tmp_path))))
    assert scored_answers(worker, ROWS[:1]) == stock_answers(model, tmp_path, ROWS[:1])
