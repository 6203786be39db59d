"""Keys, teams and limits."""

import gzip
import json
import shutil
from pathlib import Path

import httpx
import openai
import pytest

from support.fleet import TIMEOUT, plain, rows_of
from warmbatch import Refused
from warmbatch.api.auth import ApiKeys
from warmbatch.api.options import ServerOptions


@pytest.mark.slow
def test_every_route_needs_a_key_and_none_shows_another_teams_things(local_fleet, serve):
    api = serve(local_fleet)
    search, ads = api.other("old-key"), api.other("ads-key")
    batch = search.create(rows_of(plain(2)))
    upload = search.openai.uploads.create(bytes=1, filename="a", mime_type="a", purpose="batch")
    (ended := local_fleet.submit(plain(1), team="search")).cancel()
    ids = {"batch_id": batch.id, "upload_id": upload.id, "model": "echo", "recipe": "r"}
    paths = httpx.get(f"{api.url}/openapi.json").json()["paths"]
    assert len(paths) > 20
    for path, method in [(name, verb) for name, verbs in paths.items() for verb in verbs]:
        for file_id in (batch.input_file_id, f"file-{ended.id}-error", f"..%2F..%2Fsearch%2Ffiles%2F{ended.id}"):
            url, body = api.url + path.format(file_id=file_id, **ids), {"part_ids": []} if "complete" in path else None
            for wrong in ({}, {"Authorization": "Bearer old-ke"}, {"Authorization": "Basic old-key"}):
                reply = ads.http.send(httpx.Request(method, url, headers=wrong))
                assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_api_key")
            if "_id}" in path:
                assert [team.http.request(method, url, json=body).status_code for team in (ads, api)] == [404, 404]
    assert (list(ads.openai.batches.list()), list(ads.openai.files.list()), list(api.client.jobs())) == ([], [], [])
    with pytest.raises(openai.NotFoundError):
        ads.create(batch.input_file_id)
    with pytest.raises(Refused, match="no batch"):
        ads.client.submit([{"t": "a"}], embed="t", reuse=ended.id)
    assert [each.id for each in api.other("new-key").openai.batches.list()] == [f"batch_{ended.id}", batch.id]

    api.teams_file.write_text("search: {keys: [new-key]}")
    assert [team.http.get("/models").status_code for team in (search, api.other("new-key"))] == [401, 200]
    api.teams_file.write_text("search: {keys: [new-key")
    assert api.other("new-key").http.get("/models").status_code == 200
    assert "new-key" not in api.server.log.read_text()


@pytest.mark.slow
def test_limits_and_what_a_request_may_name(local_fleet, serve, tmp_path):
    api = serve(local_fleet, "--max-file-bytes", 5000)
    search, ads = api.other("old-key"), api.other("ads-key")
    for size in (5001, 500_000):
        with pytest.raises(openai.APIStatusError, match="5,000 bytes"):
            ads.upload(b"x" * size)
    assert not list(local_fleet.store.list("teams/of/ads/content/"))
    assert ads.http.post("/batches", content=b" " * 5_000_000).status_code == 413
    for body in (b'{"a": NaN}', b'{"input_file_id": "\\ud800"}', b"[" * 5000, b"\xff"):
        assert ads.http.post("/batches", content=body).json()["error"]["code"] == "invalid_json"

    assert ads.http.get("/batches?limit=1&status=failed").json()["error"]["param"] == "status"
    assert "file=@PATH" in ads.http.post("/files", files={"file": (None, "a.jsonl"), "purpose": (None, "batch")}).text
    wish = {"bytes": 1, "filename": "a", "mime_type": "a", "purpose": "batch"}
    assert ads.http.post("/uploads", content=json.dumps(wish), headers={"Content-Type": "text/plain"}).is_success
    with pytest.raises(openai.RateLimitError, match="split the input"):
        ads.create("\n".join(map(json.dumps, rows_of(plain(11)))).encode())

    assert search.create(rows_of(["a"]), extra_body={"priority": 5}).priority == 5
    assert search.create(rows_of(["a"]), endpoint="/completions").endpoint == "/v1/completions"
    with pytest.raises(openai.PermissionDeniedError, match="5 at most"):
        search.create(rows_of(["a"]), extra_body={"priority": 6})
    for model in (str(tmp_path), "s3://bucket/model", "other/model"):
        with pytest.raises(openai.BadRequestError, match="is not served here"):
            search.create(rows_of(["a"], model=model))
    file = search.upload(rows_of(["a"])).id
    for options in ({"output": "s3://b/k"}, {"team": "default"}, {"model": "/models/m"}, {"adapter": "/a"}):
        reply = search.http.post("/jobs", json={"input_file_ids": [file], "options": options})
        assert (reply.is_client_error, reply.json()["error"]["param"].endswith(*options)) == (True, True)

    first = ads.create(rows_of(plain(6)))
    with pytest.raises(openai.RateLimitError, match="may queue 10 rows and has 6"):
        ads.create(rows_of(plain(5)))
    hidden = ads.create(gzip.compress("\n".join(map(json.dumps, rows_of(plain(5)))).encode()))
    local_fleet.controller()
    local_fleet.ready_worker(model="private")
    assert ads.ended(hidden).errors.data[0].code == "too_many_tasks"
    assert ads.once(first, lambda now: "a worker" in (now.waiting_for or "")).waiting_for.endswith("echo`")
    assert [reason.detail for reason in ads.client.job(first.id).status().wait_reasons] == [None]
    assert "serve private" in local_fleet.client.job(first.id).status().waiting_for
    ads.openai.batches.cancel(first.id)
    assert ads.once(ads.create(rows_of(plain(10))), lambda now: now.status != "validating").request_counts.total == 10

    rows = rows_of(["a", "b"])
    rows[0]["body"]["chat_template"], rows[1]["body"]["lora_path"] = "{{ 1 }}", "/a"
    local_fleet.worker()
    refused = search.lines(search.ended(search.create(rows)).error_file_id)
    assert [line["response"]["body"]["error"]["param"] for line in refused] == ["chat_template", "lora_path"]


