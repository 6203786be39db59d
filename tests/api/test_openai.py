"""The official client against real Redis, S3, a controller and a worker."""

import gzip
import hashlib
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import ANY

import openai
import pytest

from support.fleet import TIMEOUT, gated, plain, rows_of, until
from warmbatch.teams import uploaded_files

pytestmark = pytest.mark.slow


def texts(lines):
    return [line["response"]["body"]["choices"][0]["text"] for line in lines]


def test_a_batch_from_upload_to_download_across_a_restart(fleet, serve):
    api = serve(fleet, "--alias", "gpt-4o-mini=echo")
    assert [model.id for model in api.openai.models.list()] == ["echo", "gpt-4o-mini"]
    rows = rows_of(prompts := gated(6), model="gpt-4o-mini")
    rows += [{"custom_id": "bad", "url": "/v1/completions", "body": {}}, {**rows[0], "custom_id": "elsewhere"}]
    rows[-1]["url"], rows[1]["body"]["model"] = "/v1/embeddings", "echo"
    rows.insert(0, rows.pop(-2) | {"body": {"model": "typo"}})
    batch = api.create(rows, metadata={"a=b": "c"}, output_expires_after={"anchor": "created_at", "seconds": 3600})
    assert (batch.status, batch.model, batch.expires_at - batch.created_at) == ("validating", "echo", 86400)
    assert api.openai.files.delete(batch.input_file_id).deleted  # The batch keeps what it needs.
    fleet.controller()
    fleet.worker()
    running = api.once(batch, lambda now: now.request_counts.completed == 3)
    assert (running.status, running.output_file_id, running.completed_at) == ("in_progress", None, None)
    partial = api.http.get(f"/batches/{batch.id}/results").text.splitlines()
    assert [json.loads(line)["custom_id"] for line in partial] == ["bad", "row-0", "row-2", "row-4", "elsewhere"]

    api.server.terminate()
    assert api.server.wait(TIMEOUT) == 0
    api = serve(fleet)
    fleet.open_gate()
    done = api.ended(batch)
    times = [done.created_at, done.in_progress_at, done.finalizing_at, done.completed_at]
    assert (done.status, done.metadata, done.errors, times) == ("completed", {"a=b": "c"}, None, sorted(times))
    assert done.request_counts.to_dict() == {"total": 8, "completed": 6, "failed": 2}
    assert (done.usage.input_tokens, done.usage.output_tokens, done.usage.total_tokens) == (6, 16, 22)
    assert texts(api.lines(done.output_file_id)) == prompts
    errors = [line["response"]["body"]["error"]["code"] for line in api.lines(done.error_file_id)]
    assert errors == ["missing_required_parameter", "url_mismatch"]
    files = list(api.openai.files.list())
    assert [(file.purpose, file.expires_at - file.created_at) for file in files] == [("batch_output", 3600)] * 2
    assert fleet.client.job(batch.id).status().labels == {"a=b": "c"}
    with pytest.raises(openai.ConflictError):
        api.openai.batches.cancel(batch.id)

    api.openai.files.delete(done.error_file_id)
    with pytest.raises(openai.NotFoundError):
        api.openai.files.content(done.error_file_id)
    assert api.http.delete(f"/batches/{batch.id}").json()["deleted"]
    until(lambda: not list(fleet.store.list("teams/of/default/content/")))
    assert (list(api.openai.files.list()), list(api.openai.batches.list())) == ([], [])
    assert api.http.get("/team").json()["usage"] == {
        "jobs": 1,
        "rows": 6,
        "input_tokens": 6,
        "output_tokens": 16,
        "worker_seconds": ANY,
    }


def test_cancel_and_expiry_keep_the_finished_rows_and_a_retry_runs_the_rest(local_fleet, serve):
    local_fleet.controller()
    local_fleet.worker()
    api = serve(local_fleet)
    batch = api.create(rows_of(prompts := gated(4)))
    api.once(batch, lambda now: now.request_counts.completed == 2)
    assert api.openai.batches.cancel(batch.id).cancelling_at
    done = api.ended(batch)
    assert (done.status, done.cancelling_at <= done.cancelled_at, done.completed_at) == ("cancelled", True, None)
    assert api.openai.batches.cancel(batch.id) == done
    assert texts(api.lines(done.output_file_id)) == prompts[::2]
    never_run = [(line["response"], line["error"]["code"]) for line in api.lines(done.error_file_id)]
    assert never_run == [(None, "batch_cancelled")] * 2

    late = api.ended(api.create(rows_of(["gate never"]), completion_window="1s"))
    assert api.create(late.input_file_id, completion_window="90m").completion_window == "90m"
    assert (late.status, late.expired_at >= late.expires_at, late.output_file_id) == ("expired", True, None)

    local_fleet.open_gate()
    ids = [api.http.post(f"/batches/{batch.id}/retry", headers={"Idempotency-Key": "k"}).json()["id"] for _ in "12"]
    again = api.ended(api.openai.batches.retrieve(ids[0]))
    assert (ids[1], again.retry_of, again.error_file_id) == (again.id, batch.id, None)
    assert texts(api.lines(again.output_file_id)) == prompts
    used = {"jobs": 3, "rows": 4, "input_tokens": 4, "output_tokens": 10, "worker_seconds": ANY}
    until(lambda: api.http.get("/team").json()["usage"] == used)


