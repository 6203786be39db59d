"""One team learns nothing of another's rows from what its own jobs cost."""

import time

import pytest

from support.batches import completion, line
from support.models.encoders import save_plain_encoder
from support.workers import worker_for
from warmbatch.fleet.options import SubmitOptions
from warmbatch.fleet.submission import submitted_job
from warmbatch.jobs.create.inputs import open_input, shard_input
from warmbatch.jobs.finalize import finalize
from warmbatch.jobs.options import check_options
from warmbatch.jobs.progress.job_progress import JobProgress
from warmbatch.jobs.records import write_job
from warmbatch.local.executor import run_shards
from warmbatch.storage.files.local import LocalFile
from warmbatch.storage.store.directory import DirectoryStore
from warmbatch_worker.errors import Refused
from warmbatch_worker.request import Embedding, Request

SECRET = "The launch is on the third of May, and nobody else may know."


@pytest.fixture
def store(tmp_path):
    return DirectoryStore(tmp_path / "store")


def stored_job(store, team, text, **options):
    (path := store.root.with_name("input")).write_text(text)
    options = check_options(SubmitOptions, {"team": team, **options})
    with open_input(LocalFile(path), options, "model") as source:
        job = submitted_job(
            options,
            now=time.time(),
            input_name="input",
            model="model",
            input_digest=source.digest,
            prompt_spec=source.prompt_spec,
            endpoint=source.endpoint,
        )
        write_job(store, job)
        return job, shard_input(store, job, source)


def computed_tokens(store, worker, job, manifest):
    worker.restart()
    run_shards(store, job, manifest, [0], worker, lambda _: None)
    assert finalize(store, job, time.time())
    return JobProgress.from_store(store, job.id, manifest).counters.prompt_computed


def test_a_prefix_is_shared_within_a_team_and_no_salt_reaches_another(store, model_folder):
    worker = worker_for(model_folder, engine="planned")

    def cost(team, salt):
        job, manifest = stored_job(store, team, line("a", completion(SECRET, cache_salt=salt)))
        return computed_tokens(store, worker, job, manifest)

    whole = cost("a", "")
    assert cost("a", "") < whole / 2
    assert [cost(team, salt) for team in ("b", "default") for salt in ("", "a", "a:", ":")] == [whole] * 8


@pytest.fixture
def encoder(tmp_path):
    save_plain_encoder(tmp_path / "encoder")
    return worker_for(tmp_path / "encoder", task="embed")


def test_equal_texts_to_embed_are_computed_once_only_within_a_salt(encoder):
    requests = [Request([SECRET], 0, embedding=Embedding(), cache_salt=salt) for salt in ("a:", "a:", "b:")]
    samples = [sample for request in requests for sample in encoder.processor.to_sequences(request, 0.0)]
    encoder.engine.add(samples)
    assert len(encoder.engine.step()) == 3
    assert [bool(sample.prompt_computed) for sample in samples] == [True, False, True]


def test_a_job_reuses_only_its_own_teams_vectors(store, encoder):
    table = f'{{"text": "{SECRET}"}}\n'
    first, manifest = stored_job(store, "a", table, embed="text")
    computed_tokens(store, encoder, first, manifest)
    assert stored_job(store, "a", table, embed="text", reuse=first.id)[1].reused.rows == 1
    with pytest.raises(Refused, match="another team"):
        stored_job(store, "b", table, embed="text", reuse=first.id)
