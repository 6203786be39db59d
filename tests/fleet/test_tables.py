"""Tables, embeddings and token budgets on a fleet."""

import io
import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from support.batches import read_lines
from support.fleet import TIMEOUT, gated, plain, until, until_rows
from support.models.encoders import TEXTS, save_plain_encoder
from warmbatch import Refused

pytestmark = pytest.mark.slow

ECHO = {"prompt": "{{ text }}", "raw": True, "model": "echo", "max_tokens": 2, "shard_rows": 4}


def test_a_table_needs_its_input_no_more_and_the_controller_writes_its_parts(fleet, s3, warmbatch, tmp_path):
    (source := tmp_path / "in.csv").write_text(
        "n;Text\n" + "".join(f"{at};={text}\n" for at, text in enumerate(plain(9)))
    )
    flags = "--prompt", "{{ text }}", "--raw", "--model", "echo", "--max-tokens", 2, "--shard-rows", 4
    job = fleet.client.job(warmbatch("submit", source, *flags, "-o", f"{s3.url}/out/").out.strip())
    source.unlink()
    fleet.controller()
    fleet.worker()
    assert job.wait(TIMEOUT).table.max_tokens == 2
    rows = pq.read_table(io.BytesIO(s3.content("out/part-00000.parquet"))).to_pylist()
    assert [(row["n"], row["output"]) for row in rows] == [(str(at), f"={text}") for at, text in enumerate(plain(9))]
    assert [json.loads(line) for line in warmbatch("results", job.id).out.splitlines()] == rows
    assert job.table().to_pylist() == rows
    batch = fleet.submit(plain(3))
    batch.wait(TIMEOUT)
    assert batch.table()["text"].to_pylist() == plain(3)
    assert list(map(json.loads, batch.table()["line"].to_pylist())) == [each.line for each in batch.results()]
    warmbatch("results", job.id, "-o", tmp_path / "out.csv", "--no-formula-guard")
    assert (tmp_path / "out.csv").read_text().splitlines()[1].startswith("0,=row 0000,=row 0000")


def test_rows_from_python_with_results_so_far_a_budget_and_a_retry(local_fleet, tmp_path):
    fleet, rows = local_fleet, [{"id": at, "text": text} for at, text in enumerate(gated(8))]
    with pytest.raises(Refused, match="did you mean `id_column`"):
        fleet.client.submit(rows, **ECHO, id_colum="id")
    with pytest.raises(Refused, match="would overwrite"):
        fleet.client.submit("s3://b/out/part-00003.parquet", **ECHO, output="s3://b/out/")
    job = fleet.client.submit(rows, **ECHO, id_column="id")
    assert (job.save(tmp_path / "none.parquet"), pq.read_schema(tmp_path / "none.parquet").names[:3]) == (
        0,
        ["id", "text", "output"],
    )
    fleet.controller()
    fleet.worker()
    until_rows(job, 4)
    assert [(result.custom_id, result.text) for result in job.results()] == [
        (str(at), f"{at:04}") for at in (0, 2, 4, 6)
    ]

    capped = fleet.client.submit(rows, **ECHO, token_budget=12)
    status = capped.wait(TIMEOUT)
    assert (status.state, status.rows.succeeded, "budget of 12 tokens" in status.error) == ("expired", 4, True)
    fleet.open_gate()
    rest = capped.retry()
    assert rest.wait(TIMEOUT).state == "completed"
    assert [result.line["output"] for result in rest.results()] == gated(8)


def test_a_worker_finds_that_its_model_embeds_and_a_job_reuses_anothers(local_fleet, ask, tmp_path):
    fleet, folder, rows = local_fleet, save_plain_encoder(tmp_path / "model"), [{"text": text} for text in TEXTS]
    fleet.lease = 20
    fleet.controller()
    fleet.worker("--dtype", "float32", model=folder, main="warmbatch")
    first = fleet.client.submit(rows[1:3], embed="text", model=str(folder))
    first.wait(2 * TIMEOUT)
    with pytest.raises(Refused, match="had the revision main and this one has v2"):
        fleet.client.submit(rows, embed="text", model=str(folder), reuse=first.id, revision="v2")
    second = fleet.client.submit(rows, embed="text", model=str(folder), reuse=first.id, shard_rows=2)
    assert (second.wait(TIMEOUT).rows.reused, second.status().rows.succeeded) == (2, len(TEXTS))
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    ask(tmp_path / "in.jsonl", "--embed", "text", "--store", tmp_path / "alone", model=folder)
    alone = [row["embedding"] for row in read_lines(tmp_path / "out.jsonl")]
    assert np.allclose([result.embedding for result in second.results()], alone, atol=1e-5)
    known = fleet.client.submit(rows, embed="text", model=str(folder), reuse=second.id).wait(TIMEOUT)
    assert (known.state, known.tokens.prompt_computed) == ("completed", 0)


def test_tokens_count_before_any_row_has_finished(local_fleet):
    local_fleet.controller()
    local_fleet.ready_worker()
    job = local_fleet.client.submit([{"text": "a"}], model="echo", prompt="{{ text }}", raw=True, max_tokens=10**7)
    status = until(lambda: (now := job.status()).seconds_left and now)
    assert (status.rows.succeeded, status.per_second.completion_tokens > 0) == (0, True)
    assert status.seconds_left == pytest.approx(10**7 / status.per_second.completion_tokens, rel=0.05)