def test_a_wrong_file_fails_its_batch_with_a_code_and_a_line(local_fleet, serve):
    local_fleet.controller()
    api, (one, two) = serve(local_fleet, "--model", "second"), rows_of(["a", "b"])
    cases = [
        (b"", "empty_file", None),
        (b"\nnot json\n", "invalid_json_line", 2),
        ([one, two, one], "duplicate_custom_id", 3),
        ([one, rows_of(["a", "b"], model="second")[1]], "model_mismatch", 2),
        (rows_of(["a"], model=None), "model_not_found", None),
        (gzip.compress(json.dumps(one).encode())[:-9], "invalid_input", None),
    ]
    for batch, code, line in [(api.create(rows), code, line) for rows, code, line in cases]:
        done = api.ended(batch)
        (error,) = done.errors.data
        assert (done.status, bool(done.failed_at), error.code, error.line) == ("failed", True, code, line)
        assert (done.in_progress_at, done.output_file_id, done.error_file_id) == (None, None, None)


def test_a_controller_that_dies_reading_the_input_is_followed_by_another(local_fleet, serve):
    api = serve(local_fleet)
    batch = api.create(rows_of(plain(3)))
    assert local_fleet.controller(DIE_BEFORE="manifest.json").wait(TIMEOUT) == -9
    local_fleet.controller()
    local_fleet.worker()
    assert texts(api.lines(api.ended(batch).output_file_id)) == plain(3)


def test_a_repeated_create_gives_the_first_batch_and_a_second_create_another(local_fleet, serve):
    api = serve(local_fleet)
    file, marked = api.upload(rows_of(plain(2))).id, {"extra_headers": {"x-stainless-retry-count": "1"}}
    first, second = api.create(file), api.create(file)
    assert first.id != second.id == api.create(file, **marked).id
    assert api.create(file, metadata={"other": ""}, **marked).id not in (first.id, second.id)
    keyed = {"extra_headers": {"Idempotency-Key": "k"}}
    assert api.create(file, **keyed).id == api.create(rows_of(plain(2)), **keyed).id
    assert api.other("old-key").create(rows_of(plain(2)), **keyed).id != api.create(file, **keyed).id
    with pytest.raises(openai.BadRequestError, match="other input"):
        api.create(rows_of(plain(3)), **keyed)


def test_a_retry_that_overtakes_its_first_try_makes_one_batch(fleet, serve, s3):
    api, is_stuck, may_go = serve(fleet), threading.Event(), threading.Event()
    file = api.upload(rows_of(plain(2))).id

    def hold_up_the_first_try(exchange):
        if exchange.command == "PUT" and "/keys/" in exchange.path and not is_stuck.is_set():
            is_stuck.set()
            may_go.wait(TIMEOUT)
        return False

    s3.fault = hold_up_the_first_try
    with ThreadPoolExecutor() as pool:
        first = pool.submit(api.create, file)
        assert is_stuck.wait(TIMEOUT)
        second = api.create(file, extra_headers={"x-stainless-retry-count": "1"})
        may_go.set()
    assert [batch.id for batch in api.openai.batches.list()] == [first.result().id] == [second.id]


def test_pages_hold_every_batch_and_file_once_and_the_command_lines_jobs_too(fleet, serve):
    api = serve(fleet)
    files = [api.upload(rows_of(["a"]), f"{number} é.jsonl") for number in range(5)]
    batches = [api.create(file.id).id for file in files]
    (own := fleet.submit(plain(2))).cancel()
    fleet.client.job(batches.pop(2)).delete()
    listed = list(api.openai.batches.list(limit=2))
    assert [batch.id for batch in listed] == [f"batch_{own.id}", *reversed(batches)]
    assert (list(api.openai.files.list(limit=2)), files[0].filename) == (files[::-1], "0 é.jsonl")
    assert list(api.openai.files.list(limit=2, order="asc")) == files
    assert (listed[0].endpoint, len(api.lines(listed[0].error_file_id))) == ("/v1/completions", 2)
    assert [file.id for file in api.openai.files.list(purpose="batch_output")] == [listed[0].error_file_id]


