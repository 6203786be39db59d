"""How many copies of an embedding model run, and which layers each of a copy's devices gets."""

import pytest
import torch

from support.models.encoders import save_plain_encoder
from warmbatch.local.dev_fleet import _commands
from warmbatch.models.worker_options import WorkerOptions
from warmbatch_worker.checkpoints.model import load_encoder
from warmbatch_worker.checkpoints.source import Models, find_model
from warmbatch_worker.config.fingerprint import pinned_settings, run_digest
from warmbatch_worker.config.layer_partition import stage_layers
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.engines.encoder.stage import PipelineStage
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading.fit import WeightSizes, check_fit
from warmbatch_worker.startup.copies import on_every_card
from warmbatch_worker.startup.resolve import resolve_without_device


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A model of three layers."""
    return Models(find_model(str(save_plain_encoder(tmp_path_factory.mktemp("encoder")))))


def pretend_cuda(monkeypatch, cards):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cards > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)


@pytest.mark.parametrize(
    ("cards", "options", "copies"),
    [
        (8, {}, 8),
        (8, {"task": "embed", "device": "cuda"}, 8),
        (8, {"pipeline_parallel": 3}, 2),
        (8, {"data_parallel": 1}, 1),
        (8, {"data_parallel": 3}, 3),
        (8, {"device": "cpu"}, 1),
        (8, {"task": "generate"}, 1),
        (1, {}, 1),
        (1, {"pipeline_parallel": 2}, 1),
        (0, {}, 1),
    ],
    ids=str,
)
def test_copies_fill_the_cards_and_change_no_digest_or_pin(encoder, monkeypatch, cards, options, copies):
    pretend_cuda(monkeypatch, cards)
    settings = on_every_card(encoder, WorkerSettings(**options))
    assert (settings.copies, run_digest(settings, encoder), pinned_settings(settings, encoder)) == (copies, "", "")


@pytest.mark.parametrize("options", [{}, {"data_parallel": 1}, {"data_parallel": 1, "engine": "vllm"}], ids=str)
def test_a_model_that_generates_keeps_to_one_card(model_folder, monkeypatch, options):
    pretend_cuda(monkeypatch, 8)
    models = Models(find_model(str(model_folder)))
    assert resolve_without_device(models, on_every_card(models, WorkerSettings(**options)), "cuda").ranks == 1


@pytest.mark.parametrize(("models", "each", "limited"), [(["a"], 1, 0), (["a"], 2, 2), (["a", "b"], 1, 2)])
def test_workers_that_share_a_machine_run_one_copy_each(models, each, limited):
    assert sum("--data-parallel=1" in words for words in _commands(models, each, 8000).values()) == limited


@pytest.mark.parametrize(("layers", "stages", "expected"), [(12, 4, (3, 3, 3, 3)), (6, 4, (1, 2, 1, 2)), (3, 1, (3,))])
def test_layers_are_split_as_evenly_as_they_divide(layers, stages, expected):
    assert stage_layers(layers, stages, None) == expected


@pytest.mark.parametrize(("partition", "expected"), [(None, [[0], [1, 2]]), ("2, 1", [[0, 1], [2]])])
def test_each_stage_holds_its_layers_and_the_largest_must_fit(encoder, partition, expected):
    settings = WorkerOptions(pipeline_parallel=2, layer_partition=partition, dtype="float32").settings()
    resolved = resolve_without_device(encoder, settings, "cpu")
    model = load_encoder(encoder.main, torch.float32)
    numbers = {layer.output.dense: number for number, layer in enumerate(model.encoder.layer)}
    stages = [PipelineStage(model, resolved.embedding, 16, number, resolved.stage_layers) for number in range(2)]
    assert [[numbers[layer.down] for layer in stage.layers] for stage in stages] == expected
    needed, _ = check_fit(resolved, WeightSizes(3000), free=2**30)
    assert needed == pytest.approx(2000 * 4 * 1.1, abs=1)


@pytest.mark.parametrize(
    ("stages", "partition", "said"),
    [
        (2, "3,0", "give each stage's layers, from 1 up"),
        (2, "1;2", "give each stage's layers"),
        (2, [1, 2], "in one string"),
        (1, "1,2", "needs --pipeline-parallel with as many stages"),
        (2, "1,1,1", "needs --pipeline-parallel with as many stages"),
        (2, "2,2", "adds up to 4, but the model has 3 layers"),
        (4, None, "is 4, but the model has 3 layers"),
    ],
)
def test_a_wrong_partition_is_refused(encoder, stages, partition, said):
    options = WorkerOptions(pipeline_parallel=stages, layer_partition=partition)
    with pytest.raises(Refused, match=said):
        resolve_without_device(encoder, options.settings(), "cpu")
