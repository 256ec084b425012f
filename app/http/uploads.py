"""Receives uploads, which unlike other bodies are never held in memory, and passes them to the registry."""

import asyncio
import re
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from fastapi import Request
from starlette.datastructures import UploadFile
from starlette.types import Message, Receive, Scope

from app.errors import InvalidRequest, RequestTimeout, RequestTooLarge, RoundhouseError
from app.gateway.gateway import Gateway
from app.http.errors import route_path
from app.protocol.headers import CLIENT_TIMEOUT_S
from app.registry.uploads import UploadStore

_CHUNK_BYTES = 2**20
_UPLOAD_ROUTES = re.compile(r"POST /v1/files|PUT /v1/(adapters|routers)/.*")


def is_upload(scope: Scope) -> bool:
    return bool(_UPLOAD_ROUTES.fullmatch(f"{scope.get('method')} {route_path(scope)}"))


def multipart_schema(**properties: dict[str, Any]) -> dict[str, Any]:
    """Describe an upload for `/docs`. A route that declared it would read it before checking the key."""
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}}}


@dataclass
class Upload:
    """The files of one request, which are in the registry's `UploadStore`, and its other form fields."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    names: list[str] = field(default_factory=list)  # of its parts, as the client gave them
    fields: dict[str, str] = field(default_factory=dict)


@asynccontextmanager
async def receive_upload(request: Request, gateway: Gateway, max_files: int) -> AsyncIterator[Upload]:
    """Receive a form's files, or a body that is one file. What the block does not use is deleted after it."""
    request = Request(request.scope, _with_limits(request, gateway.config.max_upload_mib))
    upload = Upload()
    try:
        if request.headers.get("Content-Type", "").lower().startswith("multipart/"):
            async with request.form(max_files=max_files, max_fields=32) as form:  # it spools files to disk
                for name, value in form.multi_items():
                    if isinstance(value, UploadFile):
                        await _forward(gateway, upload, value.filename or "", _read(value))
                    elif route_path(request.scope) == "/v1/files":
                        upload.fields[name] = value
                    elif value not in ("", "string"):  # what the form in `/docs` sends for a row with no file
                        message = f"Unknown field {name[:100]!r}. A push takes its settings in the query."
                        raise InvalidRequest(message, name[:100])
        else:
            await _forward(gateway, upload, "", request.stream())
        if not upload.names:
            raise InvalidRequest("The form has no file.", "file")
        yield upload
    finally:
        with suppress(RoundhouseError):  # the registry deletes it later, then
            await gateway.registry.run(UploadStore.discard, upload.id)


async def _read(file: UploadFile) -> AsyncIterator[bytes]:
    while chunk := await file.read(_CHUNK_BYTES):
        yield chunk


async def _forward(gateway: Gateway, upload: Upload, name: str, chunks: AsyncIterator[bytes]) -> None:
    part, offset, buffer = len(upload.names), 0, bytearray()
    upload.names.append(name)
    async for chunk in chunks:
        buffer += chunk
        if len(buffer) >= _CHUNK_BYTES:
            await gateway.registry.run(UploadStore.write, upload.id, part, offset, bytes(buffer))
            offset, buffer = offset + len(buffer), bytearray()
    await gateway.registry.run(UploadStore.write, upload.id, part, offset, bytes(buffer))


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
