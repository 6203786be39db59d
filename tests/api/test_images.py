"""Through the API, the operator alone decides where images may come from."""

import json

import pytest

from support.fleet import TIMEOUT
from support.images import CAT, DOG, asking, data_address
from support.models.vision import save_vision_model
from warmbatch import Refused

pytestmark = pytest.mark.slow


def test_the_fleet_answers_as_run_does_and_reads_only_what_the_server_allows(local_fleet, serve, ask, tmp_path):
    save_vision_model(model := tmp_path / "model", "idefics3")
    (shared := tmp_path / "shared").mkdir()
    (shared / "cat.png").write_bytes(CAT)
    (tmp_path / "dog.png").write_bytes(DOG)
    files = [data_address(DOG), str(shared / "cat.png"), str(tmp_path / "dog.png"), "dog.png"]
    (table := tmp_path / "table.jsonl").write_text("\n".join(json.dumps({"file": each}) for each in files))
    local_fleet.lease = 20
    local_fleet.controller()
    local_fleet.worker("--dtype", "float32", model=model, main="warmbatch")
    team = serve(local_fleet, "--model", model, "--allowed-local-media-path", shared)
    options = {"model": str(model), "prompt": "What?", "image": "file", "max_tokens": 5}
    with pytest.raises(Refused, match="operator decides"):
        team.client.submit(table, allowed_local_media_path=str(tmp_path), **options)
    job = team.client.submit(table, **options)
    batch = team.create(
        [{"custom_id": "a", "url": "/v1/chat/completions", "body": asking(files[0]) | {"model": str(model)}}],
        endpoint="/v1/chat/completions",
    )
    local = ask(table, "--prompt", "What?", "--image", "file", "--max-tokens", "5", model=model).rows
    job.wait(2 * TIMEOUT)
    results = list(job.results())
    assert [each.text for each in results] == [local[0]["output"], local[1]["output"], None, None]
    assert "outside the folders" in results[2].error and local[2]["error"] is local[3]["error"] is None
    (line,) = team.lines(team.ended(batch).output_file_id)
    assert line["response"]["body"]["choices"][0]["message"]["content"] == local[0]["output"]
