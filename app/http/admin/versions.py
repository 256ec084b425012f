"""The routes that push, list, promote, roll back and prune the versions of adapters and routers."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request
from pydantic import Field, NonNegativeInt

from app.admin.versions import Versions
from app.config import Name, SystemPrompt
from app.http.admin.inputs import EtagQuery, PathName, RolloutDep
from app.http.errors import route_path
from app.http.guard import require_admin
from app.http.inputs import GatewayDep, inject
from app.http.replies import Json
from app.http.uploads import multipart_schema, receive_upload
from app.protocol.objects import FailFastList, RequestBody
from app.registry.changes import PruneVersions, SetVersion, UnregisterAdapter

router = APIRouter(tags=["Versions"], dependencies=[Depends(require_admin)])
_MAX_FILES = 256
_FILES = multipart_schema(files={"type": "array", "items": {"type": "string", "format": "binary"}})
VersionsDep = Annotated[Versions, inject(Versions)]
PromoteQuery = Annotated[bool, Query(description="Whether the version becomes the current one.")]
MoveAliases = Annotated[bool, Field(description="Whether aliases of the replaced version get this one too.")]


class RollbackRequest(RequestBody):
    """The version to go back to. Without one, it is the version that was current before."""

    version: NonNegativeInt | None = None
    move_aliases: MoveAliases = False


class PromoteRequest(RequestBody):
    """The version that is to be current."""

    version: NonNegativeInt
    move_aliases: MoveAliases = False
    ignore_base_mismatch: bool = False  # serves an adapter's version on another model than it was made for


class PruneRequest(RequestBody):
    """The versions to delete. Without them, it is all unused ones but the newest `keep`."""

    keep: NonNegativeInt = 3
    versions: Annotated[FailFastList[NonNegativeInt], Field(min_length=1, max_length=1024)] | None = None


async def _existing_name(name: PathName, request: Request, versions: VersionsDep) -> str:
    """A FastAPI dependency that returns the path's name, if it is of the path's kind."""
    is_router = route_path(request.scope).startswith("/v1/routers/")
    versions.check_exists("router" if is_router else "adapter", name)
    return name


ExistingName = Annotated[str, Depends(_existing_name)]


@router.get("/v1/adapters")
async def list_adapters(versions: VersionsDep) -> Json:
    """List every adapter with its versions."""
    return Json({"object": "list", "data": versions.describe("adapter")})


@router.get("/v1/routers")
async def list_routers(versions: VersionsDep) -> Json:
    """List every router with its versions."""
    return Json({"object": "list", "data": versions.describe("router")})


@router.put("/v1/adapters/{name:path}", openapi_extra=_FILES)
async def push_adapter(
    name: PathName,
    request: Request,
    gateway: GatewayDep,
    rollout: RolloutDep,
    promote: PromoteQuery = True,
    base_model: Name | None = None,
    system_prompt: Annotated[SystemPrompt | None, Query(description="Empty for none.")] = None,
    max_concurrent_requests: Annotated[NonNegativeInt | None, Query(description="0 for no limit.")] = None,
    ignore_base_mismatch: Annotated[bool, Query(description="Accepts one made for another model.")] = False,
) -> Json:
    """Upload a version of an adapter: its files, a zip or tar archive of them, or a GGUF file.

    A replica loads it first, so one that cannot be served replaces nothing. The settings that are left out
    stay as the current version has them.
    """
    rollout.check_name_is_free(name)
    given = {"system_prompt": system_prompt, "max_concurrent_requests": max_concurrent_requests}
    settings = {key: value or None for key, value in given.items() if value is not None}
    adapter = rollout.new_adapter(name, base_model, ignore_base_mismatch, settings)
    async with receive_upload(request, gateway, _MAX_FILES) as upload:
        return Json(await rollout.push_adapter(name, adapter, upload.id, upload.names, promote))


@router.put("/v1/routers/{name:path}", openapi_extra=_FILES)
async def push_router(
    name: ExistingName,
    request: Request,
    gateway: GatewayDep,
    rollout: RolloutDep,
    promote: PromoteQuery = True,
) -> Json:
    """Upload a trained router for one of the config's routers. The old one answers until it has loaded."""
    async with receive_upload(request, gateway, _MAX_FILES) as upload:
        return Json(await rollout.push_router(name, upload.id, upload.names, promote))


@router.post("/v1/adapters/{name:path}/rollback")
@router.post("/v1/routers/{name:path}/rollback")
async def roll_back(
    name: ExistingName, rollout: RolloutDep, body: RollbackRequest | None = None, etag: EtagQuery = None
) -> Json:
    """Go back to an earlier version. The `warning` names whatever still serves the one that is replaced."""
    body = body or RollbackRequest()
    change = SetVersion(name, body.version, move_aliases=body.move_aliases, etag=etag)
    return Json(await rollout.set_version(change))


@router.post("/v1/adapters/{name:path}/promote")
@router.post("/v1/routers/{name:path}/promote")
async def promote_version(
    name: ExistingName, body: PromoteRequest, rollout: RolloutDep, etag: EtagQuery = None
) -> Json:
    """Make a version the current one."""
    change = SetVersion(name, body.version, move_aliases=body.move_aliases, etag=etag)
    return Json(await rollout.set_version(change, body.ignore_base_mismatch))


@router.post("/v1/adapters/{name:path}/prune")
@router.post("/v1/routers/{name:path}/prune")
async def prune(
    name: ExistingName, versions: VersionsDep, body: PruneRequest | None = None, etag: EtagQuery = None
) -> Json:
    """Delete old versions. The current one stays, as do the previous one and any that is named elsewhere."""
    body = body or PruneRequest()
    return Json(await versions.prune(PruneVersions(name, body.keep, tuple(body.versions or ()), etag=etag)))


@router.delete("/v1/adapters/{name:path}")
async def remove_adapter(name: PathName, rollout: RolloutDep, etag: EtagQuery = None) -> Json:
    """Remove an adapter, and delete all its pushed versions."""
    change = UnregisterAdapter(name, delete_versions=True, etag=etag)
    return Json(await rollout.apply(change, {"name": name, "deleted": True}))
