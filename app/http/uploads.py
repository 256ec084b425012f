"""Receives uploads, which unlike other bodies are never held in memory, and passes them to storage."""

import asyncio
import re
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from fastapi import Request
from starlette.types import Message, Receive, Scope

from app.errors import InvalidRequest, RequestTimeout, RequestTooLarge, RoundhouseError
from app.gateway.gateway import Gateway
from app.http.errors import route_path
from app.http.forms import FormPart, read_form
from app.protocol.headers import CLIENT_TIMEOUT_S
from app.registry.context import current_request

_CHUNK_BYTES, _MAX_FIELDS = 2**20, 32
_UPLOAD_ROUTES = re.compile(r"POST /v1/files|PUT /v1/(adapters|routers)/.*")


def is_upload(scope: Scope) -> bool:
    return bool(_UPLOAD_ROUTES.fullmatch(f"{scope.get('method')} {route_path(scope)}"))


def multipart_schema(**properties: dict[str, Any]) -> dict[str, Any]:
    """Describe an upload for `/docs`. If a route declared it, FastAPI would read it before the key check."""
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}}}


@dataclass
class Upload:
    """The files of one request, which are in the `UploadStore`, and its other form fields."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    names: list[str] = field(default_factory=list)  # of its parts, as the client gave them
    fields: dict[str, str] = field(default_factory=dict)


@asynccontextmanager
async def receive_upload(request: Request, gateway: Gateway, max_files: int) -> AsyncIterator[Upload]:
    """Receive a form's files, or a body that is one file. What the block does not use is deleted after it."""
    request = Request(request.scope, _with_limits(request, gateway.config.max_upload_mib))
    is_stored_file = route_path(request.scope) == "/v1/files"
    writer = _UploadWriter(gateway, current_request().caller.id if is_stored_file else None, max_files)
    upload, content_type = writer.upload, request.headers.get("Content-Type", "")
    try:
        if content_type.lower().startswith("multipart/"):
            async for piece in read_form(content_type, request.stream()):
                await (writer.start(piece) if isinstance(piece, FormPart) else writer.write(piece))
        else:
            await writer.start(FormPart("", ""))
            async for chunk in request.stream():
                await writer.write(chunk)
        await writer.end_part()
        if not upload.names:
            raise InvalidRequest("The form has no file.", "file")
        yield upload
    finally:
        with suppress(RoundhouseError):  # if this fails, storage's sweep deletes it later
            await gateway.storage.uploads.discard(upload.id)


class _UploadWriter:
    """Sends an upload's files to storage in chunks. With an `owner`, they count towards its files."""

    def __init__(self, gateway: Gateway, owner: str | None, max_files: int) -> None:
        self.upload = Upload()
        self._storage, self._owner, self._max_files = gateway.storage, owner, max_files
        self._part: FormPart | None = None
        self._fields, self._offset, self._buffer = 0, 0, bytearray()

    async def start(self, part: FormPart) -> None:
        await self.end_part()
        self._part, self._offset = part, 0
        if part.filename is None:
            self._fields += 1
        else:
            self.upload.names.append(part.filename)
        if len(self.upload.names) > self._max_files or self._fields > _MAX_FIELDS:
            raise InvalidRequest(f"The form has over {self._max_files} files or {_MAX_FIELDS} other fields.")

    async def write(self, data: bytes) -> None:
        assert self._part
        self._buffer += data
        if len(self._buffer) >= _CHUNK_BYTES:
            if self._part.filename is None:
                raise InvalidRequest(
                    f"The field {self._part.name[:100]!r} is too long. A file needs a filename."
                )
            await self._send()

    async def end_part(self) -> None:
        if self._part and self._part.filename is not None:
            await self._send()
        elif self._part:
            name, value = self._part.name[:100], self._take().decode(errors="replace")
            if self._owner:
                self.upload.fields[name] = value
            elif value not in ("", "string"):  # what the form in `/docs` sends for a row with no file
                raise InvalidRequest(f"Unknown field {name!r}. A push takes its settings in the query.", name)

    async def _send(self) -> None:
        offset, chunk = self._offset, self._take()
        if self._owner:
            await self._storage.files.write_upload(self._owner, self.upload.id, offset, chunk)
        else:
            await self._storage.uploads.write(self.upload.id, len(self.upload.names) - 1, offset, chunk)
        self._offset += len(chunk)

    def _take(self) -> bytes:
        data, self._buffer = bytes(self._buffer), bytearray()
        return data


def _with_limits(request: Request, max_mib: float) -> Receive:
    """Return the request's `receive`, with limits on the body's size and on its pauses."""
    received = 0

    def check_size(size: int) -> None:
        if size > max_mib * 2**20:
            raise RequestTooLarge(f"The upload is over the limit of {max_mib:g} MiB (`max_upload_mib`).")

    async def receive() -> Message:
        nonlocal received
        try:
            message = await asyncio.wait_for(request.receive(), CLIENT_TIMEOUT_S)
        except TimeoutError:
            raise RequestTimeout(f"The upload stalled for {CLIENT_TIMEOUT_S:g} s.") from None
        if message["type"] == "http.disconnect":
            raise RequestTimeout("The upload was interrupted.")
        check_size(received := received + len(message.get("body", b"")))
        return message

    check_size(int(request.headers.get("Content-Length", 0)))
    return receive