@pytest.mark.slow
def test_without_a_key_one_is_made_and_shown(local_fleet, warmbatch):
    refused = warmbatch("serve", "--model", "echo", "--host", "0.0.0.0")
    assert (refused.status, "WARMBATCH_API_KEY" in refused.err) == (2, True)
    server = local_fleet.serve("--model", "echo", "team/other")
    (made,) = server.events("api_key_made")
    assert f"WARMBATCH_API_KEY={made['key']}" in made["message"]
    asked = ({"Authorization": f"Bearer {made['key']}"}, {}, {"Authorization": "Bearer none"})
    replies = [httpx.get(f"{server.url}/v1/models/team/other", headers=each, trust_env=False) for each in asked]
    assert [reply.status_code for reply in replies] == [200, 401, 401]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "names no team"),
        ("a: {keys: [secret", "not valid YAML"),
        ("a: {keys: [*secret]}", "not valid YAML"),
        ("a: {keys: [!secret ]}", "A tag is not allowed"),
        ("a: {keys: [null]}", "`keys` is not valid"),
        ("a: {keys: [k]}\nsecret: {keys: [b, c, d]}", "line 2: `keys` is not valid"),
        ("a: {keys: ['a secret']}", "without spaces"),
        ("a: {keys: [k], secret: 1}", "A name or a setting"),
        ("../a: {keys: [secret]}", "A name or a setting"),
        ("a: {keys: [secret]}\nb: {keys: [secret]}", "the same key"),
        ("secret: {keys: [j]}\nsecret: {keys: [k]}", "line 2: A key is there twice"),
    ],
)
def test_a_wrong_teams_file_is_refused_without_quoting_it(tmp_path, text, said):
    (file := tmp_path / "teams.yaml").write_text(text)
    with pytest.raises(Refused, match=said) as refused:
        ApiKeys(None, ServerOptions(model=("m",), teams=file))
    assert "secret" not in str(refused.value).replace(str(tmp_path), "")


@pytest.mark.slow
def test_an_older_store_is_listed_and_downloaded(local_fleet, serve):
    shutil.copytree(folder := Path(__file__).parents[1] / "jobs/format-4/store", local_fleet.store.root)
    api = serve(local_fleet)
    retry = next(batch for batch in api.openai.batches.list() if batch.retry_of)
    lines = [line for id in (retry.output_file_id, retry.error_file_id) if id for line in api.lines(id)]
    then = [json.loads(line) for line in (folder.parent / "out.jsonl").read_text().splitlines()]
    assert (retry.status, sorted(lines, key=str)) == ("completed", sorted(then, key=str))


@pytest.mark.slow
def test_the_files_tickets_and_usage_that_a_release_stored_are_taken_up(local_fleet, serve):
    """The folder was written by format 4, with lifetimes of a century: never edit it."""
    shutil.copytree((folder := Path(__file__).with_name("format-4")) / "store", local_fleet.store.root)
    then, search = json.loads((folder / "replies.json").read_text()), serve(local_fleet).other("old-key")
    then["/team"]["usage"]["worker_seconds"] = 0
    for path, reply in then.items():
        now = search.http.get(path)
        assert reply == now.text if path.endswith("content") else reply.items() <= now.json().items()
    local_fleet.controller()
    local_fleet.worker()
    assert search.client.find("uncut").wait(TIMEOUT).rows.succeeded == 2
