"""The routes of OpenAI's Files API. A file is visible only to its own key and the admin."""

from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from app.errors import InvalidRequest
from app.http.inputs import GatewayDep
from app.http.replies import Json
from app.http.uploads import multipart_schema, receive_upload
from app.registry.context import current_request
from app.registry.files import CHUNK_BYTES, StoredFile

router = APIRouter(tags=["Batches"])
_FORM = multipart_schema(
    file={"type": "string", "format": "binary"}, purpose={"type": "string", "default": "batch"}
)
_TTL_FIELD = "expires_after[seconds]"


def page(items: list[dict[str, Any]], limit: int) -> Json:
    """Return OpenAI's list of the first `limit` items. A further item sets `has_more`."""
    data = items[:limit]
    ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
    return Json({"object": "list", "data": data, "has_more": len(items) > limit} | ends)


@router.post("/v1/files", openapi_extra=_FORM)
async def create_file(request: Request, gateway: GatewayDep) -> Json:
    """Upload a file, such as a batch's requests in JSON Lines."""
    async with receive_upload(request, gateway, max_files=1) as upload:
        if not (filename := upload.names[0][:255]):
            raise InvalidRequest(
                "Send a form, as multipart/form-data, with a 'file' that has a name.", "file"
            )
        purpose, ttl = upload.fields.get("purpose", "batch")[:64], upload.fields.get(_TTL_FIELD)
        if ttl is not None and not (ttl.isascii() and ttl.isdigit() and len(ttl) < 10 and int(ttl)):
            raise InvalidRequest(f"'{_TTL_FIELD}' must be a whole number above 0.", "expires_after")
        owner, ttl_s = current_request().caller.id, int(ttl) if ttl else None
        file = await gateway.storage.files.add_upload(owner, upload.id, filename, purpose, ttl_s)
    return Json(_describe(file))


@router.get("/v1/files")
async def list_files(
    gateway: GatewayDep,
    purpose: str | None = None,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
) -> Json:
    """List the caller's files."""
    owner = current_request().caller.visible_owner
    files = await gateway.storage.files.page(owner, purpose, after, limit + 1, order == "asc")
    return page(list(map(_describe, files)), limit)


@router.get("/v1/files/{file_id}")
async def retrieve_file(file_id: str, gateway: GatewayDep) -> Json:
    """Describe a file."""
    owner = current_request().caller.visible_owner
    return Json(_describe(await gateway.storage.files.get(owner, file_id)))


@router.get("/v1/files/{file_id}/content")
async def download_file(file_id: str, gateway: GatewayDep) -> Response:
    """Return a file's content."""
    file = await gateway.storage.files.get(current_request().caller.visible_owner, file_id)
    first = await gateway.storage.files.read(file, 0)  # so that a missing file is still a 404

    async def chunks() -> AsyncIterator[bytes]:
        yield first
        for offset in range(CHUNK_BYTES, file.bytes, CHUNK_BYTES):
            yield await gateway.storage.files.read(file, offset)

    headers = {"Content-Length": str(file.bytes), "X-Content-Type-Options": "nosniff"}
    return StreamingResponse(chunks(), headers=headers, media_type="application/octet-stream")


@router.delete("/v1/files/{file_id}")
async def delete_file(file_id: str, gateway: GatewayDep) -> Json:
    """Delete a file."""
    await gateway.storage.files.delete(current_request().caller.visible_owner, file_id)
    return Json({"id": file_id, "object": "file", "deleted": True})


def _describe(file: StoredFile) -> dict[str, Any]:
    return asdict(file) | {"object": "file", "status": "processed"}
