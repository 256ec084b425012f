"""The routes that push, list, promote, roll back and prune the versions of adapters and routers."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request
from pydantic import Field, NonNegativeInt

from app.config import INGRESS, REGISTRY, Name, SystemPrompt
from app.errors import InvalidRequest, ModelNotFound
from app.gateway.gateway import Gateway
from app.gateway.rollout import Rollout
from app.http.admin.replies import EtagQuery, PathName, changed
from app.http.admin.routes import choose_base
from app.http.errors import route_path
from app.http.guard import require_admin
from app.http.inputs import GatewayDep
from app.http.replies import Json
from app.http.uploads import multipart_schema, receive_upload
from app.protocol.objects import FailFastList, RequestBody
from app.registry.catalog import ORIGINAL, History, Version
from app.registry.changes import IgnoreBaseMismatch, PruneVersions, SetVersion, UnregisterAdapter
from app.registry.etags import versions_etag
from app.registry.references import Reference, references
from app.registry.view import RegistryView

router = APIRouter(tags=["Versions"], dependencies=[Depends(require_admin)])
_MAX_FILES = 256
_FILES = multipart_schema(files={"type": "array", "items": {"type": "string", "format": "binary"}})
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


async def _existing_name(name: PathName, request: Request, gateway: GatewayDep) -> str:
    """A FastAPI dependency that returns the path's name, if it is of the path's kind."""
    if route_path(request.scope).startswith("/v1/routers/"):
        if name not in gateway.config.routers:
            routers = ", ".join(gateway.config.routers) or "none"
            raise ModelNotFound(f"There is no router '{name}'. The config has: {routers}.", "name")
    elif not gateway.view.catalog.base_of(name):
        raise ModelNotFound(f"There is no adapter '{name}'.", "name")
    return name


ExistingName = Annotated[str, Depends(_existing_name)]


@router.get("/v1/adapters")
async def list_adapters(gateway: GatewayDep) -> Json:
    """List every adapter with its versions."""
    catalog = gateway.view.catalog
    names = filter(catalog.base_of, catalog.adapters | catalog.histories)
    return _listing(gateway.view, names)


@router.get("/v1/routers")
async def list_routers(gateway: GatewayDep) -> Json:
    """List every router with its versions."""
    return _listing(gateway.view, gateway.config.routers)


@router.put("/v1/adapters/{name:path}", openapi_extra=_FILES)
async def push_adapter(
    name: PathName,
    request: Request,
    gateway: GatewayDep,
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
    catalog = gateway.view.catalog
    if name in {INGRESS, REGISTRY, *gateway.config.models, *catalog.aliases}:
        raise InvalidRequest(f"The name '{name}' is taken.", "name")
    base, current = choose_base(gateway, name, base_model), catalog.adapter(name)
    if current:
        system_prompt = current.system_prompt if system_prompt is None else system_prompt
        if max_concurrent_requests is None:
            max_concurrent_requests = current.max_concurrent_requests
    replaced = _history(gateway.view, name).current
    async with receive_upload(request, gateway, _MAX_FILES) as upload:
        number = await Rollout(gateway, name).push_adapter(
            upload.id,
            upload.names,
            base,
            promote,
            system_prompt or None,
            max_concurrent_requests or None,
            ignore_base_mismatch,
        )
    return _pushed(gateway, name, number, _still_served(gateway.view, name, replaced))


@router.put("/v1/routers/{name:path}", openapi_extra=_FILES)
async def push_router(
    name: ExistingName, request: Request, gateway: GatewayDep, promote: PromoteQuery = True
) -> Json:
    """Upload a trained router for one of the config's routers. The old one answers until it has loaded."""
    async with receive_upload(request, gateway, _MAX_FILES) as upload:
        number = await Rollout(gateway, name).push_router(upload.id, upload.names, promote)
    return _pushed(gateway, name, number)


@router.post("/v1/adapters/{name:path}/rollback")
@router.post("/v1/routers/{name:path}/rollback")
async def roll_back(
    name: ExistingName, gateway: GatewayDep, body: RollbackRequest | None = None, etag: EtagQuery = None
) -> Json:
    """Go back to an earlier version. The `warning` names whatever still serves the one that is replaced."""
    body = body or RollbackRequest()
    return await _switch(gateway, SetVersion(name, body.version, move_aliases=body.move_aliases, etag=etag))


