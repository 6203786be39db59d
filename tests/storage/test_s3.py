"""S3 on a real server, behind a proxy that misbehaves."""

import gzip
import json
import random
import socket
import ssl
from contextlib import nullcontext

import pytest
import trustme
import urllib3

from support import servers
from support.batches import answers, chat, completion, write_batch
from warmbatch import backoff
from warmbatch.errors import StoreError, Unreachable
from warmbatch.storage.addresses import file_at, store_at
from warmbatch.storage.s3 import client
from warmbatch_worker.errors import Refused

LARGE = random.Random(0).randbytes(11 * 2**20)
ROWS = [chat(temperature=1), "{", *(completion(f"Row {at}", ignore_eos=True) for at in range(5))]


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(client.ObjectWriter, "PART_BYTES", 5 * 2**20)


def at_first(times, fault, when=lambda exchange: True):
    """A fault that strikes only so often. Its `left` says how often it still would."""

    def limited(exchange):
        if limited.left and when(exchange):
            limited.left -= 1
            return fault(exchange)
        return False

    limited.left = times
    return limited


def lose_the_reply(exchange):
    exchange.forward()
    return exchange.hang_up()


def write(file, content):
    with file.replace_whole("--output") as stream:
        for start in range(0, len(content), 2**20):
            stream.write(content[start : start + 2**20])


@pytest.mark.parametrize("size", [0, 10, len(LARGE)])
def test_uploads_suit_a_store_that_takes_no_new_checksums(s3, size):
    def strict(exchange):
        names = " ".join(exchange.headers).lower()
        novel = "checksum" in names or "trailer" in names
        unsized = exchange.command == "PUT" and not {"Content-Length", "Content-MD5"} <= {*exchange.headers}
        return (novel or unsized) and exchange.refuse(400, "InvalidRequest")

    s3.fault = strict
    write(file := file_at(f"{s3.url}/out"), LARGE[:size])
    assert store_at(s3.url).create("record", [LARGE[:size]])
    with file.open() as stream:
        assert stream.read() == s3.content("record") == LARGE[:size]


@pytest.mark.parametrize(
    "fault",
    [
        lambda exchange: exchange.hang_up(),
        lambda exchange: exchange.refuse(503, "SlowDown"),
        lambda exchange: exchange.refuse(409, "ConditionalRequestConflict"),
        lambda exchange: exchange.refuse(400, "ThrottlingException"),
        lose_the_reply,
    ],
    ids=["unreachable", "busy", "conflict", "throttled", "lost-reply"],
)
def test_a_write_rides_out_a_fault_and_knows_whose_it_is(s3, fault):
    store = store_at(s3.url)
    for content, created in ((b"first", True), (b"second", False)):
        s3.fault = at_first(3, fault)
        assert (store.create("key", [content]), s3.fault.left) == (created, 0)
    assert s3.content("key") == b"first"


def test_a_write_has_lost_to_an_object_that_is_deleted_before_it_can_be_looked_at(s3):
    store = store_at(s3.url)
    store.create("key", [b"first"])

    def delete_first(exchange):
        if exchange.command == "HEAD":
            s3.client.delete_object(Bucket=s3.bucket, Key="key")
        return False

    s3.fault = delete_first
    assert (store.create("key", [b"second"]), store.get("key")) == (False, None)


@pytest.mark.parametrize(("equal_parts", "mebibytes"), [(5000, [5, 5, 5, 1]), (1, [5, 10, 1])])
@pytest.mark.parametrize("piece", [3 * 2**20, 16 * 2**20])
def test_parts_have_one_size_however_they_are_written_until_they_must_grow(
    s3, monkeypatch, piece, equal_parts, mebibytes
):
    monkeypatch.setattr(client.ObjectWriter, "EQUAL_PARTS", equal_parts)
    content, sizes = (2 * LARGE)[: 16 * 2**20], []
    s3.fault = lambda exchange: "partNumber" in exchange.path and sizes.append(len(exchange.body) / 2**20)
    with client.ObjectWriter(client.Bucket(s3.bucket), "out") as upload:
        for start in range(0, len(content), piece):
            upload.write(content[start : start + piece])
        upload.finish()
    assert (sizes, s3.content("out") == content) == (mebibytes, True)


