"""The routes for teams' keys, and for what each key has used."""

import time
from dataclasses import asdict
from datetime import date
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query
from pydantic import Field

from app.config import Name, TargetName
from app.errors import Forbidden, InvalidRequest
from app.http.admin.replies import EtagQuery, PathName, changed
from app.http.admin.unknown_input import refuse_unknown_input
from app.http.guard import require_admin
from app.http.inputs import GatewayDep
from app.http.replies import Json
from app.protocol.objects import FailFastList, RequestBody
from app.registry.catalog import TeamKey
from app.registry.changes import AddKey, RevokeKey
from app.registry.context import current_request
from app.registry.etags import key_etag
from app.registry.keys import RESERVED_NAMES, key_digest, new_secret

router = APIRouter(tags=["Teams"])
_ADMIN_ONLY = [Depends(require_admin)]
Rate = Annotated[int, Field(gt=0, le=10**12)]


class CreateKeyRequest(RequestBody):
    """A team's key and its limits. Without a limit, there is none."""

    name: Name
    models: Annotated[FailFastList[TargetName], Field(max_length=4096)] | None = None
    requests_per_minute: Rate | None = None
    tokens_per_minute: Rate | None = None


@router.post("/v1/keys", dependencies=_ADMIN_ONLY)
async def create_key(body: CreateKeyRequest, gateway: GatewayDep) -> Json:
    """Create a key, which is shown only in this reply. Once a key exists, every request needs one."""
    if body.name in RESERVED_NAMES:
        raise InvalidRequest(f"The name '{body.name}' stands for callers without a team's key.", "name")
    secret, models = new_secret(), None if body.models is None else tuple(dict.fromkeys(body.models))
    limits = body.requests_per_minute, body.tokens_per_minute
    key = TeamKey(body.name, key_digest(secret.encode()), secret[-4:], int(time.time()), models, *limits)
    await gateway.registry.change(AddKey(key))
    unknown = [name for name in models or () if not gateway.view.is_servable(name)]
    warning = f"There is no model {', '.join(map(repr, unknown[:10]))} yet." if unknown else None
    return changed(gateway, _describe(key) | {"key": secret}, warning)


@router.get("/v1/keys", dependencies=_ADMIN_ONLY)
async def list_keys(gateway: GatewayDep) -> Json:
    """List the keys, revoked ones included."""
    return Json({"object": "list", "data": list(map(_describe, gateway.view.catalog.keys.values()))})


@router.delete("/v1/keys/{name:path}", dependencies=_ADMIN_ONLY)
async def revoke_key(
    name: PathName,
    gateway: GatewayDep,
    purge: Annotated[bool, Query(description="Also remove the key from the list.")] = False,
    etag: EtagQuery = None,
) -> Json:
    """Revoke a key. Its open requests and its batches end too."""
    await gateway.registry.change(RevokeKey(name, purge, etag=etag))
    return changed(gateway, {"name": name, "revoked": True})


@router.get("/v1/usage", dependencies=[Depends(refuse_unknown_input)])
async def usage(
    gateway: GatewayDep,
    since: date | None = None,
    until: date | None = None,
    key: str | None = None,
    model: str | None = None,
) -> Json:
    """Return the requests and tokens of each key, model and day in UTC. Only the admin sees others' keys."""
    caller = current_request().caller
    if not caller.is_admin:
        if key not in (None, caller.name):
            raise Forbidden(f"The key '{caller.name}' may see only its own usage.", "key")
        key = caller.name
    await gateway.records.save()
    days = str(since or date.min), str(until or date.max)
    return Json({"object": "list", "data": await gateway.registry.storage.usage.query(*days, key, model)})


def _describe(key: TeamKey) -> dict[str, Any]:
    return {name: value for name, value in asdict(key).items() if name != "digest"} | {"etag": key_etag(key)}
