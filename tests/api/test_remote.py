"""The command line and the Python client, with only an address and a key."""

import json
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.batches import read_lines
from support.fleet import TIMEOUT, gated, rows_of, until, until_rows
from support.models.encoders import TEXTS, save_classifier
from warmbatch import Client, Refused, UnknownJob, WarmbatchError, backoff
from warmbatch.local.servers import free_port


@pytest.fixture
def api(local_fleet, serve, monkeypatch):
    local_fleet.controller()
    local_fleet.worker()
    api = serve(local_fleet)
    for name in local_fleet.variables:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WARMBATCH_URL", f"{api.url}/v1")
    monkeypatch.setenv("WARMBATCH_API_KEY", "old-key")
    return api


@pytest.mark.slow
def test_a_table_comes_back_as_it_does_without_the_api(api, local_fleet, warmbatch, tmp_path):
    for year in (2025, 2026):
        (folder := tmp_path / f"table/year={year}").mkdir(parents=True)
        pq.write_table(
            pa.table({"text": [f"=a\u2028{year}", None], "day": [date(year, 1, 2)] * 2}), folder / "a.parquet"
        )
    flags = "submit", tmp_path / "table", "--raw", "--prompt", "{{ text }}", "--max-tokens", 2, "--idempotency-key", "k"
    done = warmbatch(*flags, "--wait", "-o", tmp_path / "out.parquet")
    assert (done.status, warmbatch(*flags).out) == (3, done.out), done.err
    table = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert (table["output"][::2], table["year"]) == (["=a\u20282025", "=a\u20282026"], ["2025", "2025", "2026", "2026"])
    remote, direct = Client().find("k"), local_fleet.client.job(done.out.strip())
    assert (remote.status(), remote.status().team) == (direct.status(), "search")
    assert [(r.text, r.error) for r in remote.results()] == [(r.text, r.error) for r in direct.results()]
    for name, guard in (("a.csv", True), ("a.tsv", False), ("a.jsonl.gz", True)):
        paths = [tmp_path / f"{side}-{name}" for side in ("remote", "direct")]
        assert [job.save(p, formula_guard=guard) for job, p in zip((remote, direct), paths, strict=True)] == [4, 4]
        assert paths[0].read_bytes() == paths[1].read_bytes()
    remote.save(f"{tmp_path}/parts/")
    assert pq.read_table(tmp_path / "parts").to_pydict() == table

    wrong = warmbatch("submit", tmp_path / "table", "--prompt", "{{ txet }}")
    assert (wrong.status, "'text'" in wrong.err) == (2, True), wrong.err
    assert "add --wait" in warmbatch(*flags, "-o", tmp_path / "out.csv").err
    assert [job["job"] for job in json.loads(warmbatch("jobs", "--json").out)] == [remote.id]
    assert "ready" in warmbatch("workers").out
    assert "search" in warmbatch("jobs", "--store", local_fleet.store).out
    assert "cannot be combined" in warmbatch("jobs", "--store", local_fleet.store, "--url", api.url).err
    until(lambda: not list(local_fleet.store.list("teams/of/search/content/")))


@pytest.mark.slow
def test_a_job_is_steered(api, local_fleet, warmbatch, output):
    job = Client().submit(rows_of(prompts := gated(4)), labels={"a": "b"}, deadline="1h", shard_rows=2)
    until_rows(job, 2)
    job.pause()
    assert (job.status().paused, job.status().shards.total) == (True, 2)
    job.resume()
    assert [result.text for result in job.results()] == prompts[::2]
    assert warmbatch("cancel", f"batch_{job.id}").status == 0
    local_fleet.open_gate()
    assert warmbatch("retry", job.id, "--wait", "--timeout", TIMEOUT, "-o", output).status == 0
    assert [line["response"]["body"]["choices"][0]["text"] for line in read_lines(output)] == prompts
    retry, _ = Client().jobs(labels={"a": "b"})
    Client().job(retry.job).cancel()
    assert (list(Client().jobs(labels={"a": "c"})), Client().latest_dataset("none")) == ([], None)
    with pytest.raises(Refused, match="add `with_retries`"):
        job.delete()
    job.delete(with_retries=True)
    with pytest.raises(UnknownJob):
        job.status()
    with pytest.raises(Refused, match="WARMBATCH_API_KEY"):
        Client(api_key="wrong").workers()


def test_a_wrong_address_is_named(monkeypatch):
    monkeypatch.setattr(backoff, "FIRST_CONTACT_SECONDS", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for given in ({"url": "localhost:8000"}, {"url": "http://127.0.0.1", "store": "s"}, {"api_key": "k"}):
        with pytest.raises(Refused, match="url"):
            Client(**given)
    with pytest.raises(WarmbatchError, match="check the server and `url`"):
        Client(url=f"http://127.0.0.1:{free_port()}").workers()


@pytest.mark.slow
def test_a_worker_finds_that_its_model_reranks_and_classifies(local_fleet, serve, tmp_path):
    from sentence_transformers import CrossEncoder

    folder = str(save_classifier(tmp_path / "model", labels=("relevant",)))
    theirs = CrossEncoder(folder, device="cpu").predict([("the sky", text) for text in TEXTS])
    local_fleet.lease = 20
    local_fleet.controller()
    local_fleet.worker(model=folder, main="warmbatch")
    client = Client(url=f"{serve(local_fleet, '--model', folder).url}/v1", api_key="old-key")
    rows = [{"q": "the sky", "d": text} for text in TEXTS]
    body = {"model": folder, "query": "the sky", "documents": TEXTS}
    jobs = [
        client.submit(rows, rerank=("q", "d"), model=folder),
        client.submit(rows, classify="d", model=folder),
        client.submit([{"custom_id": "a", "method": "POST", "url": "/v1/rerank", "body": body}]),
    ]
    assert [job.wait(2 * TIMEOUT).rows.failed for job in jobs] == [0, 0, 0]
    reranked, classified, (ranking,) = (list(job.results()) for job in jobs)
    assert [each.score for each in reranked] == pytest.approx(theirs, abs=1e-4)
    assert {(each.label, *each.probabilities) for each in classified} == {("relevant", "relevant")}
    best = ranking.line["response"]["body"]["results"][0]["index"]
    assert (best, ranking.score) == (theirs.argmax(), pytest.approx(theirs[0], abs=1e-4))
    jobs[1].save(tmp_path / "labels.parquet")
    saved = pq.read_table(tmp_path / "labels.parquet")["probabilities"].to_pylist()
    assert saved == [each.probabilities for each in classified]
