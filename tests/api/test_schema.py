"""schemathesis makes up requests from the OpenAPI document, for things that exist and things that do not."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.fleet import plain, rows_of

pytestmark = pytest.mark.slow


def test_no_request_gets_a_500_or_a_reply_that_the_document_lacks(local_fleet, serve, tmp_path):
    local_fleet.controller()
    local_fleet.worker()
    api = serve(local_fleet)
    batch = api.ended(api.create([*rows_of(plain(2)), {"custom_id": "bad"}]))
    upload = api.openai.uploads.create(bytes=100, filename="a", mime_type="a", purpose="batch")
    real = f"""
        [dictionaries]
        batches = {{ values = ["{batch.id}"] }}
        files = {{ values = ["{batch.input_file_id}"] }}
        uploads = {{ values = ["{upload.id}"] }}
        [parameters]
        "path.batch_id" = {{ dictionary = "batches", probability = 0.8 }}
        "path.file_id" = {{ dictionary = "files", probability = 0.8 }}
        "path.upload_id" = {{ dictionary = "uploads", probability = 0.8 }}
        "body.input_file_id" = {{ dictionary = "files", probability = 0.8 }}
        "body.input_file_ids[*]" = {{ dictionary = "files", probability = 1.0 }}
    """
    (tmp_path / "schemathesis.toml").write_text(real)
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run", f"{api.url}/openapi.json"),
        *("--header=Authorization: Bearer own-key", "--seed=0", "--generation-database=none", "--phases=fuzzing"),
        "--checks=not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance",
        f"--max-examples={os.environ.get('SCHEMA_EXAMPLES', 15)}",
        "--suppress-health-check=all",
    ]
    for methods in ("--exclude-method=DELETE", "--include-method=DELETE"):
        done = subprocess.run([*command, methods], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    assert not api.server.events("request_failed")
