"""An S3 bucket through boto3, with the retries and checks that its defaults lack."""

import base64
import hashlib
import io
import logging
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, TypeVar

import urllib3
from botocore import exceptions
from botocore.config import Config

from warmbatch.backoff import Backoff
from warmbatch.errors import StoreError, Unreachable
from warmbatch.storage.s3.credentials import new_session
from warmbatch_worker.errors import Refused, first_line

log = logging.getLogger(__name__)

Reply = TypeVar("Reply")

_FIRST_PAUSE_SECONDS = 0.05
_WARNING_ATTEMPT = 7  # By then an outage has lasted some five seconds.

_CONFIG = Config(
    retries={"mode": "standard", "total_max_attempts": 1},  # Our loop retries, and covers reading the body too.
    connect_timeout=10,
    read_timeout=60,
    max_pool_connections=64,
    # Many compatible stores refuse boto3's own checksums. All take Content-MD5, which we send instead.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
_FAIL_FAST_CONFIG = Config(connect_timeout=3, read_timeout=10)
_BROKEN_CONNECTION = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.SSLError,  # botocore does not wrap it while a body is read.
)
_TRANSIENT_STATUSES = (408, 409, 429, 500, 502, 503, 504)  # 409 is a race between two writes that has no winner yet.
# These may come with the status 400, also from the services behind S3 that hold keys or give out credentials.
_TRANSIENT_CODES = (
    "BandwidthLimitExceeded",
    "IDPCommunicationError",
    "KMS.ThrottlingException",
    "PriorRequestNotComplete",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestTimeout",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
)
_WRITER = "warmbatch-writer"


class _Rejected(StoreError):
    """The server understood and said no."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


class Bucket:
    def __init__(self, name: str, fail_fast: bool = False) -> None:
        """With `fail_fast` it gives up within seconds, which suits a server whose clients try again themselves."""
        self.name = name
        self._fail_fast = fail_fast
        self._backoff = Backoff(_FIRST_PAUSE_SECONDS, fail_fast=fail_fast)
        config = _CONFIG.merge(_FAIL_FAST_CONFIG) if fail_fast else _CONFIG
        try:
            self._client: Any = new_session().client("s3", config=config)
        except (exceptions.BotoCoreError, ValueError) as error:
            raise Refused(f"Cannot set up S3: {first_line(error)}; check the AWS_* variables.") from error

    def read(self, key: str) -> BinaryIO | None:
        try:
            return io.BufferedReader(_Download(self, key), 2**16)
        except _Rejected as error:
            if error.code != "NoSuchKey":
                raise
            return None

    def put(self, key: str, content: bytes, *, create_only: bool) -> bool:
        """Write an object. Return False if it is `create_only` and another writer's object is there."""
        writer = uuid.uuid4().hex
        condition = {"IfNoneMatch": "*"} if create_only else {}
        try:
            self._call("put_object", key, Metadata={_WRITER: writer}, **_body(content), **condition)
        except _Rejected as error:
            if error.code != "PreconditionFailed":
                raise
            return self._was_written_by(key, writer)
        return True

    def list(self, prefix: str, **arguments: str | int) -> Iterator[str]:
        return (entry["Key"] for page in self._pages(prefix, **arguments) for entry in page.get("Contents", []))

    def sizes(self, prefix: str) -> dict[str, int]:
        """Return the size in bytes of each key below the prefix, at any depth."""
        return {entry["Key"]: entry["Size"] for page in self._pages(prefix) for entry in page.get("Contents", [])}

    def tags(self, prefix: str) -> dict[str, str]:
        """Return for each key directly below the prefix something that changes when its content does."""
        entries = (entry for page in self._pages(prefix, Delimiter="/") for entry in page.get("Contents", []))
        return {entry["Key"]: f"{entry['ETag']}:{entry['Size']}" for entry in entries}

    def folders(self, prefix: str) -> Iterator[str]:
        pages = self._pages(prefix, Delimiter="/")
        return (entry["Prefix"] for page in pages for entry in page.get("CommonPrefixes", []))

    def delete(self, key: str) -> None:
        self._call("delete_object", key)

    def _pages(self, prefix: str, **arguments: str | int) -> Iterator[Any]:
        while True:
            request = partial(self._client.list_objects_v2, Bucket=self.name, Prefix=prefix, **arguments)
            page = self._with_retries("list", prefix, request)
            yield page
            if not page["IsTruncated"]:
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def _was_written_by(self, key: str, writer: str) -> bool:
        """Return whether the object is ours. A refusal may answer the repeat of a write whose reply was lost."""
        try:
            metadata = self._call("head_object", key)["Metadata"]
        except _Rejected as error:
            if error.code not in ("404", "NoSuchKey"):
                raise
            return False  # It has been deleted since.
        return any((name.lower(), value) == (_WRITER, writer) for name, value in metadata.items())

    def _call(self, operation: str, key: str, **arguments: Any) -> Any:
        action = {"get_object": "read", "head_object": "read", "delete_object": "delete"}.get(operation, "write")
        request = partial(getattr(self._client, operation), Bucket=self.name, Key=key, **arguments)
        return self._with_retries(action, key, request)

    def _with_retries(self, action: str, key: str, request: Callable[[], Reply]) -> Reply:
        """Make a request, and repeat it through an outage."""
        what = f"Cannot {action} s3://{self.name}/{key}"
        cause = ""
        for attempt in self._backoff.attempts():
            if attempt == _WARNING_ATTEMPT and not self._fail_fast:
                log.warning(f"{what}: {cause}. Trying again for up to {self._backoff.retry_seconds:.0f} s.")
            try:
                reply = request()
                self._backoff.note_answer()
                return reply
            except exceptions.ClientError as error:
                status = error.response["ResponseMetadata"]["HTTPStatusCode"]
                details = error.response.get("Error", {})  # A reply in another service's format has none.
                code = details.get("Code") or str(status)
                message = details.get("Message") or f"{error.operation_name} failed"
                cause = f"{message.rstrip('.')} ({code})"
                if status not in _TRANSIENT_STATUSES and code not in _TRANSIENT_CODES:
                    self._backoff.note_answer()
                    fix = "check the address, the credentials and the bucket's policy"
                    raise _Rejected(f"{what}: {cause}; {fix}.", code) from error
            except _BROKEN_CONNECTION as error:
                if reason := _certificate_problem(error):
                    raise StoreError(f"{what}: {reason}; check the address and AWS_CA_BUNDLE.") from error
                cause = first_line(error)
            except exceptions.BotoCoreError as error:
                raise StoreError(f"{what}: {first_line(error)}; check the address and the AWS_* variables.") from error
        raise Unreachable(f"{what}: {cause}; check the server and AWS_ENDPOINT_URL, then run the same command again.")