def test_an_upload_whose_last_reply_is_lost_has_succeeded(s3):
    s3.fault = at_first(1, lose_the_reply, lambda exchange: exchange.command == "POST" and "uploadId" in exchange.path)
    write(file_at(f"{s3.url}/out"), LARGE)
    assert (s3.content("out"), s3.fault.left) == (LARGE, 0)


def test_an_upload_that_fails_leaves_the_old_object_and_no_parts(s3):
    write(file := file_at(f"{s3.url}/out"), b"old")
    s3.fault = lambda exchange: "partNumber=2" in exchange.path and exchange.refuse(403, "QuotaExceeded")
    with pytest.raises(StoreError, match=rf"{s3.url}/out: The proxy says no \(QuotaExceeded\)"):
        write(file, LARGE)
    assert s3.content("out") == b"old"
    assert not s3.client.list_multipart_uploads(Bucket=s3.bucket, Prefix="out").get("Uploads")


@pytest.mark.parametrize("replaced", [False, True])
def test_a_download_carries_on_where_it_broke_unless_the_object_changed(s3, replaced):
    def break_off(exchange):
        status, headers, content = exchange.forward()
        if replaced:
            s3.client.put_object(Bucket=s3.bucket, Key="in", Body=LARGE[::-1])
        return exchange.reply(status, headers, content[: len(content) // 3]) and exchange.hang_up()

    s3.client.put_object(Bucket=s3.bucket, Key="in", Body=LARGE)
    s3.fault = at_first(1 if replaced else 2, break_off)
    with (
        pytest.raises(Refused, match="PreconditionFailed") if replaced else nullcontext(),
        file_at(f"{s3.url}/in").open() as stream,
    ):
        assert (stream.read(), s3.fault.left) == (LARGE, 0)


def test_a_download_carries_on_after_a_tls_error(s3, monkeypatch):
    s3.client.put_object(Bucket=s3.bucket, Key="in", Body=LARGE)
    read, errors = urllib3.HTTPResponse.read, [urllib3.exceptions.SSLError("bad record mac")]

    def read_or_fail(response, *arguments, **options):
        if response.tell() > 2**20 and errors:
            raise errors.pop()
        return read(response, *arguments, **options)

    monkeypatch.setattr(urllib3.HTTPResponse, "read", read_or_fail)
    with file_at(f"{s3.url}/in").open() as stream:
        assert (stream.read() == LARGE, errors) == (True, [])


@pytest.mark.parametrize(
    ("host", "bundle", "complaint"),
    [
        ("127.0.0.1", "ours.pem", None),
        ("127.0.0.1", "other.pem", "certificate is not trusted"),
        ("another.example", "ours.pem", "certificate is not trusted"),
        ("127.0.0.1", "missing.pem", "authorities is missing"),
    ],
)
def test_a_certificate_that_cannot_be_verified_is_no_outage(s3, tmp_path, monkeypatch, host, bundle, complaint):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(host).configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ours.pem")
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    with servers.proxy(s3.upstream_port, context) as secure:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{secure.server_port}")
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / bundle))
        with pytest.raises(StoreError, match=complaint) if complaint else nullcontext() as raised:
            assert client.Bucket(s3.bucket).put("key", b"", create_only=True)
    assert not (raised and isinstance(raised.value, Unreachable))


def test_a_login_that_is_sent_to_s3_in_place_of_sts_is_refused_by_name(s3, tmp_path, monkeypatch):
    (token := tmp_path / "token").write_text("a token")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(token))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/warmbatch")
    s3.fault = lambda exchange: exchange.refuse(405, "MethodNotAllowed")
    with pytest.raises(Refused, match=r"AssumeRoleWithWebIdentity failed \(405\)"):
        store_at(s3.url)


def test_a_directory_bucket_is_refused_as_a_store_before_any_request(s3):
    requests = []
    s3.fault = requests.append
    with pytest.raises(Refused, match="directory bucket"):
        store_at("s3://jobs--usw2-az1--x-s3/store")
    assert requests == []


def test_a_store_that_ignores_create_only_writes_is_refused(s3, run):
    s3.fault = lambda exchange: exchange.command == "PUT" and exchange.reply(200, {"Content-Length": 0}, b"")
    outcome = run(ROWS, "--store", s3.url)
    assert (outcome.status, "ignores create-only writes" in outcome.err) == (2, True)