@router.post("/v1/adapters/{name:path}/promote")
@router.post("/v1/routers/{name:path}/promote")
async def promote_version(
    name: ExistingName, body: PromoteRequest, gateway: GatewayDep, etag: EtagQuery = None
) -> Json:
    """Make a version the current one."""
    if body.ignore_base_mismatch:
        await gateway.registry.change(IgnoreBaseMismatch(name, body.version, etag=etag))
    return await _switch(gateway, SetVersion(name, body.version, move_aliases=body.move_aliases, etag=etag))


@router.post("/v1/adapters/{name:path}/prune")
@router.post("/v1/routers/{name:path}/prune")
async def prune(
    name: ExistingName, gateway: GatewayDep, body: PruneRequest | None = None, etag: EtagQuery = None
) -> Json:
    """Delete old versions. The current one stays, as do the previous one and any that is named elsewhere."""
    body, before = body or PruneRequest(), _history(gateway.view, name).versions
    if before or body.versions:
        await gateway.registry.change(PruneVersions(name, body.keep, tuple(body.versions or ()), etag=etag))
    pruned = sorted(before.keys() - _history(gateway.view, name).versions.keys())
    return changed(gateway, _entry(gateway.view, name) | {"pruned": pruned})


@router.delete("/v1/adapters/{name:path}")
async def remove_adapter(name: PathName, gateway: GatewayDep, etag: EtagQuery = None) -> Json:
    """Remove an adapter, and delete all its pushed versions."""
    await gateway.registry.change(UnregisterAdapter(name, delete_versions=True, etag=etag))
    return changed(gateway, {"name": name, "deleted": True})


async def _switch(gateway: Gateway, change: SetVersion) -> Json:
    view, name = gateway.view, change.name
    replaced = _history(view, name).current
    await Rollout(gateway, name).set_version(change)
    return changed(gateway, _entry(view, name), _still_served(view, name, replaced))


def _still_served(view: RegistryView, name: str, replaced: int | None) -> str | None:
    """A warning if a version is no longer current, and something names it by its number."""
    found = references(view.config, view.catalog)[f"{name}@{replaced}"]
    if not found or replaced == _history(view, name).current:
        return None
    listed = ", ".join(f"the {each.kind} '{each.name}'" for each in found)
    return f"Version {replaced} of '{name}' is still served through {listed}."


def _pushed(gateway: Gateway, name: str, number: int, warning: str | None = None) -> Json:
    """The reply to a push, with any warning that the replica had when it loaded the version."""
    view, entry = gateway.view, _entry(gateway.view, name)
    adapter = view.catalog.adapter(f"{name}@{number}")
    state = adapter and view.states[adapter.base].adapters.get(adapter.digest or "")
    note = state.note if state and state.phase == "loaded" else None  # a failure is that of an earlier push
    return changed(gateway, entry | {"version": number}, note, warning)


def _history(view: RegistryView, name: str) -> History:
    return view.catalog.histories.get(name) or History(view.catalog.base_of(name), ORIGINAL)


def _listing(view: RegistryView, names: Iterable[str]) -> Json:
    used_by = references(view.config, view.catalog)
    return Json({"object": "list", "data": [_describe(view, name, used_by) for name in names]})


def _entry(view: RegistryView, name: str) -> dict[str, Any]:
    return _describe(view, name, references(view.config, view.catalog))


def _describe(view: RegistryView, name: str, used_by: Mapping[str, list[Reference]]) -> dict[str, Any]:
    history = _history(view, name)
    has_original = history.base is None or view.catalog.adapter(f"{name}@{ORIGINAL}")
    versions: dict[int, Version | None] = {ORIGINAL: None} if has_original else {}
    return {
        "name": name,
        "etag": versions_etag(view.catalog, name),
        "base_model": history.base,
        "current": history.current,
        "previous": history.previous[-1] if history.previous else None,
        "versions": [
            _describe_version(view, name, number, version)
            | {"used_by": [each._asdict() for each in used_by[f"{name}@{number}"]]}
            for number, version in (versions | history.versions).items()
        ],
    }


def _describe_version(view: RegistryView, name: str, number: int, version: Version | None) -> dict[str, Any]:
    described = {"version": number} | {
        key: getattr(version, key, None) for key in ("digest", "created", "bytes")
    }
    if adapter := view.catalog.adapter(model := f"{name}@{number}"):
        base = adapter.recorded_base and adapter.recorded_base.source
        own = {"digest": adapter.digest, "system_prompt": adapter.system_prompt, "base_source": base}
        return described | own | {"model": model, "fingerprint": view.fingerprint(model)}
    is_current = number == _history(view, name).current
    fingerprint = view.fingerprint(name) if is_current else getattr(version, "fingerprint", None)
    return described | {"model": name if is_current else None, "fingerprint": fingerprint}