def _certificate_problem(error: Exception) -> str | None:
    """Return why the server's certificate cannot be verified, if that is the error. Waiting would not mend it."""
    if not isinstance(error, exceptions.SSLError):
        return None
    text = str(error)
    if "CERTIFICATE_VERIFY_FAILED" in text or "doesn't match" in text:
        reason = text.partition("certificate verify failed: ")[2].partition(" (")[0].rstrip(".")
        return f"its certificate is not trusted ({reason or 'it is for another host'})"
    if "No such file" in text or "NO_CERTIFICATE_OR_CRL_FOUND" in text:
        return "the file of trusted authorities is missing or holds no certificate"
    return None


def _body(content: bytes) -> dict[str, Any]:
    digest = hashlib.md5(content, usedforsecurity=False).digest()
    return {"Body": content, "ContentMD5": base64.b64encode(digest).decode()}


class _Download(io.RawIOBase):
    """A stream of an object. It carries on from where a connection broke, if the object is still the same."""

    _body: Any = None

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket = bucket
        self._key = key
        self._position = 0
        reply = bucket._call("get_object", key)
        self._body = reply["Body"]
        self._size = reply["ContentLength"]
        self._etag = reply["ETag"]

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        data = self._bucket._with_retries("read", self._key, partial(self._read, len(buffer)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _read(self, size: int) -> bytes:
        body = self._body
        self._body = None  # If the read fails, the next try opens a new connection.
        if body is None:
            rest = {"Range": f"bytes={self._position}-", "IfMatch": self._etag}
            body = self._bucket._client.get_object(Bucket=self._bucket.name, Key=self._key, **rest)["Body"]
        data: bytes = body.read(size)
        self._body = body
        return data

    def close(self) -> None:
        if self._body is not None:
            self._body.close()
        super().close()


class ObjectWriter(io.RawIOBase):
    """A stream that writes an object of any size, which replaces what is at its key only when it is finished."""

    PART_BYTES = 16 * 2**20
    EQUAL_PARTS = 5000

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket = bucket
        self._key = key
        self._writer = uuid.uuid4().hex
        self._buffer = bytearray()
        self._parts: list[dict[str, Any]] = []
        self._id: str | None = None

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._buffer += data
        while len(self._buffer) >= self._next_part_bytes():
            self._send_part()
        return len(data)

    def begin(self) -> None:
        """Begin a multipart upload. That needs the right to write, and changes nothing yet."""
        reply = self._bucket._call("create_multipart_upload", self._key, Metadata={_WRITER: self._writer})
        self._id = reply["UploadId"]

    def finish(self) -> None:
        if self._id is None:
            self._bucket.put(self._key, bytes(self._buffer), create_only=False)
            return
        if self._buffer:
            self._send_part()
        try:
            parts = {"Parts": self._parts}
            self._bucket._call("complete_multipart_upload", self._key, UploadId=self._id, MultipartUpload=parts)
        except _Rejected as error:
            if error.code != "NoSuchUpload" or not self._bucket._was_written_by(self._key, self._writer):
                raise
        self._id = None

    def close(self) -> None:
        """Drop the parts of an unfinished upload, which would be billed for ever."""
        if self._id is not None:
            with suppress(exceptions.BotoCoreError, exceptions.ClientError):
                self._bucket._client.abort_multipart_upload(Bucket=self._bucket.name, Key=self._key, UploadId=self._id)
            self._id = None
        super().close()

    def _next_part_bytes(self) -> int:
        """Cloudflare R2 takes only parts of one size. Late ones grow all the same, since there may be only 10,000."""
        late_parts = len(self._parts) - self.EQUAL_PARTS
        return self.PART_BYTES if late_parts < 0 else self.PART_BYTES * (2 + late_parts // 125)

    def _send_part(self) -> None:
        if self._id is None:
            self.begin()
        number = len(self._parts) + 1
        size = self._next_part_bytes()
        content = _body(bytes(memoryview(self._buffer)[:size]))
        reply = self._bucket._call("upload_part", self._key, UploadId=self._id, PartNumber=number, **content)
        self._parts.append({"PartNumber": number, "ETag": reply["ETag"]})
        del self._buffer[:size]