def test_a_job_runs_and_is_retried_wholly_in_a_bucket(s3, run, warmbatch, tmp_path, output, model_folder):
    batch = write_batch(tmp_path / "batch.jsonl", ROWS)
    s3.client.put_object(Bucket=s3.bucket, Key="in.jsonl.gz", Body=gzip.compress(batch.read_bytes()))
    places = [f"{s3.url}/in.jsonl.gz", "-o", f"{s3.url}/a/out.jsonl.gz", "--stats", f"{s3.url}/stats.json"]
    for flags in ([], ["--retry", "length", "--max-tokens", 9]):
        outcome = warmbatch("run", *places, "--model", model_folder, "--dtype", "float32", "--shard-rows", 3, *flags)
        run(ROWS, *flags)
        (copy := tmp_path / "copy").write_bytes(gzip.decompress(s3.content("a/out.jsonl.gz")))
        assert (outcome.status, answers(copy)) == (3, answers(output))
        job = json.loads(s3.content("stats.json"))["job"]
        assert json.loads(s3.content(f"a/.warmbatch/jobs/{job}/end.json"))["state"] == "completed"


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (lambda exchange: exchange.refuse(403, "AccessDenied"), "(AccessDenied)"),
        (lambda exchange: exchange.hang_up(), "run the same command again"),
    ],
    ids=["refusal", "long-outage"],
)
def test_a_job_that_cannot_store_a_chunk_is_not_complete_and_resumes(s3, run, output, monkeypatch, fault, complaint):
    monkeypatch.setattr(backoff, "OUTAGE_SECONDS", 0.2)
    s3.fault = lambda exchange: exchange.command == "PUT" and "/chunks/00000001/" in exchange.path and fault(exchange)
    outcome = run(ROWS, "--store", s3.url, "--shard-rows", 3)
    assert (outcome.status, output.exists()) == (1, False)
    assert all(phrase in outcome.err.splitlines()[-1] for phrase in ("/chunks/00000001/00000000.jsonl", complaint))
    assert not [key for key in store_at(s3.url).list("jobs/") if key.endswith("end.json")]

    s3.fault = lambda exchange: False
    assert run(ROWS, "--store", s3.url).stats["rows"]["reused"] > 0
    assert [custom_id for custom_id, *_ in answers(output)] == ["row-0", None, *(f"row-{at}" for at in range(2, 7))]


@pytest.mark.parametrize(
    ("flags", "variables", "complaint"),
    [
        (["--store", "s3://no-such-bucket/jobs"], {}, "NoSuchBucket"),
        (["-o", "s3://no-such-bucket/out.jsonl"], {}, "NoSuchBucket"),
        (["-o", "{url}/folder/"], {}, "names no file"),
        (["--store", "gs://bucket"], {}, "neither a path nor"),
        (["--store", "{url}"], {"AWS_SECRET_ACCESS_KEY": "wrong"}, "SignatureDoesNotMatch"),
        (["--store", "{url}"], {"AWS_PROFILE": "unheard-of"}, "unheard-of"),
        (["--store", "{url}"], {"AWS_ENDPOINT_URL": "http://127.0.0.1:{port}"}, "AWS_ENDPOINT_URL"),
    ],
)
def test_a_wrong_address_or_credential_is_refused_before_any_work(s3, run, monkeypatch, flags, variables, complaint):
    monkeypatch.setattr(backoff, "FIRST_CONTACT_SECONDS", 0.1)
    with socket.socket() as deaf:  # Ours, and not listening.
        deaf.bind(("127.0.0.1", 0))
        for name, value in variables.items():
            monkeypatch.setenv(name, value.format(port=deaf.getsockname()[1]))
        outcome = run(ROWS, *(flag.format(url=s3.url) for flag in flags))
    assert (outcome.status, len(outcome.err.splitlines())) == (2, 1)
    assert complaint in outcome.err


def test_a_missing_input_is_refused(s3, warmbatch, output):
    outcome = warmbatch("run", f"{s3.url}/none.jsonl", "-o", output)
    assert (outcome.status, "no such object" in outcome.err) == (2, True)
