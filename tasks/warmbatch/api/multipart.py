"""Streams a multipart form's file into the store. Starlette's own parser would first copy all of it to disk."""

from dataclasses import dataclass, field
from typing import Any

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from warmbatch.api.errors import ApiError
from warmbatch.teams.uploaded_files import FilePart, PartWriter

_MAX_OTHER_BYTES = 2**16  # A form may have this much beside its file.


@dataclass
class Form:
    part: FilePart
    filename: str
    fields: dict[str, str]


def describe_form(file_field: str, required: list[str], **fields: dict[str, Any]) -> dict[str, Any]:
    """Describe a form for the OpenAPI document."""
    properties = {file_field: {"type": "string", "format": "binary"}, **fields}
    schema = {"type": "object", "required": [file_field, *required], "properties": properties}
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}}}


def too_large(max_bytes: int) -> ApiError:
    return ApiError(413, f"It may have {max_bytes:,} bytes at most; split it, or gzip it.", "file", "too_large")


async def read_form(request: Request, file_field: str, writer: PartWriter, max_bytes: int) -> Form:
    kind, options = parse_options_header(request.headers.get("Content-Type"))
    if kind != b"multipart/form-data" or not options.get(b"boundary"):
        raise ApiError(400, f"Send multipart/form-data, with the content as `{file_field}`.", file_field)
    if int(request.headers.get("Content-Length", 0)) > max_bytes + _MAX_OTHER_BYTES:
        raise too_large(max_bytes)
    reader = _FormReader(file_field, writer)
    received = 0
    try:
        parser = MultipartParser(options[b"boundary"], reader.callbacks())
        async for chunk in request.stream():
            received += parser.write(chunk)
            if writer.bytes > max_bytes:
                raise too_large(max_bytes)
            if received - writer.bytes > _MAX_OTHER_BYTES:
                raise ApiError(413, f"The form is too large beside its `{file_field}`; check that name.", file_field)
            if reader.should_flush:
                reader.should_flush = False
                await run_in_threadpool(writer.flush)
    except FormParserError:
        raise ApiError(400, "The form is not valid multipart/form-data; send it again.") from None
    if not reader.is_whole:
        raise ApiError(400, "The form stops before its end; send it again.")
    if reader.filename is None:
        raise ApiError(400, f"`{file_field}` is missing; add it.", file_field, "missing_required_parameter")
    fields = {name: value.decode(errors="replace") for name, value in reader.fields.items()}
    return Form(await run_in_threadpool(writer.finish), reader.filename, fields)


@dataclass
class _FormReader:
    """Takes the parser's callbacks. It sends the file to the writer, and keeps the other fields."""

    file_field: str
    writer: PartWriter
    filename: str | None = None
    fields: dict[str, bytes] = field(default_factory=dict)
    should_flush: bool = False
    is_whole: bool = False
    _name: str = ""
    _headers: list[list[bytes]] = field(default_factory=list)

    def callbacks(self) -> Any:
        return {
            "on_part_begin": self._headers.clear,
            "on_header_begin": lambda: self._headers.append([b"", b""]),
            "on_header_field": lambda data, start, end: self._extend_header(0, data[start:end]),
            "on_header_value": lambda data, start, end: self._extend_header(1, data[start:end]),
            "on_headers_finished": self._begin,
            "on_part_data": lambda data, start, end: self._take(data[start:end]),
            "on_end": lambda: setattr(self, "is_whole", True),
        }

    def _extend_header(self, side: int, data: bytes) -> None:
        self._headers[-1][side] += data

    def _begin(self) -> None:
        disposition = next((value for name, value in self._headers if name.lower() == b"content-disposition"), b"")
        options = parse_options_header(disposition)[1]
        name = options.get(b"name", b"").decode(errors="replace")
        self._name = name
        if name in self.fields or (name == self.file_field and self.filename is not None):
            raise ApiError(400, f"The form has `{name[:100]}` twice; send it once.", name[:100])
        if name == self.file_field:
            self.filename = options.get(b"filename", b"").decode(errors="replace")[-1024:]
        else:
            self.fields[name] = b""

    def _take(self, data: bytes) -> None:
        if self._name == self.file_field:
            self.should_flush = self.writer.add(data)
        else:
            self.fields[self._name] += data