def test_uploads_and_files_of_several_blobs(local_fleet, serve, tmp_path):
    api, content = serve(local_fleet), random.Random(0).randbytes(2 * uploaded_files.BLOB_BYTES + 5)
    assert api.openai.files.content(api.upload(content).id).content == content
    (path := tmp_path / "big").write_bytes(content)
    uploads, fields = api.openai.uploads, {"mime_type": "text/plain", "purpose": "batch"}
    whole = uploads.upload_file_chunked(file=path, part_size=9_000_000, md5=hashlib.md5(content).hexdigest(), **fields)
    assert (whole.status, api.openai.files.content(whole.file.id).content == content) == ("completed", True)

    upload = uploads.create(bytes=4, filename="a", **fields)
    second, first = (uploads.parts.create(upload.id, data=data).id for data in (b"cd", b"ab"))
    for wrong in ({"part_ids": [first]}, {"part_ids": [first, first]}, {"part_ids": [first, second], "md5": "0"}):
        with pytest.raises(openai.BadRequestError):
            uploads.complete(upload.id, **wrong)
    done = uploads.complete(upload.id, part_ids=[first, second])
    assert uploads.complete(upload.id, part_ids=[first, second]) == done
    assert api.openai.files.content(done.file.id).content == b"abcd"
    api.openai.files.delete(done.file.id)
    uploads.complete(upload.id, part_ids=[first, second])
    assert api.http.get(f"/files/{done.file.id}").status_code == 404
    dropped = uploads.cancel(uploads.create(bytes=1, filename="b", **fields).id)
    for late in (lambda: uploads.cancel(upload.id), lambda: uploads.parts.create(dropped.id, data=b"x")):
        with pytest.raises(openai.ConflictError):
            late()


def test_files_go_when_they_expire_and_unfinished_uploads_after_a_day(local_fleet, serve):
    api, store = serve(local_fleet), local_fleet.store
    brief = api.upload(b"brief", expires_after={"anchor": "created_at", "seconds": 3600})
    kept = api.upload(b"kept")
    upload = api.openai.uploads.create(bytes=9, filename="a", mime_type="text/plain", purpose="batch")
    api.openai.uploads.parts.create(upload.id, data=b"begun")
    for days, left in ((1 / 23, 2), (2, 1), (31, 0)):
        for due in list(uploaded_files.due_expiries(store, now := brief.created_at + days * 86400)):
            uploaded_files.carry_out_expiry(store, *due, now)
        assert len(list(store.folders("teams/of/default/content/"))) == left
        assert list(api.openai.files.list()) == [kept] * bool(left)


def test_an_outage_is_a_503_and_the_official_client_rides_it_out(fleet, serve, s3):
    api = serve(fleet)
    file = api.upload(rows_of(plain(2))).id
    wish = {"input_file_id": file, "endpoint": "/v1/completions", "completion_window": "24h"}

    def assert_unavailable(reply):
        assert (reply.status_code, reply.headers["Retry-After"]) == (503, "5")
        assert (reply.json()["error"]["type"], "127.0.0.1" in reply.text) == ("server_error", False)

    fleet.server.kill()
    assert_unavailable(api.http.post("/batches", json=wish))
    fleet.server.start()
    s3.fault = lambda exchange: exchange.hang_up()
    assert_unavailable(api.http.get("/batches"))
    assert api.http.get(f"{api.url}/readyz").status_code == 200

    def refuse_the_last_step_once(exchange):
        if exchange.command == "PUT" and "ticket.json" in exchange.path:
            s3.fault = lambda _: False
            return exchange.refuse(403, "AccessDenied")
        return False

    s3.fault = refuse_the_last_step_once
    batch = api.openai.with_options(max_retries=1).batches.create(**wish)
    assert [each.id for each in api.openai.batches.list()] == [batch.id]
    fleet.controller()
    assert api.once(batch, lambda now: now.status != "validating").status == "in_progress"


def test_a_single_request_is_pointed_to_the_batches(local_fleet, serve):
    api = serve(local_fleet)
    with pytest.raises(openai.NotFoundError, match="only batches"):
        api.openai.chat.completions.create(model="any", messages=[])
